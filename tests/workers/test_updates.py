"""An update gives what a fresh start gives, or nothing. test_same_bits.py has that for every family and format."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from samedraw.workers.changes import NewWeights, RefusedChangeError, Sleep
from samedraw.workers.models.formats import matrices
from samedraw.workers.updates.incoming import Incoming
from samedraw.workers.updates.refill import Refill
from tests.families import family_model
from tests.formats.checkpoints import quantise_folder
from tests.mtp_heads import WithHead
from tests.tiny_heads import save_random_head
from tests.tiny_models import save_model, save_random_model
from tests.workers.harness import edit_config, request, run, small_engine
from tests.workers.ranks import replica

REQUESTS = [request(40, 24, seed) for seed in range(2)]
LAST = "model.layers.1.mlp.down_proj.weight"  # by then, all the others have been replaced


def tensors_of(folder):
    return load_file(Path(folder) / "model.safetensors")


def behaviour(engine):
    return engine.info.fingerprint, run(engine, REQUESTS)


def edited(folder, copy, changes):
    shutil.copytree(folder, copy)
    save_file(tensors_of(folder) | changes, copy / "model.safetensors")
    return copy


def borrow_tables(config, tensors):
    del tensors["lm_head.weight"]


@pytest.fixture(scope="module")
def served(tiny_model):
    engine = small_engine(tiny_model)
    return engine, behaviour(engine)


@pytest.mark.parametrize("kind", ["eagle3", "dflash", "glm5", "qwen3.5"])
def test_heads_follow_the_target(kind, tiny_model, good_drafter, tmp_path, monkeypatch):
    """Under the rejection verifier every bit of a draft counts."""
    monkeypatch.setattr(matrices, "pays_for_drafts", lambda *_: True)
    if kind in ("eagle3", "dflash"):
        old, new, drafter = (
            tiny_model,
            good_drafter,
            save_random_head(tmp_path, kind, trimmed=False, edit=borrow_tables),
        )
    else:
        new, drafter = WithHead(kind).save(tmp_path / "new"), "mtp"
        old = edited(new, tmp_path / "old", {name: each * 0.75 for name, each in tensors_of(new).items()})
    engine, fresh = (small_engine(model, drafter=drafter, verifier="rejection") for model in (old, new))
    before = behaviour(engine)
    engine.change(NewWeights(Path(new)))
    assert before != behaviour(engine) == behaviour(fresh)


def test_a_trainer_may_drop_the_models_own_head(tmp_path):
    engine = small_engine(WithHead("qwen3.5").save(tmp_path / "old"), drafter="mtp", draft_tokens=2)
    new = save_model(family_model("qwen3.5", noise=0.1), tmp_path / "new")
    engine.change(NewWeights(tensors_of(new)))
    assert behaviour(engine) == behaviour(small_engine(new))


@pytest.mark.parametrize(
    ("family", "name", "cache"),
    [
        ("gemma4", "layer_scalar", "auto"),
        ("gemma4", "layer_scalar", "fp8"),
        ("gemma4-e-series", "layer_scalar", "fp8"),
        ("llama", "self_attn.k_scale", "fp8"),
        ("llama", "self_attn.v_scale", "fp8"),
        ("deepseek-v3", "self_attn.kv_a_layernorm.weight", "fp8"),  # a latent cache's scale follows it
    ],
)
def test_scalars_and_cache_scales_change_under_the_same_graphs(family, name, cache, tmp_path):
    old, name = save_model(family_model(family), tmp_path / "old"), f"model.layers.0.{name}"
    new = edited(old, tmp_path / "new", {name: tensors_of(old).get(name, torch.ones(1)) * 0.3})
    engine, fresh = (small_engine(model, kv_cache_dtype=cache) for model in (old, new))
    before, graphs = run(engine, REQUESTS), dict(engine._runner.context.graphs._graphs)
    engine.change(NewWeights(new))
    assert behaviour(engine) == behaviour(fresh) and run(engine, REQUESTS) != before
    assert engine._runner.context.graphs._graphs == graphs


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])  # in the second, a CPU had kept the matrices in 16 bits
def test_an_update_may_be_wider(tiny_model, dtype, tmp_path):
    wider = {name: each.float() * 1.001 for name, each in tensors_of(tiny_model).items()}
    engine, new = small_engine(tiny_model, dtype=dtype), edited(tiny_model, tmp_path / "new", wider)
    engine.change(NewWeights(new))
    assert behaviour(engine) == behaviour(small_engine(new, dtype=dtype))


def test_an_update_may_quantise_other_modules(tiny_model, tmp_path):
    old, new = (shutil.copytree(tiny_model, tmp_path / name) for name in ("old", "new"))
    quantise_folder(old, "block-fp8")
    quantise_folder(new, "block-fp8", lambda module: "mlp" in module)
    engine = small_engine(old)
    engine.change(NewWeights(new))
    assert behaviour(engine) == behaviour(small_engine(new))


def _truncate(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (_truncate, "cannot read the weights"),
        (lambda folder: edit_config(folder, rms_norm_eps=0.5), "rms_norm_eps is 0.5, and the model's is"),
        (lambda folder: edit_config(folder, rope_parameters={"rope_theta": 5.0}), "RoPE base or scaling is not"),
        (shutil.rmtree, "has no model.safetensors"),
        ({LAST: None}, f"has no tensor {LAST}"),
        ({LAST: torch.zeros(3, 3)}, "has shape"),
        ({LAST: torch.full((96, 160), torch.nan)}, f"{LAST} has a value that is not finite"),
        ({LAST: "text"}, "."),
        ({"surplus": torch.ones(1)}, "no use: surplus"),
        ({"model.norm.weight": torch.tensor([3e38, -3e38] * 48)}, "not finite"),  # only the canary may see this
    ],
)
def test_a_bad_update_is_refused_and_leaves_no_trace(served, good_drafter, tmp_path, spoil, message):
    engine, before = served
    if callable(spoil):
        spoil(source := shutil.copytree(good_drafter, tmp_path / "update"))
    else:
        source = {name: each for name, each in (tensors_of(good_drafter) | spoil).items() if each is not None}
    with pytest.raises(RefusedChangeError, match=message):
        engine.change(NewWeights(source))
    assert behaviour(engine) == before


def test_files_that_are_still_being_written_are_refused(served, good_drafter, tmp_path, monkeypatch):
    (engine, before), folder, opened = served, shutil.copytree(good_drafter, tmp_path / "update"), Incoming.open

    def open_and_write(incoming):
        save_file(tensors_of(folder) | {LAST: torch.zeros(96, 160)}, folder / "model.safetensors")
        return opened(incoming)

    monkeypatch.setattr(Incoming, "open", open_and_write)
    with pytest.raises(RefusedChangeError, match="changed while they were read"):
        engine.change(NewWeights(folder))
    assert behaviour(engine) == before


def test_a_tied_head_stays_tied(tmp_path):
    tied = save_random_model(tmp_path, tie_word_embeddings=True)
    engine, tensors = small_engine(tied), tensors_of(tied)
    before, embedding = behaviour(engine), tensors["model.embed_tokens.weight"]
    engine.change(NewWeights(tensors | {"lm_head.weight": embedding}))
    with pytest.raises(RefusedChangeError, match="the head equals the embedding"):
        engine.change(NewWeights(tensors | {"lm_head.weight": embedding * 2}))
    assert behaviour(engine) == before


def test_what_is_overwritten_is_kept_across_pieces_of_spare_memory():
    old = torch.arange(30.0).view(10, 3), torch.arange(8.0).view(2, 4).T
    before, refill = [each.clone() for each in old], Refill([torch.empty(7), torch.empty(0), torch.empty(11)])
    refill.fill(old, tuple(-each for each in before))
    assert all(map(torch.equal, old, (-each for each in before)))
    refill.undo()
    assert all(map(torch.equal, old, before))


def test_all_ranks_keep_an_update_or_none_does(served, tiny_model, good_drafter, tmp_path):
    last_ranks_line = torch.zeros(96, 160).index_fill(0, torch.tensor([95]), torch.inf)
    with replica(good_drafter, 2) as engine:
        engine.change(NewWeights(Path(tiny_model)))
        with pytest.raises(RefusedChangeError, match="not finite"):
            engine.change(NewWeights(edited(good_drafter, tmp_path / "bad", {LAST: last_ranks_line})))
        engine.change(Sleep(True))
        engine.change(Sleep(False))
        assert behaviour(engine) == served[1]


@pytest.mark.gpu
def test_sleep_frees_the_gpu_and_the_same_graphs_run_afterwards(tmp_path):
    sizes = {"hidden_size": 1536, "intermediate_size": 4096}
    old, new = (save_random_model(tmp_path / str(seed), seed=seed, **sizes) for seed in range(2))
    engine = small_engine(old, enable_sleep_mode=True, kv_cache_tokens=1 << 16)
    before, graphs = behaviour(engine), dict(engine._runner.context.graphs._graphs)
    regions = engine._apply.__self__._lendable._regions
    assert sum(region._size for region in regions) > 450e6  # of 104 MB of weights and 403 MB of KV
    engine.change(Sleep(True))
    assert not any(region._mapped for region in regions)
    engine.change(Sleep(False))
    assert behaviour(engine) == before == behaviour(small_engine(old))
    engine.change(Sleep(True))
    engine.change(NewWeights({name: each.cuda() for name, each in tensors_of(new).items()}))
    assert behaviour(engine) == behaviour(small_engine(new))
    engine.change(NewWeights(old))
    assert behaviour(engine) == before and engine._runner.context.graphs._graphs == graphs
