"""Which tile shape a matrix product runs in. Every choice gives the same bits; only speed differs."""

import math
from dataclasses import dataclass, replace

import triton
from torch import Tensor

from samedraw.kernels.gpu.launch import chip


@dataclass(frozen=True, slots=True)
class Tile:
    rows: int
    lines: int  # of the weight
    depth: int
    warps: int
    stages: int
    transposed: bool = False  # the weight is the left operand, so that a few rows can use the wide instructions
    bulk: bool = False  # load through the bulk copy engine
    one_wave: bool = False  # every program has a multiprocessor to itself

    def programs(self, rows: int, lines: int) -> int:
        return triton.cdiv(rows, self.rows) * triton.cdiv(lines, self.lines)


# Microseconds for one wave of programs over 4,096 inputs, on an H100.
_WAVE_TIMES = {
    Tile(64, 64, 128, warps=4, stages=6, bulk=True): 12.0,
    Tile(64, 128, 64, warps=4, stages=8, bulk=True): 15.5,
    Tile(128, 128, 64, warps=4, stages=6, bulk=True): 21.5,
    Tile(256, 128, 64, warps=8, stages=4, bulk=True): 39.0,
}


def choose_tile(rows: int, weight: Tensor) -> Tile:
    lines, inputs = weight.shape
    line_bytes = inputs * weight.element_size()
    if not chip(weight.device).large_tiles or weight.element_size() != 2 or line_bytes % 16:
        return _portable_tile(rows, weight.element_size())
    multiprocessors = chip(weight.device).multiprocessors
    if rows > 64:
        tile = _many_rows_tile(rows, lines, multiprocessors)
    else:
        tile = _few_rows_tile(rows, lines, inputs, multiprocessors)
    return replace(tile, one_wave=tile.programs(rows, lines) <= multiprocessors)


def _portable_tile(rows: int, element_size: int) -> Tile:
    """Fits 64 KiB of shared memory."""
    depth = 128 // element_size
    if rows <= 16:
        return Tile(16, 64, depth, warps=4, stages=4)
    return Tile(64, 64, depth, warps=4, stages=3) if rows <= 256 else Tile(128, 128, depth, warps=8, stages=2)


def _few_rows_tile(rows: int, lines: int, inputs: int, multiprocessors: int) -> Tile:
    """Bound by memory: keep enough bytes in flight, and leave the neighbouring kernels what room remains."""
    height, programs = max(16, triton.next_power_of_2(rows)), triton.cdiv(lines, 64)
    if programs > multiprocessors:
        depth, stages = (128, 3) if height < 64 else (64, 4)
        return Tile(height, 128, depth, warps=4, stages=stages, transposed=True, bulk=True)
    while height > 16 and 3 * programs <= multiprocessors:
        height, programs = height // 2, 2 * programs
    if 3 * programs > 2 * multiprocessors:
        depth, stages = 128, 5
    elif height == 16:
        depth, stages = 256, 5 if inputs > 4096 else 4
    else:
        depth, stages = 128, 7
    return Tile(height, 64, depth, warps=4, stages=stages, transposed=True, bulk=True)


def _many_rows_tile(rows: int, lines: int, multiprocessors: int) -> Tile:
    def paired(tile: Tile) -> bool:
        """Two programs on a multiprocessor hide each other's start and end, and so a last wave that is not full."""
        return tile.rows == tile.lines == 128 and tile.programs(rows, lines) > multiprocessors

    def microseconds(tile: Tile) -> float:
        waves = tile.programs(rows, lines) / multiprocessors
        return (max(waves, 2) if paired(tile) else math.ceil(waves)) * _WAVE_TIMES[tile]

    tile = min(_WAVE_TIMES, key=microseconds)
    return replace(tile, warps=8, stages=3) if paired(tile) else tile
