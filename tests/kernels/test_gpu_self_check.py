"""The check at start-up stops a wrong kernel, and passes on every path that a card can select."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from benchmarks.shapes import SHAPES, write_shape
from samedraw.kernels.gpu import attention, self_check
from samedraw.kernels.gpu import layers as gpu
from samedraw.kernels.gpu.attention_schedule import HeadShape
from samedraw.kernels.gpu.launch import Chip
from samedraw.kernels.reference import layers as reference
from samedraw.workers.config import StartupError
from tests.kernels.other_cards import CARDS
from tests.workers.harness import request, run, small_engine

ON_GPU, ROOT = torch.cuda.is_available(), Path(__file__).parents[2]


def check(device):
    self_check.check_layer_kernels([HeadShape(8, 1, 32, torch.float16)], 64, device)


@pytest.fixture
def kernels(monkeypatch):
    """The interpreter would take a minute over these cases, so without a GPU the reference plays the kernels."""
    kernels = SimpleNamespace(**vars(gpu if ON_GPU else reference))
    if not ON_GPU:  # exact sums, which the number of rows cannot move
        kernels.matmul = lambda x, weight: (x.double() @ weight.data.double().T).to(x.dtype)
    monkeypatch.setattr(self_check, "kernels", kernels)
    return kernels


def last_row_off(result):
    result[-1] *= 1.02


def one_nan(result):
    result[0, 0] = torch.nan


def one_bit(result):
    result.view(torch.int16)[0, 0] ^= 1


def crash(result):
    raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered\nand advice")


def test_right_kernels_pass(kernels, triton_device):
    check(triton_device)


@pytest.mark.parametrize(
    ("name", "call", "sabotage", "message"),
    [
        ("rms_norm", 0, last_row_off, "the norm is off by 0.02"),
        ("matmul", 0, last_row_off, "the GEMM is off by 0.02"),
        ("matmul", 2, one_bit, "a GEMM of 1 rows gives a row other bits"),
        ("rope_and_cache", 0, one_nan, "RoPE is off by nan"),
        ("attention", 0, last_row_off, "whole wide tiles is off by 0.02"),
        ("attention", 1, one_bit, "split wide tiles gives a row other bits"),
        ("attention", 2, crash, "8 heads over 1 of size 32 .* illegal memory access was encountered. Another"),
        ("attention", 3, one_nan, "split narrow tiles gives a row other bits"),
    ],
)
def test_a_sabotaged_kernel_is_caught(kernels, triton_device, name, call, sabotage, message):
    kernel, results = getattr(kernels, name), []

    def sabotaged(*arguments):
        results.append(kernel(*arguments))
        if len(results) == call + 1:
            sabotage(results[-1])
        return results[-1]

    setattr(kernels, name, sabotaged)
    with pytest.raises(self_check.WrongKernelError, match=message):
        check(triton_device)


@pytest.mark.gpu
def test_a_wrong_kernel_stops_start_up(kernels, tiny_model):
    kernels.attention = lambda *arguments: gpu.attention(*arguments) * 1.05
    with pytest.raises(StartupError, match=r"fail their check on this card .* tiles is off by 0\.05"):
        small_engine(tiny_model)


def on_other_cards(cards):
    hopper = ON_GPU and torch.cuda.get_device_capability() == (9, 0)
    marks = [pytest.mark.gpu, pytest.mark.skipif(not hopper, reason="Hopper plays them"), pytest.mark.timeout(900)]
    return pytest.mark.parametrize("card", [pytest.param(card, marks=marks) for card in cards])


def assert_passes(*command, **environment):
    result = subprocess.run(command, env=os.environ | environment, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-2000:]


@on_other_cards(CARDS)
def test_every_path_that_a_card_can_select_is_right(card):
    plain = [sys.executable, "-m", "tests.kernels.other_cards", card]
    sanitized = ["compute-sanitizer", "--error-exitcode=1", "--target-processes=application-only", *plain]
    for command in (plain, sanitized) if shutil.which(sanitized[0]) else (plain,):
        assert_passes(*command, PYTORCH_NO_CUDA_MEMORY_CACHING="1")  # or a stray access would land in a pool


@on_other_cards(["A100", "L4"])
def test_formats_experts_and_hybrids_are_right_and_keep_their_bits_on_another_card(card):
    files = "kernels/test_gpu_quantised kernels/test_experts kernels/test_latent kernels/test_recurrent"
    paths = [f"tests/{file}.py" for file in [*files.split(), "workers/test_same_bits"]]
    of_engines = "(block-fp8 or awq or gpt-oss or qwen3-next) and (mixed_batch or small_chunks)"
    of_latent = "published_widths and False"  # the others need an FP8 cache, which an A100 cannot have
    chosen = f"({of_engines}) or ({of_latent}) or not (cpu or test_latent or test_same_bits)"
    assert_passes(sys.executable, "-m", "pytest", "-q", "--tb=short", "--card", card, "-k", chosen, *paths)


@pytest.mark.gpu
def test_attention_for_little_shared_memory_gives_an_engine_the_same_answers(tmp_path, monkeypatch):
    folder = write_shape("llama-3.2-1b", tmp_path, num_hidden_layers=4)
    requests = [request(length, 8, length, SHAPES["llama-3.2-1b"]["vocab_size"]) for length in (20, 300, 700, 2420)]

    def answers():
        limits = {"max_model_len": 4096, "kv_cache_tokens": 8192, "max_num_batched_tokens": 2048}
        return run(small_engine(folder, load_format="dummy", **limits), requests)

    native = answers()
    monkeypatch.setattr(attention, "chip", lambda device: Chip(132, 99 << 10, hopper=False))
    monkeypatch.setattr(HeadShape, "suits_hopper_tiles", False)
    assert answers() == native
