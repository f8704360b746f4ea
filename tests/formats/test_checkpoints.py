"""Quantised checkpoints mean what their makers mean, or stop start-up."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from samedraw.kernels.backends import layer_kernels
from samedraw.kernels.reference.quantised import decode
from samedraw.workers.config import StartupError
from samedraw.workers.models.formats.interface import whole
from samedraw.workers.models.formats.matrices import Matrices
from samedraw.workers.models.formats.rounding import rounded
from samedraw.workers.models.formats.scheme import FP8_AS_LOADED, read_scheme
from samedraw.workers.models.formats.stored import read_quantised
from samedraw.workers.models.weights import DummyWeights, StoredWeights
from tests.formats.checkpoints import GPTQ, LAYOUTS, QUARK, compressed, quantise, quantise_folder
from tests.tiny_models import BOS, random_model
from tests.workers.harness import assert_scores_agree, edit_config, prompt_of, request, run, small_engine

ON_GPU, CPU = torch.cuda.is_available(), torch.device("cpu")
DEVICE = torch.device("cuda:0") if ON_GPU else CPU
EXACT = {"enforce_eager": True} | ({} if ON_GPU else {"dtype": "float32"})
PROMPT = [BOS, *prompt_of(40)]


@pytest.fixture
def copy(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "copy")


def stored_module(name, config=None, **changes):
    layout = LAYOUTS[name]
    matrix, scales = quantise(torch.randn(200, 160) / 4, layout)
    tensors = {f"m.{key}": each for key, each in (layout.tensors(matrix, scales) | changes).items() if each is not None}
    scheme = read_scheme({"text_config": {"quantization_config": layout.config | (config or {})}})
    return matrix, read_quantised(
        StoredWeights("it", [], tensors), scheme, whole("m", 200, 160).within(range(41, 150)), CPU
    )


def prompt_scores(engine):
    return torch.tensor(run(engine, [request(prompt=PROMPT, max_tokens=0, prompt_logprobs=True)])[0].prompt_logprobs)


def model_with(decoded):
    oracle = random_model()
    for module, matrix in decoded.items():
        oracle.get_submodule(module).weight.data = matrix
    return oracle


def assert_agrees(engine, oracle, rounds_inputs=False):
    if ON_GPU and rounds_inputs:  # with FP8 activations, transformers' own scores move by 0.25 on average
        expected = oracle(torch.tensor([PROMPT[:-1]])).logits[0, :, : engine.info.vocab_size].log_softmax(dim=1)
        errors = (prompt_scores(engine) - expected[range(len(expected)), PROMPT[1:]]).abs()
        assert errors.mean() < 0.4 and errors.max() < 1.5
    else:
        assert_scores_agree(engine, oracle, PROMPT, tolerance=0.3 if ON_GPU else 2e-3)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_shard_that_cuts_through_blocks_and_words_reads_as_it_was_written(name):
    written, read = stored_module(name)
    assert torch.equal(decode(read), decode(written)[41:150])


@pytest.mark.parametrize("name", ["block-fp8", "modelopt-nvfp4", "gptq"])
def test_a_model_agrees_with_transformers_though_some_joined_modules_stay_dense(copy, name):
    dense = ("0.self_attn.k_proj", "1.mlp.up_proj")
    decoded = quantise_folder(
        copy, name, lambda module: module.endswith(("_proj", "head")) and not module.endswith(dense)
    )
    if name.startswith("modelopt"):  # which may say so in a file of its own
        edit_config(copy, quantization_config=None)
        (copy / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    assert_agrees(small_engine(copy, **EXACT), model_with(decoded), "fp8" in name)


def test_fp8_as_loaded_rounds_the_layers_alone_and_moves_the_fingerprint(tiny_model):
    layers = {name: module.weight.data for name, module in random_model().named_modules() if name.endswith("_proj")}
    engine = small_engine(tiny_model, quantization="fp8", **EXACT)
    oracle = model_with({name: decode(rounded(each, FP8_AS_LOADED.forms[0])) for name, each in layers.items()})
    assert_agrees(engine, oracle, rounds_inputs=True)
    if ON_GPU:  # its likeliest tokens stay near too
        assert_scores_agree(engine, oracle, PROMPT, tolerance=1.5)
    assert engine.info.fingerprint != small_engine(tiny_model, **EXACT).info.fingerprint


def test_an_fp8_cache_uses_the_checkpoints_scales(copy):
    """Values that are 2^12 times smaller are lost without their scale, and exactly as good with it."""

    def scores(**settings):
        return prompt_scores(small_engine(copy, enforce_eager=True, **settings))

    plain, in_fp8 = scores(), scores(kv_cache_dtype="fp8")
    assert 0.01 < (in_fp8 - plain).abs().mean() < 0.3
    tensors, name = load_file(copy / "model.safetensors"), "model.layers.1.self_attn"
    tensors |= {
        f"{name}.{key}.weight": tensors[f"{name}.{key}.weight"] * by
        for key, by in [("v_proj", 2**-12), ("o_proj", 2**12), ("k_proj", 2**10), ("q_proj", 2**-10)]
    }
    scales = {f"{name}.k_scale": torch.tensor([2.0**10]), f"{name}.v_proj.v_scale": torch.tensor(2.0**-12)}
    save_file({key: each.clone() for key, each in (tensors | scales).items()}, copy / "model.safetensors")
    assert torch.equal(scores(kv_cache_dtype="fp8"), in_fp8)
    assert torch.equal(scores(), plain)


@pytest.mark.parametrize(
    ("name", "config", "tensors", "cause"),
    [
        ("gptq", {"quant_method": "hqq"}, {}, "method 'hqq' is not supported"),
        ("gptq", {"desc_act": True}, {}, "activation order"),
        ("gptq", {}, {"g_idx": torch.arange(160).flip(0) // 32}, "activation order"),
        ("gptq", {"bits": 3}, {}, "3-bit weights"),
        ("gptq", {"group_size": 64}, {}, r"scales of shape \[200, 5\]"),
        ("gptq", {"group_size": None}, {}, "config is not valid"),
        ("gptq", {"checkpoint_format": "gptq_v2"}, {}, "and zero points, which"),
        ("gptq", {"checkpoint_format": "marlin"}, {}, "checkpoint_format 'marlin'"),
        ("awq", {"version": "gemv"}, {}, "version 'gemv'"),
        ("awq", {}, {"qzeros": None}, "has no qzeros"),
        ("block-fp8", {}, {"weight_scale_inv": None}, "has no weight_scale"),
        ("block-fp8", {}, {"weight_scale_inv": torch.full((2, 2), torch.nan)}, "not finite"),
        ("block-fp8", {}, {"weight": torch.zeros(200, 160, dtype=torch.float8_e5m2)}, "weight of torch.float8_e5m2"),
        ("compressed-int8", {"quant_method": "fp8"}, {}, "is int8 .* does not explain"),
        ("compressed-int4", {}, {"weight_zero_point": None}, "no zero points"),
        ("compressed-int4", {"transform_config": {"config_groups": {}}}, {}, "transform_config"),
        ("compressed-int4", compressed("int", 4, "group", group_size=32, actorder="group"), {}, "actorder 'group'"),
        ("compressed-nvfp4", {}, {"weight_global_scale": None, "weight_scale_2": torch.ones(1)}, "no weight_global"),
        ("modelopt-fp8", {"quant_algo": "MXFP8"}, {}, "quant_algo 'MXFP8'"),
        ("quark-mxfp4", QUARK | {"algo_config": [{"name": "quarot"}]}, {}, "rotations"),
        ("quark-mxfp4", {}, {"weight_scale": torch.full((200, 5), 255, dtype=torch.uint8)}, "not finite"),
    ],
)
def test_what_cannot_be_read_for_certain_is_refused_by_name(name, config, tensors, cause):
    with pytest.raises(StartupError, match=cause):
        stored_module(name, config, **tensors)


def test_a_checkpoint_is_not_quantised_twice(copy):
    edit_config(copy, quantization_config=GPTQ)
    with pytest.raises(StartupError, match="quantised already, to int4"):
        small_engine(copy, quantization="fp8")


@pytest.mark.parametrize("side", [64, 4096 if ON_GPU else 576])
def test_a_drafter_and_the_head_that_it_borrows_are_rounded_only_where_that_is_faster(side):
    part, x = whole("module", side, side), torch.randn(2, side).to(DEVICE, torch.bfloat16 if ON_GPU else torch.float32)
    target, drafter = (Matrices(DummyWeights(DEVICE), DEVICE, torch.bfloat16, drafts) for drafts in (False, True))
    head, own = target.table(part), drafter.table(part)
    assert head.is_dense
    assert (
        own.is_dense
        == drafter.gated(part, part).is_dense
        == (side == 64 or "portable" in layer_kernels(DEVICE).variant())
    )
    assert torch.equal(drafter.rounded_for_drafts(head).logits(x), own.logits(x))
