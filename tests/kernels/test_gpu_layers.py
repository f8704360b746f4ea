"""The Triton layer kernels: in fp16 in the interpreter, whose bf16 is wrong, and in bf16 on a GPU."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from triton.runtime import interpreter

from samedraw.kernels.gpu import launch
from samedraw.kernels.gpu import layers as gpu
from samedraw.kernels.gpu import matmul as gpu_matmul
from samedraw.kernels.gpu.attention_schedule import AttentionPlanner, HeadShape
from samedraw.kernels.layer_types import PAGE_TOKENS, HeadNorms, LayerCache, Rows, allocate_cache
from samedraw.kernels.reference import layers as reference
from tests.kernels.compile_check import TARGETS, compiled_kernels

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
DTYPE = torch.bfloat16 if ON_GPU else torch.float16


def random(*shape, dtype=DTYPE, scale=1.0):
    return (torch.randn(*shape) * scale).to(DEVICE, dtype)


def assert_near(result, expected):
    error = (result.float() - expected.float()).norm() / expected.float().norm()
    assert error < (8e-3 if ON_GPU else 2e-3)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def products_in_order(monkeypatch):
    """The interpreter's `tl.dot` is BLAS, whose sums change with a row's place. A GPU walks K in order."""

    def dot(self, a, b, total, *precision):
        sums = total.data.copy()
        for column, line in zip(a.data.T.astype(sums.dtype), b.data.astype(sums.dtype), strict=True):
            sums += np.outer(column, line)
        return interpreter.TensorHandle(sums, total.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)


@pytest.mark.parametrize("rows", [1, 19, 70, 300])
def test_matmul_adds_bias_and_a_sliced_residual(rows):
    x, weight, bias = random(rows, 200), random(75, 200, scale=0.1), random(75, dtype=torch.float32)
    residual = random(rows, 100)[:, 9:84]
    assert_near(
        gpu.matmul(x, gpu.pack(weight), bias, residual), reference.matmul(x, reference.pack(weight), bias, residual)
    )


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_gated_matmul_agrees_with_the_reference(activation):
    x, gate, up = random(5, 96), random(50, 96, scale=0.2), random(50, 96, scale=0.2)
    expected = reference.gated_matmul(x, reference.pack_gated(gate, up), activation)
    assert_near(gpu.gated_matmul(x, gpu.pack_gated(gate, up), activation), expected)


@pytest.mark.parametrize("soft_cap", [None, 5.0])
def test_logits_are_not_rounded(soft_cap):
    x, weight = random(3, 96), random(111, 96)
    expected = reference.logits(x, reference.pack(weight), soft_cap)
    torch.testing.assert_close(gpu.logits(x, gpu.pack(weight), soft_cap), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(("lines", "inputs"), [(6144, 4096), (4096, 14336), (28672, 4096), (1000, 576)])
def test_a_product_has_the_same_bits_in_any_batch_and_shard(lines, inputs):
    x, weight = torch.randn(2048, inputs, device=DEVICE).to(DTYPE), torch.randn(lines, inputs, device=DEVICE).to(DTYPE)
    whole = gpu.logits(x, gpu.pack(weight))
    for rows in (1, 5, 16, 17, 33, 64, 65, 128, 200, 256, 512, 1000):
        assert torch.equal(gpu.logits(x[-rows:], gpu.pack(weight)), whole[-rows:]), rows
        assert torch.equal(gpu.logits(x[-rows:], gpu.pack(weight[48:560])), whole[-rows:, 48:560]), rows


@pytest.mark.parametrize("width", [1, 1500])
def test_embed_takes_the_rows_it_is_asked_for(width):
    table, token_ids = random(9, width), torch.tensor([8, 0, 3, 3], dtype=torch.int32, device=DEVICE)
    assert torch.equal(gpu.embed(token_ids, gpu.pack(table)), table[token_ids])


def test_rms_norm_agrees_with_the_reference_and_ignores_other_rows():
    x, weight, residual = random(7, 600), random(600, dtype=torch.float32), random(7, 600)
    scale = weight.new_tensor([0.5])
    result = gpu.rms_norm(x, weight, 1e-5, residual, scale)
    assert_near(result, reference.rms_norm(x, weight, 1e-5, residual, scale))
    assert torch.equal(gpu.rms_norm(x[4:5].clone(), weight, 1e-5), gpu.rms_norm(x, weight, 1e-5)[4:5])


class Paged:
    """Two sequences in shuffled pages of a cache that is full of NaN."""

    def __init__(self, heads, kv_heads, size, dtype=DTYPE, features="", positions=1024):
        fp8 = "fp8" in features
        self.sinks = random(heads, dtype=torch.float32) + 5 if "sinks" in features else None
        pages, shape = 2 * positions // PAGE_TOKENS, HeadShape(heads, kv_heads, size, dtype, fp8_cache=fp8)
        scales = torch.tensor([0.03, 0.2], device=DEVICE) if fp8 else None
        self.cache = allocate_cache(pages, kv_heads, size, shape.cache_dtype, DEVICE, scales)
        self.cache.keys.fill_(torch.nan)
        self.cache.values.fill_(torch.nan)
        self.table = torch.randperm(pages).int().view(2, -1).to(DEVICE)
        angles = torch.rand(positions, size // 2) * 6
        self.rotations = torch.cat([angles.cos(), angles.sin()], dim=1).to(DEVICE)
        self.qkv = random(2, positions, (heads + 2 * kv_heads) * size, dtype=dtype)
        self.planner = AttentionPlanner.for_layers([shape], launch.chip(DEVICE), positions)

    def rows(self, *segments, split=False, padded=None):
        """Each segment is (slot, start, end)."""
        slots, starts, ends = np.array(segments).T
        row_slots = torch.tensor(np.repeat(slots, ends - starts)).to(DEVICE, torch.int32)
        positions = torch.cat([torch.arange(start, end) for _, start, end in segments]).to(DEVICE, torch.int32)
        cells = self.table[row_slots, positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
        planner, padded = self.planner.splitting(100 if split else 1), padded or len(positions)
        plan = torch.from_numpy(planner.plan(slots, ends - starts, ends, padded)).to(DEVICE)
        return Rows(row_slots, positions, positions, cells, self.table, planner.view(plan, padded))

    def write(self, kernels, rows, norms=None):
        return kernels.rope_and_cache(self.qkv[rows.slots, rows.positions], self.rotations, self.cache, rows, norms)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "normed"), [(6, 3, 16, False), (5, 5, 24, True), (0, 2, 64, True)]
)
def test_rope_and_cache_agrees_with_the_reference(heads, kv_heads, size, normed):
    paged = Paged(heads or kv_heads, kv_heads, size)
    paged.qkv = paged.qkv[..., : (heads + 2 * kv_heads) * size]
    rows = paged.rows((0, 13, 19), (1, 700, 701))
    weights = random(3, size, dtype=torch.float32)
    norms = HeadNorms(weights[0], weights[1], 1e-6, weights[2]) if normed else None
    queries, ours = paged.write(gpu, rows, norms), paged.cache
    paged.cache = LayerCache(torch.full_like(ours.keys, torch.nan), torch.full_like(ours.values, torch.nan))
    expected = paged.write(reference, rows, norms)
    for result, wanted in ((queries, expected), (ours.keys, paged.cache.keys), (ours.values, paged.cache.values)):
        torch.testing.assert_close(result, wanted, atol=0.02, rtol=0.01, equal_nan=True)


GPU_SHAPES = [
    *((32, 8, 128), (32, 8, 64), (9, 3, 64), (7, 1, 128), (4, 4, 96), (8, 4, 256), (8, 1, 512)),
    *((8, 2, 128, torch.float16), (4, 4, 64, torch.float32)),
    (64, 8, 64, DTYPE, "sinks"),
    *((*shape, DTYPE, "fp8") for shape in [(32, 8, 32), (32, 8, 64), (32, 8, 128), (8, 4, 256), (8, 1, 512)]),
]
# Window, first key, and a position where a span starts. Spans grow with the position, unless the window is short.
SIGHTS = [(300, 0, 16640), (0, 8100, 8704), (0, 0, 768), (0, 1, 34816), (5000, 0, 34816)]
INTERPRETED = [((3, 1, 24), SIGHTS[0]), ((2, 1, 16, DTYPE, "sinks fp8"), SIGHTS[1])]


@pytest.mark.parametrize(("shape", "sight"), [*product(GPU_SHAPES, SIGHTS)] if ON_GPU else INTERPRETED, ids=str)
def test_attention_has_the_same_bits_in_prefill_decode_and_verify(shape, sight):
    window, first_key, cut = sight
    paged, start, end = Paged(*shape, positions=cut + 32), cut - 22, cut + 18
    paged.write(reference, paged.rows((0, max(first_key, window and start - window + 1), end), (1, 0, 40)))

    def attend(kernels, *segments, **planning):
        rows = paged.rows(*segments, **planning)
        queries = paged.qkv[rows.slots, rows.positions, : shape[0] * shape[2]].unflatten(1, (shape[0], -1))
        return kernels.attention(queries, paged.cache, rows, 0.2, window, first_key, paged.sinks)

    wide = attend(gpu, (0, start, end), (1, 0, 40))
    assert_near(wide, attend(reference, (0, start, end), (1, 0, 40)))
    mixed = attend(gpu, (1, 7, 36), (0, cut - 3, cut + 3), split=True)
    assert torch.equal(mixed, wide[[*range(47, 76), *range(19, 25)]])
    for split in (False, True) if paged.planner.hopper else ():
        assert torch.equal(attend(gpu, (0, start, end), (1, 0, 40), split=split, padded=512), wide)
    narrow = attend(gpu, (0, cut - 3, end), (1, 0, 1))
    assert torch.equal(narrow, wide[19:41])
    assert torch.equal(attend(gpu, (0, end - 1, end), split=True), narrow[20:21])
    assert torch.equal(attend(gpu, (0, cut - 1, cut + 1), (1, 0, 1), split=True), narrow[[2, 3, 21]])


def test_attention_can_look_ahead_to_a_horizon():
    paged = Paged(2, 2, 16)
    paged.write(reference, paged.rows((0, 0, 260)))
    rows = paged.rows((0, 254, 260), split=True)
    rows = replace(rows, horizons=torch.full_like(rows.positions, 259))
    queries = random(6, 2, 16)
    assert_near(gpu.attention(queries, paged.cache, rows, 0.25), reference.attention(queries, paged.cache, rows, 0.25))


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_later_row_that_overflows_spoils_only_the_rows_that_attend_to_it(poison):
    paged = Paged(2, 1, 16)
    rows = paged.rows((0, 0, 6))
    clean = gpu.attention(paged.write(gpu, rows), paged.cache, rows, 0.25)
    paged.qkv[0, 4, -1] = poison
    spoiled = gpu.attention(paged.write(gpu, rows), paged.cache, rows, 0.25)
    assert torch.equal(spoiled[:4], clean[:4])
    assert spoiled[4:].isnan().all()


def launch_every_kernel():
    import triton

    from samedraw.kernels.gpu import attention, matmul_tiles

    if triton.runtime.driver.active.get_current_target().backend == "cuda":
        launch.chip = attention.chip = matmul_tiles.chip = lambda device: launch.Chip(132, 227 << 10, True, True)
    weight = random(256, 256, dtype=torch.bfloat16)
    x, norm = weight[:1], random(256, dtype=torch.float32)
    gpu_matmul.matmul(x, gpu.pack(weight), norm, x)
    gpu_matmul.logits(x, gpu.pack(weight), 30.0)
    gpu_matmul.gated_matmul(weight, gpu.pack_gated(weight, weight), "silu")
    gpu.rms_norm(x, norm, 1e-6, x)
    gpu.embed(torch.zeros(3, dtype=torch.int32), gpu.pack(weight))
    paged = Paged(8, 2, 128, torch.bfloat16)
    rows = paged.rows((0, 0, 40))
    gpu.attention(paged.write(gpu, rows, HeadNorms(norm, norm, 1e-6, norm)), paged.cache, rows, 0.1)
    if paged.planner.hopper:
        gpu.attention(paged.write(reference, rows), paged.cache, paged.rows((0, 0, 40), padded=512), 0.1)
        for size in (32, 256):  # where narrow and wide tiles have different instructions
            paged = Paged(8, 2, size, torch.bfloat16, "fp8")
            gpu.attention(paged.write(reference, rows), paged.cache, paged.rows((0, 0, 40)), 0.1)


@pytest.mark.skipif(ON_GPU, reason="the other tests compile them for the device that is here")
@pytest.mark.parametrize("target", TARGETS)
def test_layer_kernels_compile(target):
    assert compiled_kernels(f"{__name__}:launch_every_kernel", target) == {
        "_matmul_kernel",
        "_rms_norm_kernel",
        "_take_rows_kernel",
        "_rope_and_cache_kernel",
        "_attention_kernel",
        "_fold_kernel",
        *["hopper_attention_kernel"] * (target == "sm_90"),
    }
