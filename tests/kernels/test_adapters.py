"""The LoRA kernels of both devices. Triton's run in fp16 in the interpreter, and in bf16 on a GPU."""

from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest
import torch

from samedraw.kernels.adapter_types import NO_ADAPTER, NO_ROW, LowRank, tile_rows
from samedraw.kernels.cpu import extension
from samedraw.kernels.reference import adapters as reference
from tests.kernels.compile_check import compiled_kernels

ON_GPU = torch.cuda.is_available()
RANKS = [[3, 16], [0, 40]]  # by slot and module
SLOTS = [1, NO_ADAPTER, 0, 1, 1]


class Case:
    """Two modules side by side, with NaN past each rank."""

    def __init__(self, backend, slots=SLOTS, inputs=1100, width=136):
        self.kernels, self.layers = (import_module(f"samedraw.kernels.{backend}.{n}") for n in ("adapters", "layers"))
        self.device = "cuda" if backend == "gpu" and ON_GPU else "cpu"
        self.dtype = torch.float32 if backend == "cpu" else torch.bfloat16 if ON_GPU else torch.float16
        self.slots, self.width = slots, width
        torch.manual_seed(0)
        self.x, self.residual = self.random(len(slots), inputs), self.random(len(slots), 3 * width)[:, width:]
        self.weight = self.random(2 * width, inputs) / inputs**0.5
        a, b = self.random(2, 2, 48, inputs) / inputs**0.5, self.random(2, 48, 2 * width) / 4
        for (slot, module), rank in np.ndenumerate(RANKS):
            a[slot, module, rank:] = b[slot, rank:, module * width : (module + 1) * width] = torch.nan
        ranks = torch.tensor(RANKS, dtype=torch.int32, device=self.device)
        self.factors = LowRank(a, b, ranks, torch.tensor([[0.7, 2], [1, 0.3]], device=self.device), (width, width))

    def random(self, *shape):
        return torch.randn(shape).to(self.device, self.dtype)

    def tiles(self, slots):
        return torch.from_numpy(tile_rows(np.array(slots), 2)).to(self.device)

    def product(self, scale=1.0, residual=None):
        return self.layers.matmul(self.x, self.layers.pack(self.weight), None, residual, scale)

    def results(self, kernels):
        operands = self.x, self.factors, self.tiles(self.slots)
        added = kernels.add(self.product(0.3), *operands, self.residual, 0.3)
        return added, kernels.gate(self.product(), *operands, "silu")

    def alone(self, row, module, lines, scale):
        """As a trainer has it: one module of one adapter. And as a rank has it: only some lines."""
        slot, columns = self.slots[row], slice(module * self.width + lines.start, module * self.width + lines.stop)
        x, rank = self.x[row : row + 1], RANKS[slot][module]
        product = self.layers.matmul(x, self.layers.pack(self.weight[columns]), scale=scale)
        whole, place = self.factors, (slice(slot, slot + 1), slice(module, module + 1))
        a, b = whole.a[place][:, :, :rank].contiguous(), whole.b[None, slot, :rank, columns].contiguous()
        own = LowRank(a, b, whole.ranks[place].clone(), whole.scales[place].clone(), (len(lines),))
        return self.kernels.add(product, x, own, self.tiles([0]), scale=scale) if rank else product


@pytest.fixture(scope="module", params=["cpu", "gpu"])
def case(request):
    case = Case(request.param)
    case.added, case.gated = case.results(case.kernels)
    return case


def test_they_agree_with_the_reference(case):
    for ours, theirs in zip((case.added, case.gated), case.results(reference), strict=True):
        assert (ours - theirs).float().norm() < max(torch.finfo(case.dtype).eps, 1e-6) * theirs.float().norm()
    assert not torch.allclose(case.added, case.product(0.3, case.residual), atol=0.1)


def test_a_row_without_an_adapter_keeps_the_bits_of_the_plain_kernels(case):
    row, gated = SLOTS.index(NO_ADAPTER), case.layers.pack_gated(*case.weight.chunk(2))
    assert torch.equal(case.added[row], case.product(0.3, case.residual)[row])
    assert torch.equal(case.gated[row], case.layers.gated_matmul(case.x, gated, "silu")[row])


@pytest.mark.parametrize("row", [2, 4])
def test_a_row_keeps_its_bits_alone_in_another_slot_with_no_spare_ranks_and_in_a_shard(case, row):
    lines = range(5, 100)
    added = case.alone(row, 1, lines, 0.3)[0] + case.residual[row, case.width :][5:100]
    assert torch.equal(added, case.added[row, case.width :][5:100])
    gated = case.layers.gate(*(case.alone(row, module, lines, 1.0) for module in (0, 1)), "silu")
    assert torch.equal(gated[0], case.gated[row, 5:100])


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [100, 700])
def test_a_row_keeps_its_bits_in_tiles_of_any_height(rows):
    case = Case("gpu", (SLOTS * rows)[:rows], inputs=4096, width=2048)
    whole = case.results(case.kernels)
    case.slots, case.x, case.residual = case.slots[-5:], case.x[-5:], case.residual[-5:]
    assert all(torch.equal(many[-5:], few) for many, few in zip(whole, case.results(case.kernels), strict=True))


@pytest.mark.skipif("avx512" not in extension.BUILDS, reason="needs AVX-512")
def test_the_avx_builds_agree(monkeypatch):
    case = Case("cpu")
    wide = case.results(case.kernels)
    monkeypatch.setattr(extension, "native", extension.BUILDS["avx2"])
    assert all(map(torch.equal, wide, case.results(case.kernels)))


@pytest.mark.parametrize(("fault", "tiles"), [("slot", [[2, 0]]), ("row", [[0, 5]]), ("rank", [[1, 0]])])
def test_the_cpu_kernel_checks_its_indices(fault, tiles):
    case = Case("cpu")
    factors = replace(case.factors, ranks=case.factors.ranks * 2)
    with pytest.raises(ValueError, match=f"a {fault} is out of range"):
        case.kernels.add(case.product(), case.x, factors, torch.tensor(tiles, dtype=torch.int32))


@pytest.mark.parametrize("rows", [1, 3, 17, 64, 513])
def test_tiles_hold_each_row_once_in_a_shape_that_no_mix_of_adapters_changes(rows):
    mixes = [np.zeros(rows, int), np.arange(rows) % 9 - 1, np.minimum(np.arange(rows), 8) - 1]
    for slots in mixes:
        tiles = tile_rows(slots, 8)
        assert tiles.shape == tile_rows(mixes[0], 8).shape
        found = [(row, slot) for slot, *members in tiles.tolist() for row in members if row != NO_ROW]
        assert sorted(found) == list(enumerate(slots))


def launch_all():
    case = Case("gpu")
    case.product = lambda scale=1.0: case.residual.contiguous()
    case.results(case.kernels)


@pytest.mark.skipif(ON_GPU, reason="the other tests compile them for the device that is here")
@pytest.mark.parametrize("target", ["sm_90", pytest.param("gfx942", marks=pytest.mark.slow)])
def test_the_triton_kernels_compile(target):
    kernels = {"_shrink_kernel", "_fold_segments_kernel", "_expand_kernel"}
    assert compiled_kernels(f"{__name__}:launch_all", target) == kernels
