"""Latent attention's kernels on both devices. Triton's run in fp16 in the interpreter, and in bf16 on a GPU."""

from dataclasses import replace
from importlib import import_module

import pytest
import torch

from samedraw.kernels.latent_types import Preparation
from samedraw.kernels.layer_types import PAGE_TOKENS, LayerCache, Rows
from samedraw.kernels.reference import latent as reference
from tests.kernels.compile_check import TARGETS, compiled_kernels
from tests.kernels.test_experts import assert_near
from tests.kernels.test_gpu_layers import DEVICE, DTYPE, ON_GPU, products_in_order, seeded  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about NaN

FP8 = torch.float8_e4m3fn


class Sequence:
    """Rows at `positions` of one sequence, whose pages are shuffled and hold NaN past the last."""

    def __init__(self, backend, positions, dtype=DTYPE):
        self.kernels = import_module(f"samedraw.kernels.{backend}.latent")
        self.device, self.dtype = (DEVICE, dtype) if backend == "gpu" else (torch.device("cpu"), torch.float32)
        self.length, positions = max(positions) + 1, torch.tensor(positions, dtype=torch.int32, device=self.device)
        table = torch.randperm(self.length // PAGE_TOKENS + 2, dtype=torch.int32, device=self.device).repeat(2, 1)
        every = torch.arange(self.length, dtype=torch.int32, device=self.device)
        self.cells = table[1, every // PAGE_TOKENS] * PAGE_TOKENS + every % PAGE_TOKENS
        self.rows = Rows(torch.ones_like(positions), positions, positions, self.cells[positions], table)

    def random(self, *shape):
        return torch.randn(*shape, device=self.device).to(self.dtype)

    def table(self, lines, fp8=False):
        table = torch.full_like(self.random(self.rows.page_table.shape[1], 1, PAGE_TOKENS * lines.shape[1]), torch.nan)
        table.view(-1, lines.shape[1])[self.cells] = lines
        return table.to(FP8) if fp8 else table

    def last_row(self):
        fields = ("slots", "positions", "horizons", "cells")
        return replace(self.rows, **{name: getattr(self.rows, name)[-1:].clone() for name in fields})


both = pytest.mark.parametrize("backend", ["cpu", "gpu"])


@both
@pytest.mark.parametrize(("norm", "interleaved"), [(0, True), (1, None), (2, False)])
def test_heads_are_normed_rotated_and_stored_as_the_reference_does(backend, norm, interleaved):
    each = Sequence(backend, [3, 20])
    rotations = None if interleaved is None else each.random(21, 8).float()
    how = Preparation(*each.random(norm, 24).float(), eps=0.1, rotations=rotations, interleaved=bool(interleaved))
    x, table = each.random(2, 80)[:, 8:], each.table(each.random(21, 24))
    expected = reference.prepare(x, 24, how, each.rows)
    assert_near(each.kernels.prepare(x, 24, how, each.rows), expected)
    each.kernels.store(x[:, :24], how, each.rows, table)
    assert_near(table.view(-1, 24)[each.rows.cells], expected[:, 0])
    if norm == 1 and (ON_GPU or backend == "cpu"):  # the interpreter does not round to FP8 as a GPU does
        ours, theirs, loud = table.to(FP8), table.to(FP8), replace(how, weight=how.weight * 400)
        each.kernels.store(x[:, :24], loud, each.rows, ours)
        reference.store(x[:, :24], loud, each.rows, theirs)
        assert torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8)) and (ours.float().abs() == 448).any()


@both
@pytest.mark.parametrize("count", [40, 2048] if ON_GPU else [30])
def test_the_best_positions_are_picked_in_order_with_ties_to_the_earlier_and_nan_last(backend, count):
    each = Sequence(backend, [count // 2, count, count + 1, 5 * count, 3 * count])
    # Small whole numbers are exact in any order of adding, and often tie.
    keys, queries, weights = (each.random(*shape).round() for shape in ((each.length, 8), (5, 3, 8), (5, 5)))
    keys[7], queries[4] = torch.nan, 0  # the last row has nothing but ties
    arguments = queries, weights[:, 2:], each.table(keys), each.rows, count, 1
    picks, expected = each.kernels.pick(*arguments), reference.pick(*arguments)
    assert torch.equal(picks[1:], expected[1:]) and torch.equal(picks[0, : count // 2], expected[0, : count // 2])
    assert 7 in picks[1] and 7 not in picks[2:]


def check_attention(each, heads, rank, size, picked, fp8=False):
    count = len(each.rows.slots)
    latents, scale = each.random(each.length, rank), 0.03 if fp8 else 1.0
    scales = torch.tensor([scale, 1.0], device=latents.device) if fp8 else None
    cache = LayerCache(each.table(latents / scale, fp8), each.table(each.random(each.length, size)), scales)
    absorbed, rotated = each.random(count, heads, rank), each.random(count, heads, size)
    picks = None
    if picked:
        picks = reference.pick(rotated, rotated[:, :, 0], cache.values, each.rows, picked, 1)
    result = each.kernels.attention(absorbed, rotated, cache, each.rows, rank**-0.5, 1, picks)
    assert_near(result, reference.attention(absorbed, rotated, cache, each.rows, rank**-0.5, 1, picks))
    assert not result[0].any()
    alone = absorbed[-1:, 1:3].clone(), rotated[-1:, 1:3].clone(), cache, each.last_row(), rank**-0.5, 1
    assert torch.equal(each.kernels.attention(*alone, picks if picks is None else picks[-1:].clone()), result[-1:, 1:3])


@both
@pytest.mark.parametrize("picked", [0, 20])
def test_attention_agrees_with_the_reference_and_ignores_other_rows_and_heads(backend, picked):
    check_attention(Sequence(backend, [0, 9, 270]), 3, 20, 8, picked, fp8=bool(picked))


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "picked", "fp8"), [(128, 0, False), (64, 2048, False), (64, 2048, True)])
def test_attention_at_published_widths(heads, picked, fp8):
    check_attention(Sequence("gpu", [*range(0, 6000, 43)]), heads, 512, 64, picked, fp8)


def launch_every_kernel():
    import triton

    from samedraw.kernels.gpu import latent, launch

    if triton.runtime.driver.active.get_current_target().backend == "cuda":
        launch.chip = latent.chip = lambda device: launch.Chip(132, 227 << 10, hopper=True)
    each = Sequence("gpu", [0], torch.bfloat16)
    x, norm = each.random(1, 32, 64), each.random(64).float()
    table = each.table(x[0, :1])
    latent.store(x[0, :1], Preparation(norm, norm, 0.1, norm[None]), each.rows, table)
    latent.attention(
        x, x, LayerCache(table, table), each.rows, 1.0, 0, latent.pick(x, x[:, :, 0], table, each.rows, 64, 0)
    )


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="the other tests compile them for the device that is here")
@pytest.mark.parametrize("target", TARGETS)
def test_latent_kernels_compile(target):
    expected = {"_prepare_kernel", "_score_kernel", "_select_kernel", "_attend_kernel", "_merge_kernel"}
    assert compiled_kernels(f"{__name__}:launch_every_kernel", target) == expected
