"""What is particular to models with recurrent layers. They are also rows of the tests that every family passes."""

import json
import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.shapes import SHAPES
from samedraw.workers.config import MAX_DRAFT_TOKENS
from samedraw.workers.models.families import parse_architecture
from samedraw.workers.startup import _pace, start_engine
from tests.families import family_model, save_family
from tests.formats.checkpoints import quantise_folder
from tests.formats.test_checkpoints import EXACT, ON_GPU, prompt_scores
from tests.mtp_heads import WithHead
from tests.tiny_heads import save_random_head
from tests.tiny_models import END_OF_TURN, EOS, save_model
from tests.workers.harness import (
    Answer,
    assert_scores_agree,
    fill_kv_with_nan,
    prompt_of,
    request,
    run,
    run_alone,
    small_config,
    small_engine,
)
from tests.workers.ranks import replica
from tests.workers.test_grammar import GRAMMAR
from tests.workers.test_remote_drafting import Pair

STEM = prompt_of(100)
REQUESTS = [
    request(prompt=STEM[:shared] + prompt_of(own, seed), max_tokens=40, seed=seed)
    for seed, (shared, own) in enumerate([(0, 1), (3, 11), (80, 0), (100, 0), (100, 0), (70, 75), (70, 80)], 1)
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_family("qwen3.5", tmp_path_factory.mktemp("hybrid"))


@pytest.fixture(scope="module")
def plain(model):
    return small_engine(model, enforce_eager=True)


@pytest.fixture(scope="module")
def expected(plain):
    return run_alone(plain, REQUESTS)


def test_a_token_500_positions_back_reaches_the_logits_through_the_state_alone(tmp_path):
    oracle = family_model("qwen3.5", linear_key_head_dim=128, linear_value_head_dim=128)
    oracle.model.layers[1].self_attn.o_proj.weight.data.zero_()
    prompt = prompt_of(501)
    with torch.no_grad():
        one, other = oracle(torch.tensor([prompt, [9, *prompt[1:]]]), use_cache=False).logits[:, -1].log_softmax(dim=1)
    assert (one - other).abs()[one.topk(10).indices].max() > 0.02
    engine = small_engine(save_model(oracle, tmp_path), dtype="float32", enforce_eager=True)
    assert_scores_agree(engine, oracle, prompt, tolerance=2e-3)


def test_any_cut_rejection_cancellation_or_preemption_changes_nothing(model, expected):
    rng, seen = random.Random(0), Counter()

    def hints(sequence, count):
        index = int(sequence.request.id)
        right = (REQUESTS[index].prompt + expected[index].tokens)[len(sequence.tokens) :][:count]
        wrong = rng.randrange(count + 1)
        return [*right[:wrong], *(token ^ 1 for token in right[wrong:])]

    source = SimpleNamespace(continuation=hints, forget=lambda sequence: None)
    config = small_config(model, drafter="elsewhere", draft_tokens=MAX_DRAFT_TOKENS, max_num_seqs=2, max_model_len=200)
    engine = start_engine(replace(config, kv_cache_tokens=500), hint_source=source)
    scheduler = engine._scheduler
    reach = scheduler.caches.reach
    scheduler.caches.reach = lambda lease: min(reach(lease), lease.published * 16 + rng.randint(16, 70))
    fill_kv_with_nan(engine)
    for round_ in range(8):
        engine._overlaps, answers = round_ % 2 == 1, [Answer() for _ in REQUESTS]
        for index in rng.sample(range(len(REQUESTS)), len(REQUESTS)):
            engine.add(replace(REQUESTS[index], id=str(index)))
        while engine.has_work:
            for update in engine.step():
                answers[int(update.id)].add(update)
                seen.update({update.accepted: update.drafted > 0, "cached": update.cached_tokens > 0})
            if scheduler.running and rng.random() < 0.15:
                victim, mishap = rng.choice(list(scheduler.running)), rng.choice(["preempted", "cancelled"])
                seen[mishap] += 1
                if mishap == "preempted":
                    scheduler._preempt(victim)
                else:
                    engine.abort(victim.request.id)
                    engine.add(replace(victim.request, generated=answers[int(victim.request.id)].tokens[:]))
        assert answers == expected
    assert all(seen[each] for each in (*range(1 + MAX_DRAFT_TOKENS), "cached", "preempted", "cancelled")), seen


@pytest.mark.parametrize("kind", ["eagle3", "dflash"])
def test_a_head_changes_nothing_with_or_without_snapshots(model, expected, tmp_path, kind):
    engine = small_engine(model, drafter=save_random_head(tmp_path, kind), draft_tokens=4)
    first, again = run(engine, REQUESTS), run(engine, REQUESTS)
    assert first == again == expected
    assert again[3].cached >= 64 and again[3].drafted > 30


def test_as_a_draft_model_its_states_follow_rejections_snapshots_and_lag(model, expected):
    engine = small_engine(model, drafter=model, draft_tokens=16)
    engine._speculation.lengths.choose = lambda _, most, *rest: [n * (engine.stats().steps % 12 > 9) for n in most]
    answers = [*run(engine, REQUESTS), *run(engine, REQUESTS)]
    assert answers == expected * 2
    assert sum(each.accepted for each in answers) > 0.9 * sum(each.drafted for each in answers) > 100


def test_under_rejection_a_draft_models_snapshots_give_the_same_drafts(model, tmp_path):
    """There, drafts decide answers."""
    engine = small_engine(model, drafter=save_family("qwen3.5", tmp_path, noise=0.1), verifier="rejection")
    engine._overlaps, alone = True, run_alone(engine, REQUESTS)
    turns = [request(prompt=[*each.prompt, *answer.tokens, 9]) for each, answer in zip(REQUESTS, alone, strict=True)]
    assert run(engine, REQUESTS) == alone
    answers = run(engine, turns)
    assert answers == run_alone(engine, turns)
    assert answers[3].cached == 128 and 0 < answers[3].accepted < answers[3].drafted


def test_as_a_remote_drafter_it_gives_the_drafts_of_a_local_one(model, expected, tmp_path):
    twin, pair = save_family("qwen3.5", tmp_path, noise=0.05), Pair(model)
    pair.connect(small_engine(twin))
    local = small_engine(model, drafter=twin, draft_tokens=4)
    pair.drafter._overlaps, pair.target._overlaps, local._overlaps = True, False, False
    for each, answer in zip(REQUESTS[3:6], expected[3:6], strict=True):
        (remote,), (beside,) = run(pair.target, [each]), run(local, [each])
        assert remote == answer
        assert 0 < remote.accepted == beside.accepted < beside.drafted


def test_grammars_audits_and_resumptions_start_from_snapshots(model, plain, expected):
    engine, claimed = small_engine(model, drafter=model, draft_tokens=4), expected[3].tokens
    ruled = replace(REQUESTS[3], grammar=GRAMMAR, stop_token_ids=frozenset([EOS, END_OF_TURN]))
    others = [ruled, replace(REQUESTS[3], audit=True, generated=claimed), replace(REQUESTS[3], generated=claimed[:30])]
    run(engine, REQUESTS[4:5])
    answers = run(engine, others)
    assert answers == run_alone(plain, others)
    assert [answer.tokens for answer in answers[1:]] == [claimed, claimed[30:]]
    assert [answer.cached for answer in answers] == [96] * 3


@pytest.mark.slow
def test_ranks_with_records_of_different_sizes_restore_their_snapshots(tmp_path):
    model = save_family("qwen3-next", tmp_path)
    with replica(model, 3, drafter="ngram", draft_tokens=2) as engine:
        answers = run(engine, [replace(each, max_tokens=3) for each in REQUESTS[3:5]])
    assert answers == run_alone(small_engine(model), [replace(each, max_tokens=3) for each in REQUESTS[3:5]])
    assert answers[1].cached == 96


def test_steering_takes_guesses_back_out_of_the_state(plain, expected):
    original, tokens = REQUESTS[3], expected[3].tokens
    plain.add(replace(original, id="steered"))
    for settled in ([], tokens[:5], [tokens[5] ^ 1], tokens[6:30]):
        plain.steer("steered", settled, 40)
        while plain.has_work:
            plain.step()
    start, guess = plain.guess("steered")
    plain.abort("steered")
    (whole,) = run_alone(plain, [replace(original, generated=[*tokens[:5], tokens[5] ^ 1, *tokens[6:30]])])
    assert (start, guess) == (130, whole.tokens[:9])


def test_a_sequence_takes_the_same_memory_with_1_draft_and_15(model):
    def record_pages(draft_tokens):
        engine = small_engine(model, drafter="ngram", draft_tokens=draft_tokens, enforce_eager=True)
        engine.add(request(prompt=[5]))
        engine.step()
        return engine.stats().used_pages

    assert record_pages(1) == record_pages(15) > 1


@pytest.mark.parametrize(("shape", "rows"), [("qwen3.5-27b", 768), ("llama-3.1-8b", 512)])
def test_a_prefill_step_has_rows_that_fill_a_gpu_at_the_models_width(shape, rows):
    assert _pace(parse_architecture(SHAPES[shape]), torch.device("cuda")).quantum == rows


def test_fp8_weights_and_pages_keep_equal_bits(model):
    engine = small_engine(model, quantization="fp8", kv_cache_dtype="fp8", drafter="ngram")
    assert run(engine, REQUESTS) == run_alone(engine, REQUESTS)


def make_multimodal(folder):
    """As Qwen3.5 is published: the text model is nested, the head is not, and the decay rates are fp32."""
    tensors, text = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    tensors = {
        name.replace("model.", "model.language_model."): each.float() if name.endswith("A_log") else each.clone()
        for name, each in tensors.items()
    }
    save_file(tensors | {"model.visual.pos_embed.weight": torch.ones(2, 2)}, folder / "model.safetensors")
    outer = {
        "model_type": text["model_type"].removesuffix("_text"),
        "quantization_config": text.pop("quantization_config"),
    }
    (folder / "config.json").write_text(json.dumps(outer | {"text_config": text}))


@pytest.mark.parametrize(
    ("family", "layout"), [("qwen3.5", "block-fp8"), ("qwen3.5", "gptq"), ("qwen3-next", "block-fp8")]
)
def test_a_quantised_checkpoint_as_published_agrees_with_transformers_and_drafts_with_its_head(
    family, layout, tmp_path
):
    """Its makers leave the projections of strengths and decays dense."""
    pair = WithHead(family)
    pair.save(tmp_path)
    ends = ("_proj", "_qkv", "_z", "_qkvz")
    decoded = quantise_folder(tmp_path, layout, lambda module: module.endswith(ends) and ".experts." not in module)
    for module in (each for each in decoded if each.startswith("model.")):
        pair.target.get_submodule(module).weight.data = decoded[module]
    if family == "qwen3.5":
        make_multimodal(tmp_path)
    exact = small_engine(tmp_path, device="cpu", dtype="float32")
    assert_scores_agree(exact, pair.target, STEM, tolerance=2e-3)
    plain, drafting = (small_engine(tmp_path, drafter=each, draft_tokens=3, **EXACT) for each in ("none", "auto"))
    if ON_GPU:  # with FP8 activations, transformers' own scores of these models move by 1 on average
        assert (prompt_scores(plain) - prompt_scores(exact)).abs().mean() < 1.5
    if ON_GPU and layout == "gptq":  # it keeps 16-bit activations, so every score stays near
        assert_scores_agree(plain, pair.target, STEM, tolerance=1.5)
    answers = run(drafting, REQUESTS[2:5])
    assert answers == run_alone(plain, REQUESTS[2:5])
    assert drafting.info.drafter == "mtp" and answers[2].cached >= 64 and answers[2].drafted > 30
