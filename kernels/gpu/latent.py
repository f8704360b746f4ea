"""`LatentKernels` in Triton. All heads share a key, so one row fills a tile, and no program sees a second row.

A row's keys are cut into parts by their number alone. Each part has a program, and `_merge_kernel` adds them in order.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from samedraw.kernels.gpu.latent_picks import find_cells, pick
from samedraw.kernels.gpu.launch import chip, launch_options, start_next_kernel, wait_for_inputs
from samedraw.kernels.latent_types import Preparation
from samedraw.kernels.layer_types import LayerCache, Rows

__all__ = ["attention", "pick", "prepare", "store"]

_PARTS, _LEAST_PART = tl.constexpr(16), tl.constexpr(256)
_STRIP = tl.constexpr(128)  # columns of a latent. Loaded whole, each thread would look up most of a block's keys
_ROWS_AT_ONCE = 128  # which bounds the memory for parts

Strips = tuple[tl.tensor, ...]


@triton.jit
def _prepare_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    rotations_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    cells_ptr: tl.tensor,
    out_ptr: tl.tensor,
    x_stride: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK_H: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start_next_kernel(OVERLAP)
    row, heads = tl.program_id(0).to(tl.int64), (tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H))[:, None]
    columns = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    inside = (heads < HEADS) & (columns < SIZE)
    wait_for_inputs(OVERLAP)
    x = tl.load(x_ptr + row * x_stride + heads * SIZE + columns, mask=inside, other=0.0).to(tl.float32)
    if bias_ptr is not None:
        x = tl.where(inside, x - tl.sum(x, axis=1, keep_dims=True) / SIZE, 0.0)
    if weight_ptr is not None:
        x *= tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) / SIZE + eps)
        x *= tl.load(weight_ptr + columns, mask=columns < SIZE)
    if bias_ptr is not None:
        x += tl.load(bias_ptr + columns, mask=columns < SIZE)
    if rotations_ptr is not None:
        turns, pairs = columns < 2 * PAIRS, columns // 2 if INTERLEAVED else columns % PAIRS
        is_low = columns % 2 == 0 if INTERLEAVED else columns < PAIRS
        partners = tl.where(turns, columns + tl.where(is_low, 1, -1) * (1 if INTERLEAVED else PAIRS), columns)
        angles = rotations_ptr + tl.load(positions_ptr + row).to(tl.int64) * (2 * PAIRS) + pairs
        cos, sin = tl.load(angles, mask=turns), tl.load(angles + PAIRS, mask=turns)
        partner = tl.gather(x, partners.broadcast_to(x.shape), axis=1)
        x = tl.where(turns, x * cos + partner * tl.where(is_low, -sin, sin), x)
    place = row if cells_ptr is None else tl.load(cells_ptr + row).to(tl.int64)
    tl.store(out_ptr + (place * HEADS + heads) * SIZE + columns, x.to(out_ptr.dtype.element_ty), mask=inside)


@triton.jit
def _count_keys(horizons_ptr: tl.tensor, row: tl.tensor, first_key: tl.tensor, PICKS: tl.constexpr) -> tuple:
    """How many keys a row sees, and how many of them make a part."""
    count = tl.maximum(tl.load(horizons_ptr + row) + 1 - first_key, 0)
    if PICKS:
        count = tl.minimum(count, PICKS)
    return count, tl.maximum(tl.cdiv(count, 64 * _PARTS) * 64, _LEAST_PART)


@triton.jit
def _load_strips(source: tl.tensor, lines: tl.tensor, real: tl.tensor, WIDTH: tl.constexpr) -> "Strips":
    strips: "Strips" = ()  # noqa: UP037
    columns = tl.arange(0, min(max(triton.next_power_of_2(WIDTH), 16), _STRIP))[None, :]
    for first in tl.static_range(0, WIDTH, _STRIP):
        inside = real[:, None] & (first + columns < WIDTH)
        strips += (tl.load(source + lines[:, None] * WIDTH + (first + columns), mask=inside, other=0.0),)
    return strips


@triton.jit
def _add_scores(scores: tl.tensor, keys: "Strips", queries: "Strips") -> tl.tensor:
    for strip in tl.static_range(len(keys)):
        scores = tl.dot(keys[strip], queries[strip].T, scores, input_precision="ieee")
    return scores


@triton.jit
def _add_latents(totals: "Strips", decay: tl.tensor, latents: "Strips", weights: tl.tensor) -> "Strips":
    sums: "Strips" = ()  # noqa: UP037
    for strip in tl.static_range(len(latents)):
        sums += (tl.dot(latents[strip].T, weights, totals[strip] * decay, input_precision="ieee"),)
    return sums


@triton.jit(do_not_specialize=["first_row", "first_key"])
def _attend_kernel(
    absorbed_ptr: tl.tensor,
    rotated_ptr: tl.tensor,
    latents_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    page_table_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    horizons_ptr: tl.tensor,
    picks_ptr: tl.tensor,
    means_ptr: tl.tensor,
    masses_ptr: tl.tensor,
    table_stride: tl.tensor,
    first_row: tl.tensor,
    first_key: tl.tensor,
    scale: tl.tensor,
    scales_ptr: tl.tensor,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    ROTATED: tl.constexpr,
    PICKS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_N: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    heads, row = tl.program_id(0) * BLOCK_H + tl.arange(0, BLOCK_H), (first_row + tl.program_id(1)).to(tl.int64)
    wait_for_inputs(OVERLAP)
    start_next_kernel(OVERLAP)
    count, length = _count_keys(horizons_ptr, row, first_key, PICKS)
    start = tl.program_id(2) * length
    if start >= count:
        return
    end, pages_ptr = tl.minimum(start + length, count), page_table_ptr + tl.load(slots_ptr + row) * table_stride
    latent_scale = 1.0 if scales_ptr is None else tl.load(scales_ptr)
    dtype: tl.constexpr = absorbed_ptr.dtype.element_ty
    absorbed = _load_strips(absorbed_ptr, row * HEADS + heads, heads < HEADS, RANK)
    rotated = _load_strips(rotated_ptr, row * HEADS + heads, heads < HEADS, ROTATED)

    # Heads are the narrow side of every product, so that the sums fit in registers.
    totals = [tl.zeros((queries.shape[1], BLOCK_H), tl.float32) for queries in absorbed]
    largest, mass = tl.full((BLOCK_H,), -float("inf"), tl.float32), tl.zeros((BLOCK_N, BLOCK_H), tl.float32)
    for first in range(start, end, BLOCK_N):
        places = first + tl.arange(0, BLOCK_N)
        seen = places < end
        positions = tl.load(picks_ptr + row * PICKS + places, mask=seen, other=0) if PICKS else first_key + places
        cells = find_cells(pages_ptr, positions, seen)
        latents, keys = _load_strips(latents_ptr, cells, seen, RANK), _load_strips(keys_ptr, cells, seen, ROTATED)
        latents = [strip.to(dtype) for strip in latents]
        scores = _add_scores(tl.zeros(mass.shape, tl.float32), latents, absorbed)
        scores = _add_scores(scores if scales_ptr is None else scores * latent_scale, keys, rotated)
        scores = tl.where(seen[:, None], scores * scale, -float("inf"))
        new_largest = tl.maximum(largest, tl.max(scores, axis=0))
        weights, decay = tl.exp2(scores - new_largest[None, :]), tl.exp2(largest - new_largest)[None, :]
        largest, mass = new_largest, mass * decay + weights
        totals = _add_latents(totals, decay, latents, weights.to(dtype))

    parts = (tl.program_id(1) * HEADS + heads) * _PARTS + tl.program_id(2)
    masses = tl.sum((mass * 2.0**32).to(tl.int64), axis=0).to(tl.float32) * 2.0**-32  # no layout can move this sum
    factors = latent_scale / masses
    for strip in tl.static_range(len(totals)):
        columns = strip * _STRIP + tl.arange(0, totals[strip].shape[0])[:, None]
        means = (totals[strip] * factors[None, :]).to(dtype)
        tl.store(means_ptr + parts[None, :] * RANK + columns, means, mask=(heads < HEADS)[None, :] & (columns < RANK))
    tl.store(masses_ptr + parts, largest + tl.log2(masses), mask=heads < HEADS)


@triton.jit(do_not_specialize=["first_row", "first_key"])
def _merge_kernel(
    means_ptr: tl.tensor,
    masses_ptr: tl.tensor,
    horizons_ptr: tl.tensor,
    out_ptr: tl.tensor,
    first_row: tl.tensor,
    first_key: tl.tensor,
    RANK: tl.constexpr,
    PICKS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start_next_kernel(OVERLAP)
    row, heads = (first_row + tl.program_id(1)).to(tl.int64), tl.num_programs(0)
    first = (tl.program_id(1) * heads + tl.program_id(0)) * _PARTS
    count, length = _count_keys(horizons_ptr, row, first_key, PICKS)
    parts, columns = tl.cdiv(count, length), tl.arange(0, triton.next_power_of_2(RANK))
    wait_for_inputs(OVERLAP)
    every = tl.arange(0, _PARTS)
    largest = tl.max(tl.load(masses_ptr + first + every, mask=every < parts, other=-float("inf")))
    total, mass = tl.zeros(columns.shape, tl.float32), 0.0
    for part in tl.range(parts, loop_unroll_factor=4):
        weight = tl.exp2(tl.load(masses_ptr + first + part) - largest)
        total += weight * tl.load(means_ptr + (first + part) * RANK + columns, mask=columns < RANK).to(tl.float32)
        mass += weight
    mean = (total / tl.where(parts > 0, mass, 1.0)).to(out_ptr.dtype.element_ty)
    tl.store(out_ptr + (row * heads + tl.program_id(0)) * RANK + columns, mean, mask=columns < RANK)


def _prepare(x: Tensor, size: int, how: Preparation, rows: Rows, cells: Tensor | None, out: Tensor) -> Tensor:
    heads = x.shape[1] // size
    block = min(triton.next_power_of_2(heads), 8)
    _prepare_kernel[len(x), triton.cdiv(heads, block)](
        x,
        how.weight,
        how.bias,
        how.rotations,
        rows.positions,
        cells,
        out,
        x.stride(0),
        how.eps,
        HEADS=heads,
        SIZE=size,
        PAIRS=0 if how.rotations is None else how.rotations.shape[1] // 2,
        INTERLEAVED=how.interleaved,
        BLOCK_H=block,
        num_warps=1,
        **launch_options(x.device),
    )
    return out


def prepare(x: Tensor, size: int, how: Preparation, rows: Rows) -> Tensor:
    return _prepare(x, size, how, rows, None, x.new_empty(len(x), x.shape[1] // size, size))


def store(x: Tensor, how: Preparation, rows: Rows, table: Tensor) -> None:
    _prepare(x, x.shape[1], how, rows, rows.cells, table)


def choose_tile(absorbed: Tensor) -> tuple[int, int, int, int]:
    """Heads, keys, warps and stages. Only the keys decide bits, so they depend on the chip and the dtype alone."""
    rows, heads, _ = absorbed.shape
    if not chip(absorbed.device).large_tiles or absorbed.element_size() != 2:
        return 16, 16, 4, 1
    return 16 if heads <= 16 or rows * heads <= 256 else 32, 64, 4, 3


def attention(
    absorbed: Tensor,
    rotated: Tensor,
    cache: LayerCache,
    rows: Rows,
    scale: float,
    first_key: int = 0,
    picks: Tensor | None = None,
) -> Tensor:
    (count, heads, rank), out = absorbed.shape, torch.empty_like(absorbed)
    means = absorbed.new_empty(min(count, _ROWS_AT_ONCE), heads, _PARTS.value, rank)
    masses = absorbed.new_empty(means.shape[:3], dtype=torch.float32)
    options = {"RANK": rank, "PICKS": 0 if picks is None else picks.shape[1], **launch_options(absorbed.device)}
    block_h, block_n, warps, stages = choose_tile(absorbed)
    for first_row in range(0, count, _ROWS_AT_ONCE):
        now = min(count - first_row, _ROWS_AT_ONCE)
        _attend_kernel[triton.cdiv(heads, block_h), now, _PARTS.value](
            absorbed,
            rotated,
            cache.keys,
            cache.values,
            rows.page_table,
            rows.slots,
            rows.horizons,
            picks,
            means,
            masses,
            rows.page_table.stride(0),
            first_row,
            first_key,
            scale * math.log2(math.e),
            cache.scales,
            HEADS=heads,
            ROTATED=rotated.shape[2],
            BLOCK_H=block_h,
            BLOCK_N=block_n,
            num_warps=warps,
            num_stages=stages,
            **options,
        )
        _merge_kernel[heads, now](means, masses, rows.horizons, out, first_row, first_key, num_warps=2, **options)
    return out
