"""Which tile shape a matrix product runs in. Every choice gives the same bits; only speed differs."""

import math
from dataclasses import dataclass, replace

import torch
import triton
from torch import Tensor

from samedraw.kernels.expert_types import Routing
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
    # A product of one wave leaves room for its neighbours, and keeps memory busy across the gaps between them: it
    # sends for this many inputs of its lines before its own inputs are ready.
    early: int = 0
    split: bool = False  # each segment of K has programs of its own

    def programs(self, rows: int, lines: int) -> int:
        return -(-rows // self.rows) * -(-lines // self.lines)  # triton.cdiv is slow


# Microseconds for one wave of programs over 4,096 inputs, on an H100.
_WAVE_TIMES = {
    Tile(64, 64, 128, warps=4, stages=6, bulk=True): 12.0,
    Tile(64, 128, 64, warps=4, stages=8, bulk=True): 15.5,
    Tile(128, 128, 64, warps=4, stages=6, bulk=True): 21.5,
    Tile(256, 128, 64, warps=8, stages=4, bulk=True): 39.0,
}
_PAIRED_COST = 1.15  # their small tiles move more bytes, which lowers the clock under a steady load


def choose_tile(rows: int, weight: Tensor) -> Tile:
    lines, inputs = weight.shape
    line_bytes = inputs * weight.element_size()
    if not chip(weight.device).large_tiles or weight.element_size() != 2 or line_bytes % 16:
        return _portable_tile(rows, weight.element_size())
    multiprocessors = chip(weight.device).multiprocessors
    if rows > 64:
        tile = _many_rows_tile(rows, lines, multiprocessors, _PAIRED_COST if rows > 256 else 1.0)  # fewer are decoding
    else:
        tile = _few_rows_tile(rows, lines, inputs, multiprocessors)
    return replace(tile, early=2048) if tile.programs(rows, lines) <= multiprocessors else tile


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


def _many_rows_tile(rows: int, lines: int, multiprocessors: int, paired_cost: float) -> Tile:
    def paired(tile: Tile) -> bool:
        """Two programs on a multiprocessor hide each other's start and end, and so a last wave that is not full."""
        return tile.rows == tile.lines == 128 and tile.programs(rows, lines) > multiprocessors

    def microseconds(tile: Tile) -> float:
        waves = tile.programs(rows, lines) / multiprocessors
        return (max(waves, 2) * paired_cost if paired(tile) else math.ceil(waves)) * _WAVE_TIMES[tile]

    tile = min(_WAVE_TIMES, key=microseconds)
    return replace(tile, warps=8, stages=3) if paired(tile) else tile


def packed_tile(rows: int, lines: int, bits: int, device: torch.device, routing: Routing | None) -> Tile:
    """Widening hides behind other programs' products, so tiles are small, and several share a multiprocessor."""
    height, hopper, multiprocessors = _height(rows, routing), chip(device).large_tiles, chip(device).multiprocessors
    if height > 16 and not hopper:
        tile = Tile(min(height, 64), 64, 64, warps=4, stages=3)
    elif height > 16:
        tile = Tile(height, 64, 128, warps=4, stages=4 if height == 32 else 3, bulk=routing is None)
    else:
        tile = Tile(16, 128 if bits == 4 and lines >= 4096 and routing is None else 64, 128, warps=4, stages=4)
    # The parts of a taller tile cost more to write and add.
    enough = multiprocessors * {16: 4, 32: 4, 64: 1.5, 128: 0.9}[tile.rows]
    return replace(tile, split=routing is None and tile.programs(rows, lines) < enough)


def persistent_tile(rows: int, lines: int, tallest: int, device: torch.device) -> Tile | None:
    """The tallest that keeps most multiprocessors busy, if any does."""
    if rows > 64 and chip(device).warpgroups and chip(device).large_tiles:
        for height, waves in ((tallest, 1.5), (128, 0.7)):
            tile = Tile(height, 128, 128, warps=4, stages=0)
            if rows > height // 2 and tile.programs(rows, lines) >= waves * chip(device).multiprocessors:
                return tile
    return None


def fp8_tile(rows: int, lines: int, blocks: bool, device: torch.device, routing: Routing | None) -> Tile:
    height, multiprocessors = _height(rows, routing), chip(device).multiprocessors
    if blocks:
        return _block_fp8_tile(rows, lines, height, multiprocessors if routing is None else 0)
    if routing is not None:
        return Tile(128, 128, 128, warps=8, stages=3) if height > 64 else Tile(height, 128, 128, 4, 4, transposed=True)
    if height > 64:
        dense, tall = _many_rows_tile(rows, lines, multiprocessors, _PAIRED_COST), Tile(128, 64, 256, 4, 4)
        turned = dense.rows < dense.lines and tall.programs(rows, lines) <= multiprocessors
        tile = tall if turned else replace(dense, depth=2 * dense.depth)
    elif triton.cdiv(lines, 64) > multiprocessors:
        tile = Tile(height, 128, 256 if height < 64 else 128, warps=4, stages=3 if height < 64 else 4, transposed=True)
    else:
        deep = height == 16 and 2 * triton.cdiv(lines, 64) <= multiprocessors
        tile = Tile(height, 64, 512 if deep else 256, warps=4, stages=4 if deep else 5, transposed=True)
    return replace(tile, early=4096) if tile.programs(rows, lines) <= multiprocessors else tile


def _block_fp8_tile(rows: int, lines: int, height: int, multiprocessors: int) -> Tile:
    """A program waits for each block's product, so one that is alone on its multiprocessor takes two at a time."""
    if rows <= 8 and triton.cdiv(lines, 64) <= multiprocessors:
        return Tile(16, 64, 1024, warps=4, stages=4, transposed=True, split=True)
    alone = [Tile(min(height, 32), 64, 256, 4, 5, transposed=True), Tile(64, 64, 256, 4, 5), Tile(64, 128, 256, 4, 4)]
    for tile in alone:
        if tile.programs(rows, lines) <= multiprocessors:
            return replace(tile, early=4096)
    if height < 64:
        return Tile(height, 128, 256, warps=4, stages=3, transposed=True)
    return Tile(64, 128, 128, warps=4, stages=3)


def _height(rows: int, routing: Routing | None) -> int:
    """Of a tile: enough for the rows, or for twice an expert's mean share of them."""
    if routing is not None:
        rows = 1 if routing.members is None else 2 * routing.experts.numel() // routing.held
    return min(max(triton.next_power_of_2(rows), 16), 128)
