"""Divides a ragged batch's attention into work items, on the host. Any division gives the same bits."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

SPAN = 256  # keys are cut at multiples of this, and each span's softmax starts afresh
ITEM_FIELDS = 8  # first row, rows, slot, span (-1: all), first partial, partials a row, and two of padding
FOLD_FIELDS = 4  # row, first partial, partials, and one of padding
NARROW_LANES = 16  # (row, query head) pairs in a tile of a decode
PROGRAMS_AT_ONCE = 2  # on each multiprocessor
_HEADER = 4  # narrow items, all items, folds, and one of padding
_MOST_PARTIALS = 8192
_ONLY_NARROW_ROWS = 32  # a pass this small is not worth a second launch

Integers = NDArray[np.integer]


@dataclass(frozen=True, slots=True)
class Schedule:
    """A schedule on the device. The tensors are views of one buffer, so a CUDA graph can be given new work."""

    counts: Tensor
    folds: Tensor
    items: Tensor  # the narrow ones, then the wide
    wide_rows: int  # in a wide tile; 0 if a pass of this size has none
    partials: int  # the most that it can ask for


def wide_lanes(head_size: int) -> int:
    """(row, query head) pairs in a tile of a prefill."""
    return 64 if head_size <= 128 else 32 if head_size <= 256 else 16


@dataclass(frozen=True, slots=True)
class AttentionPlanner:
    narrow_rows: int  # few enough that any layer's tile holds them
    wide_rows: int
    parallel_items: int  # how many the device runs at once
    max_positions: int

    def buffer_size(self, rows: int) -> int:
        return _HEADER + rows * FOLD_FIELDS + (rows + self._most_partials(rows)) * ITEM_FIELDS

    def view(self, buffer: Tensor, rows: int) -> Schedule:
        """Read a buffer that begins with `plan(..., rows)`. All zeros is a schedule with no work."""
        items, wide_rows = _HEADER + rows * FOLD_FIELDS, self.wide_rows * (rows > _ONLY_NARROW_ROWS)
        return Schedule(buffer[:_HEADER], buffer[_HEADER:items], buffer[items:], wide_rows, self._most_partials(rows))

    def plan(self, slots: Integers, counts: Integers, ends: Integers, rows: int) -> NDArray[np.int32]:
        """Sequence i has counts[i] rows and sees no position from ends[i] on. The batch is padded to `rows`."""
        is_wide = (counts > self.narrow_rows) & (rows > _ONLY_NARROW_ROWS)
        tile_rows = np.where(is_wide, self.wide_rows, self.narrow_rows)
        sequence, tile = expand(-(-counts // tile_rows))
        wide, above = is_wide[sequence], tile * tile_rows[sequence]
        first_rows = (np.cumsum(counts) - counts)[sequence] + above
        heights = np.minimum(counts[sequence] - above, tile_rows[sequence])
        lengths = ends[sequence]
        spans = -(-lengths // SPAN)

        # A tile that would hold up the rest of its launch gets an item for each span, and is folded afterwards.
        fair_shares = np.bincount(wide, lengths, minlength=2)[wide.astype(int)] / self.parallel_items
        split = (spans > 1) & (lengths > fair_shares)
        split &= np.cumsum(split * spans * heights) <= self._most_partials(rows)
        sizes = split * spans * heights
        first_partials = np.cumsum(sizes) - sizes

        longest_first = np.lexsort((-np.where(split, SPAN, lengths - counts[sequence] + above), wide))
        place, span = expand(np.where(split, spans, 1)[longest_first])
        of = longest_first[place]
        folded, row = expand(split * heights)

        plan = np.zeros(_HEADER + rows * FOLD_FIELDS + len(of) * ITEM_FIELDS, np.int32)
        plan[:3] = len(of) - wide[of].sum(), len(of), len(folded)
        folds = plan[_HEADER : _HEADER + len(folded) * FOLD_FIELDS].reshape(-1, FOLD_FIELDS).T
        folds[:3] = first_rows[folded] + row, first_partials[folded] + row * spans[folded], spans[folded]
        items = plan[_HEADER + rows * FOLD_FIELDS :].reshape(-1, ITEM_FIELDS).T
        items[:3] = first_rows[of], heights[of], slots[sequence[of]]
        items[3:6] = np.where(split[of], span, -1), first_partials[of] + span, spans[of]
        return plan

    def _most_partials(self, rows: int) -> int:
        return min(_MOST_PARTIALS, rows * -(-self.max_positions // SPAN))


def expand(counts: Integers) -> tuple[Integers, Integers]:
    """For counts [2, 0, 1]: whose each element is, [0, 0, 2], and its place among its owner's, [0, 1, 0]."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
