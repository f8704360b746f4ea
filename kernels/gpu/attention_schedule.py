"""Divides a ragged batch's attention into work items, on the host. Any division gives the same bits.

A tile is some adjacent rows of a sequence. One that would hold up its launch is split into pieces, counted from its
last key: each piece is one span, but for the earliest, which takes all that remain. A fold joins a row's pieces.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

if TYPE_CHECKING:  # a CPU imports this module, and needs no Triton
    from samedraw.kernels.gpu.launch import Chip

# Keys are cut into spans, and each span's softmax starts afresh. These two numbers move bits.
SHORTEST_SPAN = 256
SPANS_AN_OCTAVE = 16  # from position 8,192 on, spans double in length whenever the position does

ITEM_FIELDS = 8  # first row, rows, pieces, first partial, slot, piece, and padding
FOLD_FIELDS = 8  # the same four, the row to fold, and padding
NARROW_LANES = 16  # (row, query head) pairs in a tile of a decode
HOPPER_LANES = 128
MOST_PORTABLE_ROWS = 256  # a Hopper tile is slow to start, since it needs a multiprocessor to itself
PROGRAMS_AT_ONCE = 2  # on each multiprocessor, but for Hopper tiles
_HEADER = 4  # narrow items, all items, folds, and one of padding
_ONLY_NARROW_ROWS = 32  # a pass this small is not worth a second launch
# A tile of r > 1 fair shares keeps half a share in its earliest piece, so it has at most 16 log2(2r) + 4 pieces.
_PIECES_A_SHARE = 21

Integers = NDArray[np.integer]
Floats = NDArray[np.floating]


@dataclass(frozen=True, slots=True)
class Schedule:
    """A schedule on the device. The tensors are views of one buffer, so a CUDA graph can be given new work."""

    counts: Tensor
    folds: Tensor
    items: Tensor  # the narrow ones, then the wide
    wide_rows: int  # in a wide tile; 0 if a pass of this size has none
    hopper: bool  # whether the wide tiles have HOPPER_LANES
    partials: int  # the most that it can ask for


@dataclass(frozen=True, slots=True)
class HeadShape:
    """One rank's share of an attention layer."""

    heads: int
    kv_heads: int
    size: int
    dtype: torch.dtype
    sinks: bool = False
    fp8_cache: bool = False

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def cache_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.fp8_cache else self.dtype

    @property
    def wide_lanes(self) -> int:
        """(row, query head) pairs in a wide tile that any card can hold."""
        return 64 if self.size <= 128 else 32 if self.size <= 256 else 16

    @property
    def suits_hopper_tiles(self) -> bool:
        fits = 32 < self.size <= 256 and self.size % 16 == 0 and self.group <= HOPPER_LANES
        return fits and self.dtype.itemsize == 2 and not self.fp8_cache


@dataclass(frozen=True, slots=True)
class Tiling:
    rows: int  # in a tile: few enough that every layer's holds them
    at_once: int  # how many items the device runs together


@dataclass(frozen=True, slots=True)
class AttentionPlanner:
    narrow: Tiling
    wide: Tiling
    hopper: Tiling | None  # it takes the place of `wide` in a large pass
    max_positions: int

    @classmethod
    def for_layers(cls, shapes: Collection[HeadShape], chip: "Chip", max_positions: int) -> "AttentionPlanner":
        def tiling(lanes: Callable[[HeadShape], int], programs_at_once: int) -> Tiling:
            at_once = programs_at_once * chip.multiprocessors // min(shape.kv_heads for shape in shapes)
            return Tiling(max(min(lanes(shape) // shape.group for shape in shapes), 1), max(at_once, 1))

        hopper = chip.warpgroups and all(shape.suits_hopper_tiles for shape in shapes)
        return cls(
            tiling(lambda _: NARROW_LANES, PROGRAMS_AT_ONCE),
            tiling(lambda shape: shape.wide_lanes, PROGRAMS_AT_ONCE),
            tiling(lambda _: HOPPER_LANES, 1) if hopper else None,
            max_positions,
        )

    def buffer_size(self, rows: int) -> int:
        """For any pass of up to this many rows."""
        partials = max(self._most_partials(size) for size in (rows, min(rows, MOST_PORTABLE_ROWS)))
        return _HEADER + rows * FOLD_FIELDS + (rows + partials) * ITEM_FIELDS

    def view(self, buffer: Tensor, rows: int) -> Schedule:
        """Read a buffer that begins with `plan(..., rows)`. All zeros is a schedule with no work."""
        items, wide = _HEADER + rows * FOLD_FIELDS, self._wide_tiling(rows)
        tensors = buffer[:_HEADER], buffer[_HEADER:items], buffer[items:]
        return Schedule(
            *tensors, wide.rows * (rows > _ONLY_NARROW_ROWS), wide is self.hopper, self._most_partials(rows)
        )

    def plan(self, slots: Integers, counts: Integers, ends: Integers, rows: int) -> NDArray[np.int32]:
        """Sequence i has counts[i] rows and sees no position from ends[i] on. The batch is padded to `rows`."""
        is_wide, wide_tiling = (counts > self.narrow.rows) & (rows > _ONLY_NARROW_ROWS), self._wide_tiling(rows)
        tile_rows = np.where(is_wide, wide_tiling.rows, self.narrow.rows)
        sequence, tile = expand(-(-counts // tile_rows))
        wide, above = is_wide[sequence], tile * tile_rows[sequence]
        first_rows = (np.cumsum(counts) - counts)[sequence] + above
        heights = np.minimum(counts[sequence] - above, tile_rows[sequence])
        lengths = np.maximum((ends - counts)[sequence] + above + heights, 1)

        launch = wide.astype(int)
        fair_shares = (np.bincount(launch, lengths, minlength=2) / (self.narrow.at_once, wide_tiling.at_once))[launch]
        if wide_tiling is self.hopper and wide.any():
            fair_shares[wide] = _sharing_the_last_round(lengths[wide], fair_shares[wide], wide_tiling.at_once)
        last_spans = _span_of(lengths - 1)
        first_own_spans = np.maximum(_span_of(fair_shares / 2), 1)
        if_split = np.where(wide, _longest_whole(fair_shares), fair_shares)
        pieces = np.where(lengths > if_split, last_spans - first_own_spans + 2, 1)
        folded_rows = (pieces > 1) * heights
        first_partials = np.cumsum(folded_rows * pieces) - folded_rows * pieces
        tiles = np.stack([first_rows, heights, pieces, first_partials, slots[sequence]], axis=1)

        of, piece = expand(pieces)
        span = last_spans[of] - piece
        keys = np.where(piece, _SPAN_STARTS[span + 1], lengths[of]) - _SPAN_STARTS[span] * (piece + 1 < pieces[of])
        longest_first = np.lexsort((-keys, wide[of]))
        folded, row = expand(folded_rows)

        plan = np.zeros(_HEADER + rows * FOLD_FIELDS + len(of) * ITEM_FIELDS, np.int32)
        plan[:3] = len(of) - pieces[wide].sum(), len(of), len(folded)
        folds = plan[_HEADER : _HEADER + len(folded) * FOLD_FIELDS].reshape(-1, FOLD_FIELDS)
        folds[:, :4], folds[:, 4] = tiles[folded, :4], row
        items = plan[_HEADER + rows * FOLD_FIELDS :].reshape(-1, ITEM_FIELDS)
        items[:, :5], items[:, 5] = tiles[of[longest_first]], piece[longest_first]
        return plan

    def _wide_tiling(self, rows: int) -> Tiling:
        return self.hopper if self.hopper and rows > MOST_PORTABLE_ROWS else self.wide

    def _most_partials(self, rows: int) -> int:
        tilings = [self.narrow, self._wide_tiling(rows)] if rows > _ONLY_NARROW_ROWS else [self.narrow]
        rows_at_once = sum(tiling.rows * tiling.at_once for tiling in tilings)
        return min(rows_at_once * _PIECES_A_SHARE, rows * (int(_span_of(self.max_positions - 1)) + 1))

    def splitting(self, at_once: int) -> "AttentionPlanner":
        """As if the device ran that many items together: with 1 no tile is split, and with many every long one is."""
        narrow, wide = replace(self.narrow, at_once=at_once), replace(self.wide, at_once=at_once)
        return replace(self, narrow=narrow, wide=wide, hopper=self.hopper and replace(self.hopper, at_once=at_once))


def _longest_whole(fair_shares: Floats) -> Floats:
    """Writing and folding a wide tile's partial results makes its work this much longer."""
    return fair_shares * 1.5 + 512


def _sharing_the_last_round(lengths: Integers, fair_shares: Floats, at_once: int) -> Floats:
    """Where no tile needs splitting, a few over one or two full rounds would still take a round. They share it."""
    rounds, over = divmod(len(lengths), at_once)
    if rounds <= 2 and 4 * over <= at_once and (lengths <= _longest_whole(fair_shares)).all():
        left_over = np.argsort(lengths)[:over]
        fair_shares[left_over] = lengths[left_over].sum() / at_once
    return fair_shares


def expand(counts: Integers) -> tuple[Integers, Integers]:
    """For counts [2, 0, 1]: whose each element is, [0, 0, 2], and its place among its owner's, [0, 1, 0]."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]


_SPAN_STARTS = np.concatenate(
    [np.arange(SPANS_AN_OCTAVE) * SHORTEST_SPAN]
    + [np.arange(SPANS_AN_OCTAVE, 2 * SPANS_AN_OCTAVE) * (SHORTEST_SPAN << octave) for octave in range(20)]
)


def _span_of(keys: NDArray[np.number] | int) -> Integers:
    return np.asarray(_SPAN_STARTS.searchsorted(keys, side="right") - 1)
