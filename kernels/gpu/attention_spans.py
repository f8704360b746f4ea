"""What the attention kernels share, so that they agree to the bit: where keys are cut, and the softmax's arithmetic.

A tile's lanes are (row, query head) pairs. ACROSS is the axis of a tile that is not the lanes'.
"""

import triton
import triton.language as tl

from samedraw.kernels.gpu.attention_schedule import SHORTEST_SPAN, SPANS_AN_OCTAVE
from samedraw.kernels.layer_types import PAGE_TOKENS

NO_PEAK = tl.constexpr(-1e30)  # finite, so that an empty span folds to nothing rather than to NaN
_PAGE, _SHORTEST, _AN_OCTAVE = tl.constexpr(PAGE_TOKENS), tl.constexpr(SHORTEST_SPAN), tl.constexpr(SPANS_AN_OCTAVE)
_SHORT_WINDOW = tl.constexpr(4096)  # a layer that sees no more keeps the shortest spans at every position

Tensors = tuple[tl.tensor, ...]
Softmax = tuple[tl.tensor, tl.tensor, tl.tensor]  # each lane's peak, its mass, and its weighted sum of values


@triton.jit
def work_in(turn: tl.tensor) -> tl.tensor:
    """Items come longest first, so programs take them back and forth."""
    return turn * tl.num_programs(0) + tl.where(
        turn % 2 == 0, tl.program_id(0), tl.num_programs(0) - 1 - tl.program_id(0)
    )


@triton.jit
def turns(works: tl.tensor) -> tl.tensor:
    full = works // tl.num_programs(0)
    return full + (work_in(full) < works)


@triton.jit
def _span_of(key: tl.tensor, window: tl.tensor) -> tl.tensor:
    exponent = ((key // (_SHORTEST * _AN_OCTAVE)).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
    doublings = tl.maximum(exponent, 0) * (window > _SHORT_WINDOW)
    return doublings * _AN_OCTAVE + (key // _SHORTEST >> doublings)


@triton.jit
def _span_start(span: tl.tensor, window: tl.tensor) -> tl.tensor:
    doublings = tl.maximum(span // _AN_OCTAVE - 1, 0) * (window > _SHORT_WINDOW)
    return (span - doublings * _AN_OCTAVE) * _SHORTEST << doublings


@triton.jit
def starts_span(key: tl.tensor, window: tl.tensor) -> tl.tensor:
    return (key & -key) > tl.maximum(key // (2 * _AN_OCTAVE) * (window > _SHORT_WINDOW), _SHORTEST - 1)


@triton.jit
def seen_keys(sight: "Tensors", first_row: tl.tensor, last_row: tl.tensor) -> "Tensors":
    """From one row's first key to past another's last. Rows ascend: swap the two for the keys that all of them see."""
    positions_ptr, horizons_ptr, window, first_key = sight
    return tl.maximum(tl.load(positions_ptr + first_row) - window + 1, first_key), tl.load(horizons_ptr + last_row) + 1


@triton.jit
def piece_keys(item_ptr: tl.tensor, sight: "Tensors") -> "Tensors":
    """An item's keys, and whether it has work: a piece behind the window has none, and no fold reads it."""
    first_row, pieces, piece, window = tl.load(item_ptr), tl.load(item_ptr + 2), tl.load(item_ptr + 5), sight[2]
    start, end = seen_keys(sight, first_row, first_row + tl.load(item_ptr + 1) - 1)
    span = _span_of(end - 1, window) - piece
    end = tl.minimum(end, _span_start(span + 1, window))
    needed = (piece == 0) | (end > start)
    return tl.maximum(start, _span_start(span, window) * (piece + 1 < pieces)), end, needed


@triton.jit
def needed_pieces(fold_ptr: tl.tensor, sight: "Tensors") -> tl.tensor:
    start, end = seen_keys(sight, tl.load(fold_ptr), tl.load(fold_ptr) + tl.load(fold_ptr + 1) - 1)
    spans = _span_of(end - 1, sight[2]) - _span_of(start, sight[2]) + 1
    return tl.minimum(tl.maximum(spans, 1), tl.load(fold_ptr + 2))


@triton.jit
def load_pages(pages_ptr: tl.tensor, key_ids: tl.tensor, end: tl.tensor) -> tl.tensor:
    return tl.load(pages_ptr + tl.minimum(key_ids // _PAGE, tl.maximum(end - 1, 0) // _PAGE))


@triton.jit
def page_starts(pages: tl.tensor, kv_head: tl.tensor, KV_HEADS: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    return (pages.to(tl.uint32) * KV_HEADS + kv_head).to(tl.int64) * (_PAGE * SIZE)


@triton.jit
def weigh(peak: tl.tensor, scores: tl.tensor, scale: tl.tensor, ACROSS: tl.constexpr) -> "Tensors":
    """One block of the online softmax: the new peak, the block's weights, and the factor for the sums so far.

    The tensor cores sum the mass too, as a product with ones. They add in one order, whatever the tile's layout.
    """
    new_peak = tl.maximum(peak, tl.max(scores, axis=ACROSS) * scale)
    return new_peak, tl.exp2(tl.fma(scores, scale, tl.expand_dims(-new_peak, ACROSS))), tl.exp2(peak - new_peak)


@triton.jit
def fold(before: "Softmax", span: "Softmax", ACROSS: tl.constexpr) -> "Softmax":
    peak = tl.maximum(before[0], span[0])
    old, new = tl.exp2(before[0] - peak), tl.exp2(span[0] - peak)
    total = tl.fma(before[2], tl.expand_dims(old, ACROSS), span[2] * tl.expand_dims(new, ACROSS))
    return peak, tl.fma(before[1], old, span[1] * new), total


@triton.jit
def normalise(
    softmax: "Softmax", sinks_ptr: tl.tensor, scales_ptr: tl.tensor, heads: tl.tensor, ACROSS: tl.constexpr
) -> tl.tensor:
    mass, value_scale = softmax[1], 1.0 if scales_ptr is None else tl.load(scales_ptr + 1)
    if sinks_ptr is not None:
        mass += tl.exp2(tl.load(sinks_ptr + heads) * 1.4426950408889634 - softmax[0])
    return softmax[2] * tl.expand_dims(value_scale / tl.where(mass == 0.0, 1.0, mass), ACROSS)


@triton.jit
def store_tile(
    softmax: "Softmax",
    item_ptr: tl.tensor,
    results: "Tensors",
    sinks_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    kv_head: tl.tensor,
    lanes: tl.tensor,
    columns: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    ACROSS: tl.constexpr,
) -> None:
    """A whole tile's output, or a piece's partial result."""
    out_ptr, partials_ptr, statistics_ptr = results
    live, heads, pieces = lanes < tl.load(item_ptr + 1) * GROUP, kv_head * GROUP + lanes % GROUP, tl.load(item_ptr + 2)
    each_column = tl.expand_dims(columns, 1 - ACROSS)
    inside = tl.expand_dims(live, ACROSS) & (each_column < SIZE)
    if pieces == 1:
        places = (tl.load(item_ptr) + lanes // GROUP) * KV_HEADS * GROUP + heads
        result = normalise(softmax, sinks_ptr, scales_ptr, heads, ACROSS).to(out_ptr.dtype.element_ty)
        tl.store(out_ptr + tl.expand_dims(places * SIZE, ACROSS) + each_column, result, mask=inside)
    else:
        places = (tl.load(item_ptr + 3) + lanes // GROUP * pieces + tl.load(item_ptr + 5)) * KV_HEADS * GROUP + heads
        tl.store(partials_ptr + tl.expand_dims(places * SIZE, ACROSS) + each_column, softmax[2], mask=inside)
        tl.store(statistics_ptr + 2 * places, softmax[0], mask=live)
        tl.store(statistics_ptr + 2 * places + 1, softmax[1], mask=live)
