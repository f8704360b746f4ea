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
    HOPPER_LANES,
    ITEM_FIELDS,
    NARROW_LANES,
    PROGRAMS_AT_ONCE,
    HeadShape,
    Schedule,
)
from samedraw.kernels.gpu.attention_spans import (
    NO_PEAK,
    Softmax,
    fold,
    load_pages,
    needed_pieces,
    normalise,
    page_starts,
    piece_keys,
    seen_keys,
    starts_span,
    store_tile,
    turns,
    weigh,
    work_in,
)
from samedraw.kernels.gpu.launch import Chip, chip, launch_options, prefetch, start_next_kernel, wait_for_inputs
from samedraw.kernels.layer_types import PAGE_TOKENS, LayerCache, Rows

_PAGE, _ITEM_FIELDS, _FOLD_FIELDS = tl.constexpr(PAGE_TOKENS), tl.constexpr(ITEM_FIELDS), tl.constexpr(FOLD_FIELDS)
_FOLD_UNROLL = tl.constexpr(16)
_NO_WINDOW = 1 << 30
_THREADS = tl.constexpr(128)  # of a narrow tile
_LARGEST_GLUON_HEAD = 128  # that kernel has no room for more


@triton.jit
def _empty(LANES: tl.constexpr, BLOCK_D: tl.constexpr, ACROSS: tl.constexpr) -> "Softmax":
    total = tl.zeros((LANES, BLOCK_D) if ACROSS else (BLOCK_D, LANES), tl.float32)
    return tl.full((LANES,), NO_PEAK, tl.float32), tl.zeros((LANES,), tl.float32), total


@triton.jit
def _open_span(LANES: tl.constexpr, BLOCK_D: tl.constexpr, ACROSS: tl.constexpr) -> "Softmax":
    """While a span is open its mass is a product's result: as many copies as the least tile has lines."""
    peak, _, total = _empty(LANES, BLOCK_D, ACROSS)
    return peak, tl.zeros((LANES, 16) if ACROSS else (64, LANES), tl.float32), total


@triton.jit
def _close_span(folded: "Softmax", span: "Softmax", ACROSS: tl.constexpr) -> "Softmax":
    return fold(folded, (span[0], tl.max(span[1], axis=ACROSS), span[2]), ACROSS)


@triton.jit
def _add_weighted(
    total: tl.tensor, kept: tl.tensor, weights: tl.tensor, values: tl.tensor, ACROSS: tl.constexpr
) -> tl.tensor:
    left, right = (weights, values) if ACROSS else (values.T, weights)
    return tl.dot(left, right, total * tl.expand_dims(kept, ACROSS), input_precision="ieee")


@triton.jit
def _extend(span: "Softmax", scores: tl.tensor, values: tl.tensor, scale: tl.tensor, ACROSS: tl.constexpr) -> "Softmax":
    peak, weights, kept = weigh(span[0], scores, scale, ACROSS)
    weights, ones = weights.to(values.dtype), tl.full((values.shape[0], span[1].shape[ACROSS]), 1.0, values.dtype)
    return (
        peak,
        _add_weighted(span[1], kept, weights, ones, ACROSS),
        _add_weighted(span[2], kept, weights, values, ACROSS),
    )


@triton.jit
def _widened(cached: tl.tensor, dtype: tl.constexpr, BLOCK_D: tl.constexpr, HOPPER: tl.constexpr) -> tl.tensor:
    """Triton regroups the terms of an mma.sync, and not of a wgmma, if it sees that an operand was loaded in 8 bits.

    At sizes other than 64 and 128, a product is the one in a narrow tile and the other in a wide, so it must not see.
    """
    wide = cached.to(dtype)
    if HOPPER and cached.dtype.is_fp8() and dtype.is_fp16() and BLOCK_D != 64 and BLOCK_D != 128:
        wide = tl.inline_asm_elementwise("", "=r,0", [wide], wide.dtype, is_pure=False, pack=2)
    return wide


@triton.jit(do_not_specialize=["table_stride", "window", "first_key"])
def _attention_kernel(
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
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
    scales_ptr: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK_D: tl.constexpr,
    WIDE: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start_next_kernel(OVERLAP)
    lanes, columns = tl.arange(0, LANES), tl.arange(0, BLOCK_D)
    sight = positions_ptr, horizons_ptr, window, first_key
    results = out_ptr, partials_ptr, statistics_ptr
    first_item = tl.load(counts_ptr) if WIDE else 0
    for turn in range(turns((tl.load(counts_ptr + WIDE) - first_item) * KV_HEADS)):
        item_ptr, kv_head = (
            items_ptr + (first_item + work_in(turn) // KV_HEADS) * _ITEM_FIELDS,
            work_in(turn) % KV_HEADS,
        )
        first_row, height = tl.load(item_ptr), tl.load(item_ptr + 1)
        pages_ptr = table_ptr + tl.load(item_ptr + 4) * table_stride
        rows = first_row + tl.minimum(lanes // GROUP, height - 1)
        lowest, past = seen_keys(sight, rows, rows)
        shared_start, shared_end = seen_keys(sight, first_row + height - 1, first_row)
        start, end, needed = piece_keys(item_ptr, sight)
        if needed:
            first_block, offsets = start // BLOCK_KEYS * BLOCK_KEYS, tl.arange(0, BLOCK_KEYS)
            pages = load_pages(pages_ptr, first_block + offsets, end)
            if OVERLAP and not WIDE and turn == 0:
                # While the queries are being made, send for the first keys. Of a page's 8 threads, 2 have work.
                threads = tl.arange(0, _THREADS)
                page_keys = (start // _PAGE + threads // 8) * _PAGE
                starts = page_starts(load_pages(pages_ptr, page_keys, end), kv_head, KV_HEADS, SIZE)
                page_bytes = _PAGE * SIZE * keys_ptr.dtype.element_ty.primitive_bitwidth // 8
                sizes = tl.where((threads % 4 == 0) & (page_keys < end), page_bytes, 0)
                prefetch(tl.where(threads % 8 == 0, keys_ptr + starts, values_ptr + starts), sizes)
            wait_for_inputs(OVERLAP)
            places = ((rows * KV_HEADS + kv_head) * GROUP + lanes % GROUP) * SIZE
            queries = tl.load(queries_ptr + places[:, None] + columns, mask=columns[None, :] < SIZE, other=0.0)
            if keys_ptr.dtype.element_ty.is_fp8():  # it widens to fp16 in one instruction, and to bf16 in four
                scaled = queries.to(tl.float32) * tl.load(scales_ptr)
                queries = scaled.to(tl.float32 if queries.dtype.is_fp32() else tl.float16)

            within_pages = (offsets % _PAGE * SIZE)[:, None] + columns
            folded, span = _empty(LANES, BLOCK_D, WIDE), _open_span(LANES, BLOCK_D, WIDE)
            for block in range(first_block, end, BLOCK_KEYS):
                key_ids = block + offsets
                cells = page_starts(pages, kv_head, KV_HEADS, SIZE)[:, None] + within_pages
                cached = ((key_ids >= start) & (key_ids < end))[:, None] & (columns[None, :] < SIZE)
                keys = _widened(tl.load(keys_ptr + cells, cached, 0.0), queries.dtype, BLOCK_D, OVERLAP)
                if values_ptr.dtype.element_ty.is_fp8() and not WIDE:  # or Triton would not pipeline the load
                    values = _widened(tl.load(values_ptr + cells.T, cached.T, 0.0), queries.dtype, BLOCK_D, OVERLAP).T
                else:
                    values = _widened(tl.load(values_ptr + cells, cached, 0.0), queries.dtype, BLOCK_D, OVERLAP)
                # Read a block ahead by hand, or Triton would spend a stage of the pipeline on it.
                pages = load_pages(pages_ptr, key_ids + BLOCK_KEYS, end)

                if WIDE:
                    scores = tl.dot(queries, keys.T, input_precision="ieee")
                else:
                    scores = tl.dot(keys, queries.T, input_precision="ieee")
                if block < shared_start or block + BLOCK_KEYS > shared_end:
                    each_key = tl.expand_dims(key_ids, 1 - WIDE)
                    seen = (each_key >= tl.expand_dims(lowest, WIDE)) & (each_key < tl.expand_dims(past, WIDE))
                    scores = tl.where(seen, scores, float("-inf"))
                if starts_span(block, window) and block > start:
                    folded, span = _close_span(folded, span, WIDE), _open_span(LANES, BLOCK_D, WIDE)
                span = _extend(span, scores, values, scale, WIDE)
            folded = _close_span(folded, span, WIDE)
            store_tile(
                folded, item_ptr, results, sinks_ptr, scales_ptr, kv_head, lanes, columns, KV_HEADS, GROUP, SIZE, WIDE
            )
    if tl.program_id(0) == 0:  # the others leave at once if idle, to make room for the next kernels
        wait_for_inputs(OVERLAP)


@triton.jit(do_not_specialize=["window", "first_key"])
def _fold_kernel(
    partials_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    out_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    folds_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    horizons_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    window: tl.tensor,
    first_key: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_D: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start_next_kernel(OVERLAP)
    columns = tl.arange(0, BLOCK_D)[None, :]
    for work in range(tl.program_id(0), tl.load(counts_ptr + 2) * HEADS, tl.num_programs(0)):
        fold_ptr, head = folds_ptr + work // HEADS * _FOLD_FIELDS, work % HEADS
        row = tl.load(fold_ptr) + tl.load(fold_ptr + 4)
        first = tl.load(fold_ptr + 3) + tl.load(fold_ptr + 4) * tl.load(fold_ptr + 2)
        pieces = needed_pieces(fold_ptr, (positions_ptr, horizons_ptr, window, first_key))
        wait_for_inputs(OVERLAP)
        folded = _empty(1, BLOCK_D, 1)
        for done in range(0, pieces, _FOLD_UNROLL):
            # All the loads first, so that they wait for memory together.
            loaded = ()  # type: tuple[Softmax, ...]
            for step in tl.static_range(_FOLD_UNROLL):
                piece = pieces - 1 - done - step + tl.arange(0, 1)
                partial, real = (first + piece) * HEADS + head, piece >= 0
                peak = tl.load(statistics_ptr + 2 * partial, mask=real, other=NO_PEAK)
                mass = tl.load(statistics_ptr + 2 * partial + 1, mask=real, other=0.0)
                inside = real[:, None] & (columns < SIZE)
                loaded += ((peak, mass, tl.load(partials_ptr + partial[:, None] * SIZE + columns, inside, 0.0)),)
            for step in tl.static_range(_FOLD_UNROLL):
                folded = fold(folded, loaded[step], 1)
        result = normalise(folded, sinks_ptr, scales_ptr, head, 1).to(out_ptr.dtype.element_ty)
        tl.store(out_ptr + (row * HEADS + head) * SIZE + columns, result, mask=columns < SIZE)
    if tl.program_id(0) == 0:
        wait_for_inputs(OVERLAP)


def attention(
    queries: Tensor,
    cache: LayerCache,
    rows: Rows,
    scale: float,
    window: int = 0,
    first_key: int = 0,
    sinks: Tensor | None = None,
) -> Tensor:
    """Rows that the schedule leaves out, a batch's padding, are left unwritten."""
    count, heads, size = queries.shape
    schedule: Schedule = rows.schedule
    shape, device = HeadShape(heads, cache.kv_heads, size, queries.dtype), chip(queries.device)
    out = queries.new_empty(count, heads * size)
    partials = queries.new_empty(schedule.partials, heads, size, dtype=torch.float32)
    statistics = queries.new_empty(schedule.partials, heads, 2, dtype=torch.float32)
    window, block_d = window or _NO_WINDOW, max(16, triton.next_power_of_2(size))
    options = {"SIZE": size, "BLOCK_D": block_d, **launch_options(queries.device)}
    arguments = (
        *(queries, cache.keys, cache.values, sinks, out, partials, statistics, schedule.counts, schedule.items),
        *(rows.positions, rows.horizons, rows.page_table, rows.page_table.stride(0)),
        *(scale * math.log2(math.e), window, first_key, shape.kv_heads, shape.group),
    )

    def launch(programs: int, wide: bool, lanes: int, warps: int, stages: int) -> None:
        _attention_kernel[(programs,)](
            *arguments,
            scales_ptr=cache.scales,
            WIDE=int(wide),
            LANES=max(lanes, triton.next_power_of_2(shape.group)),
            # This moves bits, so it depends on nothing but the size of a key.
            BLOCK_KEYS=min(64, max(16, (16 << 10) // (block_d * queries.element_size()))),
            num_warps=warps,
            num_stages=stages,
            **options,
        )

    at_once = PROGRAMS_AT_ONCE * device.multiprocessors
    launch(at_once, False, NARROW_LANES, _THREADS.value // 32, _stages(device, wide=False))
    if schedule.hopper and size <= _LARGEST_GLUON_HEAD:
        from samedraw.kernels.gpu.attention_hopper import hopper_attention_kernel  # the interpreter has no Gluon

        hopper_attention_kernel[(device.multiprocessors,)](*arguments, num_warps=4, maxnreg=168, **options)
    elif schedule.hopper:
        launch(device.multiprocessors, True, HOPPER_LANES, warps=8, stages=3)
    elif schedule.wide_rows:
        programs = max(at_once, count // schedule.wide_rows * cache.kv_heads)
        launch(programs, True, shape.wide_lanes, warps=4, stages=_stages(device, wide=True))
    _fold_kernel[(min(count * heads, 8 * device.multiprocessors),)](
        *(partials, statistics, sinks, out, schedule.counts, schedule.folds),
        *(rows.positions, rows.horizons, cache.scales, window, first_key),
        HEADS=heads,
        num_warps=1,
        **options,
    )
    return out


def _stages(device: Chip, wide: bool) -> int:
    """A stage is 32 KiB. With wgmma there must be two: ptxas 12.8 miscompiles the narrow kernel that has one."""
    if device.shared_memory < 96 << 10:
        return 1
    return 2 if wide or device.shared_memory < 160 << 10 else 3
