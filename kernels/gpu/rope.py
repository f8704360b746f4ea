"""Head norms, RoPE and the write to the KV cache, in one kernel."""

import triton
import triton.language as tl
from torch import Tensor

from samedraw.kernels.gpu.launch import launch_options, start_next_kernel, wait_for_inputs
from samedraw.kernels.layer_types import PAGE_TOKENS, HeadNorms, LayerCache, Rows

_PAGE = tl.constexpr(PAGE_TOKENS)
_HEADS_A_PROGRAM = tl.constexpr(4)

Halves = tuple[tl.tensor, tl.tensor]


@triton.jit
def _halves(pairs: tl.tensor, HALF: tl.constexpr, ROTATED: tl.constexpr) -> "Halves":
    """Where in a head each pair lies. The elements that do not rotate are paired too."""
    if ROTATED == HALF or ROTATED == 0:
        low, high = pairs, pairs + HALF
    else:
        low, high = pairs + tl.where(pairs < ROTATED, 0, ROTATED), pairs + tl.where(pairs < ROTATED, ROTATED, HALF)
    return low, high


@triton.jit
def _load_heads(
    pointers: tl.tensor,
    inside: tl.tensor,
    pairs: tl.tensor,
    halves: "Halves",
    norm_ptr: tl.tensor,
    eps: tl.tensor,
    HALF: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    low = tl.load(pointers + halves[0], mask=inside, other=0.0).to(tl.float32)
    high = tl.load(pointers + halves[1], mask=inside, other=0.0).to(tl.float32)
    if norm_ptr is not None:
        factor = tl.rsqrt(tl.sum(low * low + high * high, axis=1, keep_dims=True) / (2 * HALF) + eps)
        low = low * factor * tl.load(norm_ptr + halves[0], mask=pairs < HALF, other=0.0)
        high = high * factor * tl.load(norm_ptr + halves[1], mask=pairs < HALF, other=0.0)
    return low, high


@triton.jit
def _store_heads(pointers: tl.tensor, inside: tl.tensor, halves: "Halves", low: tl.tensor, high: tl.tensor) -> None:
    tl.store(pointers + halves[0], low.to(pointers.dtype.element_ty), mask=inside)
    tl.store(pointers + halves[1], high.to(pointers.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["heads", "kv_heads"])
def _rope_and_cache_kernel(
    qkv_ptr: tl.tensor,
    rotations_ptr: tl.tensor,
    query_scales_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    cells_ptr: tl.tensor,
    query_norm_ptr: tl.tensor,
    key_norm_ptr: tl.tensor,
    value_norm_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    eps: tl.tensor,
    HALF: tl.constexpr,
    ROTATED: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start_next_kernel(OVERLAP)
    SIZE: tl.constexpr = 2 * HALF
    row, pairs = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    halves = _halves(pairs, HALF, ROTATED)
    cell, position = tl.load(cells_ptr + row).to(tl.int64), tl.load(positions_ptr + row).to(tl.int64)
    angle_ptrs = rotations_ptr + position * (2 * ROTATED) + pairs
    cos = tl.load(angle_ptrs, mask=pairs < ROTATED, other=1.0)
    sin = tl.load(angle_ptrs + ROTATED, mask=pairs < ROTATED, other=0.0)
    row_ptr = qkv_ptr + row * (heads + 2 * kv_heads) * SIZE
    head_ids = tl.program_id(1) * _HEADS_A_PROGRAM + tl.arange(0, _HEADS_A_PROGRAM)[:, None]
    query_programs = tl.cdiv(heads, _HEADS_A_PROGRAM)
    if scales_ptr is not None:
        key_scale, value_scale = tl.load(scales_ptr), tl.load(scales_ptr + 1)
    wait_for_inputs(OVERLAP)

    if tl.program_id(1) < query_programs:
        inside = (head_ids < heads) & (pairs < HALF)
        low, high = _load_heads(row_ptr + head_ids * SIZE, inside, pairs, halves, query_norm_ptr, eps, HALF)
        low, high = low * cos - high * sin, high * cos + low * sin
        if query_scales_ptr is not None:
            query_scale = tl.load(query_scales_ptr + position)
            low, high = low * query_scale, high * query_scale
        _store_heads(queries_ptr + (row * heads + head_ids) * SIZE, inside, halves, low, high)
    else:
        kv_ids = head_ids - query_programs * _HEADS_A_PROGRAM
        inside = (kv_ids < kv_heads) & (pairs < HALF)
        key_ptrs, value_ptrs = row_ptr + (heads + kv_ids) * SIZE, row_ptr + (heads + kv_heads + kv_ids) * SIZE
        low, high = _load_heads(key_ptrs, inside, pairs, halves, key_norm_ptr, eps, HALF)
        value_low, value_high = _load_heads(value_ptrs, inside, pairs, halves, value_norm_ptr, eps, HALF)
        # Attention gives a later row's value the weight 0, and 0 * NaN is NaN. So a value that is not finite is
        # stored as 0 and its key as NaN, which spoils only the rows that really attend to it.
        finite = (tl.abs(value_low) < float("inf")) & (tl.abs(value_high) < float("inf"))
        low = tl.where(finite, low, float("nan"))
        places = ((cell // _PAGE * kv_heads + kv_ids) * _PAGE + cell % _PAGE) * SIZE
        low, high = low * cos - high * sin, high * cos + low * sin
        value_low, value_high = tl.where(finite, value_low, 0.0), tl.where(finite, value_high, 0.0)
        if scales_ptr is not None:  # the conversion to FP8 saturates
            low, high = low / key_scale, high / key_scale
            value_low, value_high = value_low / value_scale, value_high / value_scale
        _store_heads(keys_ptr + places, inside, halves, low, high)
        _store_heads(values_ptr + places, inside, halves, value_low, value_high)


def rope_and_cache(
    qkv: Tensor,
    rotations: Tensor,
    cache: LayerCache,
    rows: Rows,
    norms: HeadNorms | None = None,
    query_scales: Tensor | None = None,
) -> Tensor:
    heads, half = qkv.shape[1] // cache.head_size - 2 * cache.kv_heads, cache.head_size // 2
    queries = qkv.new_empty(len(qkv), heads, cache.head_size)
    programs = sum(triton.cdiv(count, _HEADS_A_PROGRAM.value) for count in (heads, cache.kv_heads))
    _rope_and_cache_kernel[(len(qkv), programs)](
        qkv,
        rotations,
        query_scales,
        rows.positions,
        rows.cells,
        *((None, None, None) if norms is None else (norms.query, norms.key, norms.value)),
        queries,
        cache.keys,
        cache.values,
        cache.scales,
        heads,
        cache.kv_heads,
        0.0 if norms is None else norms.eps,
        HALF=half,
        ROTATED=rotations.shape[1] // 2,
        BLOCK=triton.next_power_of_2(half),
        num_warps=1,
        **launch_options(qkv.device),
    )
    return queries
