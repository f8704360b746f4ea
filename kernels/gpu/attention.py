"""Paged attention that gives a row the same bits in prefill, decode and verify.

Keys are cut into spans at fixed positions. Each span's online softmax starts afresh, and spans are folded left to
right. So it makes no difference whether one program loops over a row's spans or many take one each.

A tile's lanes are (row, query head) pairs. A wide tile has them down its first axis. A narrow tile is transposed,
so that the tensor cores' 64 lines go to keys and not to padding.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from samedraw.kernels.gpu.attention_schedule import (
    FOLD_FIELDS,
    ITEM_FIELDS,
    NARROW_LANES,
    PROGRAMS_AT_ONCE,
    SPAN,
    Schedule,
    wide_lanes,
)
from samedraw.kernels.gpu.launch import chip, launch_options, prefetch, start_next_kernel, wait_for_inputs
from samedraw.kernels.layer_types import PAGE_TOKENS, LayerCache, Rows

_PAGE, _SPAN = tl.constexpr(PAGE_TOKENS), tl.constexpr(SPAN)
_ITEM_FIELDS, _FOLD_FIELDS = tl.constexpr(ITEM_FIELDS), tl.constexpr(FOLD_FIELDS)
_NO_PEAK = tl.constexpr(-1e30)  # finite, so that an empty span folds to nothing rather than to NaN
_FOLD_UNROLL = tl.constexpr(16)
_FAR = tl.constexpr(1 << 30)
_THREADS = tl.constexpr(128)

Softmax = tuple[tl.tensor, tl.tensor, tl.tensor]  # each lane's peak, its mass, and its weighted sum of values


@triton.jit
def _empty(LANES: tl.constexpr, BLOCK_D: tl.constexpr, ACROSS: tl.constexpr) -> "Softmax":
    """ACROSS is the axis that is not the lanes'."""
    total = tl.zeros((LANES, BLOCK_D) if ACROSS else (BLOCK_D, LANES), tl.float32)
    return tl.full((LANES,), _NO_PEAK, tl.float32), tl.zeros((LANES,), tl.float32), total


@triton.jit
def _fold(before: "Softmax", span: "Softmax", ACROSS: tl.constexpr) -> "Softmax":
    peak = tl.maximum(before[0], span[0])
    old, new = tl.exp2(before[0] - peak), tl.exp2(span[0] - peak)
    total = tl.fma(before[2], tl.expand_dims(old, ACROSS), span[2] * tl.expand_dims(new, ACROSS))
    return peak, tl.fma(before[1], old, span[1] * new), total


@triton.jit
def _exact_sum(weights: tl.tensor, ACROSS: tl.constexpr) -> tl.tensor:
    """Of weights in [0, 2), in fixed point, so that the order cannot matter: adding 2 leaves them in the mantissa."""
    units = (weights + 2.0).to(tl.int32, bitcast=True) - 0x40000000
    return tl.sum(units, axis=ACROSS).to(tl.float32) * (1.0 / (1 << 22))


@triton.jit
def _extend(span: "Softmax", scores: tl.tensor, values: tl.tensor, scale: tl.tensor, ACROSS: tl.constexpr) -> "Softmax":
    peak = tl.maximum(span[0], tl.max(scores, axis=ACROSS) * scale)
    weights, kept = tl.exp2(tl.fma(scores, scale, tl.expand_dims(-peak, ACROSS))), tl.exp2(span[0] - peak)
    mass, total = tl.fma(span[1], kept, _exact_sum(weights, ACROSS)), span[2] * tl.expand_dims(kept, ACROSS)
    if ACROSS:
        total = tl.dot(weights.to(values.dtype), values, total, input_precision="ieee")
    else:
        total = tl.dot(values.T, weights.to(values.dtype), total, input_precision="ieee")
    return peak, mass, total


@triton.jit
def _normalise(softmax: "Softmax", ACROSS: tl.constexpr) -> tl.tensor:
    return softmax[2] * tl.expand_dims(1.0 / tl.where(softmax[1] == 0.0, 1.0, softmax[1]), ACROSS)


@triton.jit
def _pages(pages_ptr: tl.tensor, key_ids: tl.tensor, end: tl.tensor) -> tl.tensor:
    return tl.load(pages_ptr + tl.minimum(key_ids // _PAGE, tl.maximum(end - 1, 0) // _PAGE))


@triton.jit
def _page_starts(pages: tl.tensor, kv_head: tl.tensor, KV_HEADS: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    return (pages.to(tl.uint32) * KV_HEADS + kv_head).to(tl.int64) * (_PAGE * SIZE)


@triton.jit(do_not_specialize=["table_stride", "window", "first_key"])
def _attention_kernel(
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    out_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    items_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    horizons_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    first_key: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WIDE: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_D: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start_next_kernel(OVERLAP)
    lanes, columns = tl.arange(0, LANES), tl.arange(0, BLOCK_D)
    first_work = tl.program_id(0) + (tl.load(counts_ptr) * KV_HEADS if WIDE else 0)
    for work in range(first_work, tl.load(counts_ptr + WIDE) * KV_HEADS, tl.num_programs(0)):
        item_ptr, kv_head = items_ptr + work // KV_HEADS * _ITEM_FIELDS, work % KV_HEADS
        first_row, height, span_index = tl.load(item_ptr), tl.load(item_ptr + 1), tl.load(item_ptr + 3)
        pages_ptr = table_ptr + tl.load(item_ptr + 2) * table_stride
        live, heads = lanes < height * GROUP, kv_head * GROUP + lanes % GROUP
        rows = first_row + tl.minimum(lanes // GROUP, height - 1)
        places = (rows * KV_HEADS * GROUP + heads) * SIZE

        # Rows ascend. So the first and last bound the keys that some lane sees, and those that every lane sees.
        lowest = tl.expand_dims(tl.maximum(tl.load(positions_ptr + rows) - window + 1, first_key), WIDE)
        highest = tl.expand_dims(tl.load(horizons_ptr + rows), WIDE)
        start = tl.maximum(tl.maximum(tl.load(positions_ptr + first_row) - window + 1, first_key), span_index * _SPAN)
        end = tl.load(horizons_ptr + first_row + height - 1) + 1
        end = tl.minimum(end, tl.where(span_index < 0, _FAR, (span_index + 1) * _SPAN))
        shared_start = tl.maximum(tl.load(positions_ptr + first_row + height - 1) - window + 1, first_key)
        shared_end = tl.load(horizons_ptr + first_row) + 1
        first_partial, row_partials = tl.load(item_ptr + 4), tl.load(item_ptr + 5)
        first_block, offsets = start // BLOCK_KEYS * BLOCK_KEYS, tl.arange(0, BLOCK_KEYS)
        pages = _pages(pages_ptr, first_block + offsets, end)
        if OVERLAP and not WIDE and work == first_work:
            # While the queries are being made, send for the first span. Of a page's 8 threads, 2 have work.
            threads = tl.arange(0, _THREADS)
            page_keys = (start // _PAGE + threads // 8) * _PAGE
            starts = _page_starts(_pages(pages_ptr, page_keys, end), kv_head, KV_HEADS, SIZE)
            page_bytes = _PAGE * SIZE * keys_ptr.dtype.element_ty.primitive_bitwidth // 8
            sizes = tl.where((threads % 4 == 0) & (page_keys < end), page_bytes, 0)
            prefetch(tl.where(threads % 8 == 0, keys_ptr + starts, values_ptr + starts), sizes)
        wait_for_inputs(OVERLAP)
        queries = tl.load(queries_ptr + places[:, None] + columns, mask=columns[None, :] < SIZE, other=0.0)

        within_pages = (offsets % _PAGE * SIZE)[:, None] + columns
        folded, span = _empty(LANES, BLOCK_D, WIDE), _empty(LANES, BLOCK_D, WIDE)
        for block in range(first_block, end, BLOCK_KEYS):
            key_ids = block + offsets
            cells = _page_starts(pages, kv_head, KV_HEADS, SIZE)[:, None] + within_pages
            cached = ((key_ids >= start) & (key_ids < end))[:, None] & (columns[None, :] < SIZE)
            keys = tl.load(keys_ptr + cells, mask=cached, other=0.0)
            values = tl.load(values_ptr + cells, mask=cached, other=0.0)
            # Read a block ahead by hand, or Triton would spend a stage of the pipeline on it.
            pages = _pages(pages_ptr, key_ids + BLOCK_KEYS, end)

            if WIDE:
                scores = tl.dot(queries, keys.T, input_precision="ieee")
            else:
                scores = tl.dot(keys, queries.T, input_precision="ieee")
            if block < shared_start or block + BLOCK_KEYS > shared_end:
                each_key = tl.expand_dims(key_ids, 1 - WIDE)
                scores = tl.where((each_key >= lowest) & (each_key <= highest), scores, float("-inf"))
            if block % _SPAN.value == 0 and block > start:
                folded, span = _fold(folded, span, WIDE), _empty(LANES, BLOCK_D, WIDE)
            span = _extend(span, scores, values, scale, WIDE)
        folded = _fold(folded, span, WIDE)

        each_column = tl.expand_dims(columns, 1 - WIDE)
        inside = tl.expand_dims(live, WIDE) & (each_column < SIZE)
        if span_index < 0:
            result = _normalise(folded, WIDE).to(out_ptr.dtype.element_ty)
            tl.store(out_ptr + tl.expand_dims(places, WIDE) + each_column, result, mask=inside)
        else:
            partials = (first_partial + lanes // GROUP * row_partials) * KV_HEADS * GROUP + heads
            tl.store(partials_ptr + tl.expand_dims(partials * SIZE, WIDE) + each_column, folded[2], mask=inside)
            tl.store(statistics_ptr + 2 * partials, folded[0], mask=live)
            tl.store(statistics_ptr + 2 * partials + 1, folded[1], mask=live)
    if tl.program_id(0) == 0:  # the others leave at once if idle, to make room for the next kernels
        wait_for_inputs(OVERLAP)


@triton.jit
def _fold_kernel(
    partials_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    out_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    folds_ptr: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_D: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start_next_kernel(OVERLAP)
    columns = tl.arange(0, BLOCK_D)[None, :]
    for work in range(tl.program_id(0), tl.load(counts_ptr + 2) * HEADS, tl.num_programs(0)):
        fold_ptr, head = folds_ptr + work // HEADS * _FOLD_FIELDS, work % HEADS
        row, first, spans = tl.load(fold_ptr), tl.load(fold_ptr + 1), tl.load(fold_ptr + 2)
        wait_for_inputs(OVERLAP)
        folded = _empty(1, BLOCK_D, 1)
        for base in range(0, spans, _FOLD_UNROLL):
            # All the loads first, so that they wait for memory together.
            loaded = ()  # type: tuple[Softmax, ...]
            for step in tl.static_range(_FOLD_UNROLL):
                span = base + step + tl.arange(0, 1)
                partial, real = (first + span) * HEADS + head, span < spans
                peak = tl.load(statistics_ptr + 2 * partial, mask=real, other=_NO_PEAK)
                mass = tl.load(statistics_ptr + 2 * partial + 1, mask=real, other=0.0)
                inside = real[:, None] & (columns < SIZE)
                loaded += ((peak, mass, tl.load(partials_ptr + partial[:, None] * SIZE + columns, inside, 0.0)),)
            for step in tl.static_range(_FOLD_UNROLL):
                folded = _fold(folded, loaded[step], 1)
        result = _normalise(folded, 1).to(out_ptr.dtype.element_ty)
        tl.store(out_ptr + (row * HEADS + head) * SIZE + columns, result, mask=columns < SIZE)
    if tl.program_id(0) == 0:
        wait_for_inputs(OVERLAP)


def attention(
    queries: Tensor, cache: LayerCache, rows: Rows, scale: float, window: int = 0, first_key: int = 0
) -> Tensor:
    """Rows that the schedule leaves out, a batch's padding, are left unwritten."""
    count, heads, size = queries.shape
    schedule: Schedule = rows.schedule
    out = queries.new_empty(count, heads * size)
    partials = queries.new_empty(schedule.partials, heads, size, dtype=torch.float32)
    statistics = queries.new_empty(schedule.partials, heads, 2, dtype=torch.float32)
    device, block_d = chip(queries.device), max(16, triton.next_power_of_2(size))
    for wide in (False, True) if schedule.wide_rows else (False,):
        programs = PROGRAMS_AT_ONCE * device.multiprocessors
        _attention_kernel[(max(programs, count // schedule.wide_rows * cache.kv_heads if wide else 0),)](
            queries,
            cache.keys,
            cache.values,
            out,
            partials,
            statistics,
            schedule.counts,
            schedule.items,
            rows.positions,
            rows.horizons,
            rows.page_table,
            rows.page_table.stride(0),
            scale * math.log2(math.e),
            window or _FAR.value,
            first_key,
            KV_HEADS=cache.kv_heads,
            GROUP=heads // cache.kv_heads,
            SIZE=size,
            WIDE=int(wide),
            LANES=max(wide_lanes(size) if wide else NARROW_LANES, triton.next_power_of_2(heads // cache.kv_heads)),
            # This moves bits, so it depends on nothing but the size of a key.
            BLOCK_KEYS=min(64, max(16, (16 << 10) // (block_d * queries.element_size()))),
            BLOCK_D=block_d,
            num_warps=_THREADS.value // 32,
            num_stages=1 if device.shared_memory < 160 << 10 else 2 if wide else 3,
            **launch_options(queries.device),
        )
    _fold_kernel[(min(count * heads, 8 * device.multiprocessors),)](
        partials,
        statistics,
        out,
        schedule.counts,
        schedule.folds,
        HEADS=heads,
        SIZE=size,
        BLOCK_D=block_d,
        num_warps=1,
        **launch_options(queries.device),
    )
    return out
