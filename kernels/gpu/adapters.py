"""`AdapterKernels` in Triton: a kernel shrinks segments of the inputs, the next adds those in order, and the last
expands the sum and finishes the product.

Segments have a fixed length. Ranks are walked in blocks, as far as the adapter's own.
All that precedes a wait runs beside the end of the product.
"""

from itertools import accumulate
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from samedraw.kernels.adapter_types import LowRank
from samedraw.kernels.gpu.activation import activate
from samedraw.kernels.gpu.launch import chip, launch_options, start_next_kernel, wait_for_inputs
from samedraw.kernels.layer_types import Activation

_VERSION = 1  # raise it with any change that can move a bit
_SEGMENT, _RANKS = tl.constexpr(1024), tl.constexpr(16)
_COLUMNS, _REGISTERS = 64, 64  # of a program that expands


class _Operands(NamedTuple):
    """What every kernel takes."""

    tiles: Any
    ranks: Any
    shrunk: Any  # [tiles, modules, blocks of ranks, segments, a tile's rows, _RANKS], in fp32 until folded
    most_rank: Any
    modules: tl.constexpr
    segments: tl.constexpr
    height: tl.constexpr


@triton.jit
def _tile(operands: _Operands) -> tuple:
    """This program's slot, its rows as a column, and whether it has any."""
    line = operands.tiles + tl.program_id(2) * (1 + operands.height)
    row_ids = tl.load(line + 1 + tl.arange(0, operands.height)).to(tl.int64)
    return tl.load(line).to(tl.int64), row_ids[:, None], tl.load(line + 1) >= 0


@triton.jit
def _rank(operands: _Operands, slot: tl.tensor, module: tl.tensor) -> tl.tensor:
    return tl.load(operands.ranks + slot * operands.modules + module, mask=slot >= 0, other=0)


@triton.jit
def _shrunk_pointers(operands: _Operands, module: tl.tensor, block: tl.tensor, segment: tl.tensor) -> tl.tensor:
    owner = tl.program_id(2).to(tl.int64) * operands.modules + module
    place = (owner * tl.cdiv(operands.most_rank, _RANKS) + block) * operands.segments + segment
    within = tl.arange(0, operands.height)[:, None] * _RANKS + tl.arange(0, _RANKS)[None, :]
    return operands.shrunk + place * (operands.height * _RANKS) + within


@triton.jit
def _shrink_kernel(
    operands: _Operands,
    x_ptr: tl.tensor,
    a_ptr: tl.tensor,
    inputs: tl.tensor,
    BLOCK_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start_next_kernel(OVERLAP)
    segment, module, block = tl.program_id(0), tl.program_id(1) % operands.modules, tl.program_id(1) // operands.modules
    slot, row_ids, _ = _tile(operands)
    rank = _rank(operands, slot, module)
    if block * _RANKS < rank:
        ranks = block * _RANKS + tl.arange(0, _RANKS)[:, None]
        lines = a_ptr + ((slot * operands.modules + module) * operands.most_rank + ranks) * inputs
        total = tl.zeros((operands.height, _RANKS), tl.float32)
        for k in range(0, _SEGMENT, BLOCK_K):
            columns = segment * _SEGMENT + k + tl.arange(0, BLOCK_K)[None, :]
            x = tl.load(x_ptr + row_ids * inputs + columns, mask=(row_ids >= 0) & (columns < inputs), other=0.0)
            a = tl.load(lines + columns, mask=(ranks < rank) & (columns < inputs), other=0.0)
            total = tl.dot(x, a.T, total, input_precision="ieee")
        wait_for_inputs(OVERLAP)
        tl.store(_shrunk_pointers(operands, module, block, segment), total)
    elif tl.program_id(2) == 0:
        wait_for_inputs(OVERLAP)


@triton.jit
def _load_b(b: tl.tensor, inside: tl.tensor, outputs: tl.constexpr, rank: tl.tensor, block: tl.tensor) -> tl.tensor:
    ranks = block * _RANKS + tl.arange(0, _RANKS)[:, None]
    return tl.load(b + ranks * outputs, mask=(ranks < rank) & inside, other=0.0)


@triton.jit
def _load_shrunk(operands: _Operands, module: tl.tensor, rank: tl.tensor, block: tl.tensor) -> tl.tensor:
    total, written = tl.zeros((operands.height, _RANKS), tl.float32), tl.full((1, 1), 0, tl.int32) < rank
    for segment in tl.static_range(operands.segments):
        total += tl.load(_shrunk_pointers(operands, module, block, segment), mask=written, other=0.0)
    return total


@triton.jit
def _fold_segments_kernel(operands: _Operands, folded: _Operands, OVERLAP: tl.constexpr) -> None:
    start_next_kernel(OVERLAP)
    block, module = tl.program_id(0), tl.program_id(1)
    ranks_left = _rank(operands, _tile(operands)[0], module) - block * _RANKS
    wait_for_inputs(OVERLAP)
    tl.store(_shrunk_pointers(folded, module, block, 0), _load_shrunk(operands, module, ranks_left, block))


@triton.jit
def _adapt(
    product: tl.tensor,
    operands: _Operands,
    module: tl.tensor,
    rank: tl.tensor,
    scale: tl.tensor,
    first_b: tl.tensor,
    b: tl.tensor,
    inside: tl.tensor,
    outputs: tl.constexpr,
) -> tl.tensor:
    change = tl.dot(_load_shrunk(operands, module, rank, 0).to(product.dtype), first_b, input_precision="ieee")
    for block in range(1, tl.cdiv(rank, _RANKS)):
        shrunk = _load_shrunk(operands, module, rank, block).to(product.dtype)
        change = tl.dot(shrunk, _load_b(b, inside, outputs, rank, block), change, input_precision="ieee")
    # Adding minus zero changes nothing, not even a zero's sign.
    added = tl.where(rank > 0, change * scale, -0.0)
    return (product.to(tl.float32) + added).to(product.dtype).to(tl.float32)


@triton.jit
def _expand_kernel(
    operands: _Operands,
    product_ptr: tl.tensor,
    b_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    residual_stride: tl.tensor,
    out_ptr: tl.tensor,
    scale: tl.tensor,
    EDGES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_N: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start_next_kernel(OVERLAP)
    OUTPUTS: tl.constexpr = EDGES[operands.modules]
    module, start, end = tl.program_id(1), 0, 0
    for each in tl.static_range(operands.modules):
        start, end = tl.where(module == each, EDGES[each], start), tl.where(module == each, EDGES[each + 1], end)
    start += tl.program_id(0) * BLOCK_N
    slot, row_ids, has_rows = _tile(operands)
    if has_rows & (start < end):
        columns = start + tl.arange(0, BLOCK_N)[None, :]
        inside = columns < end
        real, places = (row_ids >= 0) & inside, row_ids * OUTPUTS + columns
        b, scales = b_ptr + slot * operands.most_rank * OUTPUTS + columns, scales_ptr + slot * operands.modules
        rank, own_scale = _rank(operands, slot, module), tl.load(scales + module, mask=slot >= 0) * scale
        first_b = _load_b(b, inside, OUTPUTS, rank, 0)
        if ACTIVATION is not None:
            up_rank, up_scale = _rank(operands, slot, 1), tl.load(scales + 1, mask=slot >= 0)
            up_b = _load_b(b + EDGES[1], inside, OUTPUTS, up_rank, 0)
        wait_for_inputs(OVERLAP)

        product = tl.load(product_ptr + places, mask=real)
        if ACTIVATION is not None:
            up = tl.load(product_ptr + places + EDGES[1], mask=real)
        if residual_ptr is not None:
            residual = tl.load(residual_ptr + row_ids * residual_stride + columns, mask=real)
        total = _adapt(product, operands, module, rank, own_scale, first_b, b, inside, OUTPUTS)
        if ACTIVATION is not None:
            up = _adapt(up, operands, 1, up_rank, up_scale, up_b, b + EDGES[1], inside, OUTPUTS)
            total, places = activate(total, ACTIVATION) * up, row_ids * EDGES[1] + columns
        if residual_ptr is not None:
            total += residual.to(tl.float32)
        tl.store(out_ptr + places, total.to(product.dtype), mask=real)


def variant() -> str:
    return f"triton-adapters-{_VERSION}"


def add(
    product: Tensor, x: Tensor, factors: LowRank, tiles: Tensor, residual: Tensor | None = None, scale: float = 1.0
) -> Tensor:
    return _finish(product, product, x, factors, tiles, residual, scale, None)


def gate(product: Tensor, x: Tensor, factors: LowRank, tiles: Tensor, activation: Activation) -> Tensor:
    return _finish(x.new_empty(len(x), factors.widths[0]), product, x, factors, tiles, None, 1.0, activation)


def _finish(
    out: Tensor,
    product: Tensor,
    x: Tensor,
    factors: LowRank,
    tiles: Tensor,
    residual: Tensor | None,
    scale: float,
    activation: Activation | None,
) -> Tensor:
    if len(x) == 0:
        return out
    (_, modules, most_rank, inputs), tile_count, height = factors.a.shape, tiles.shape[0], tiles.shape[1] - 1
    blocks, segments = -(-most_rank // _RANKS.value), -(-inputs // _SEGMENT.value)
    shrunk = x.new_empty(tile_count, modules, blocks, segments, height, _RANKS.value, dtype=torch.float32)
    operands = _Operands(tiles, factors.ranks, shrunk, most_rank, *map(tl.constexpr, (modules, segments, height)))
    options = launch_options(x.device)
    _shrink_kernel[segments, modules * blocks, tile_count](
        *(operands, x, factors.a, inputs),
        BLOCK_K=256 // x.element_size(),
        num_stages=5,
        num_warps=2,
        **options,
    )
    if segments > 1:  # a launch costs less than adding them again for each block of columns
        sums = x.new_empty(tile_count, modules, blocks, 1, height, _RANKS.value)
        folded = operands._replace(shrunk=sums, segments=tl.constexpr(1))
        _fold_segments_kernel[blocks, modules, tile_count](operands, folded, **options)
        operands = folded
    _expand_kernel[-(-max(factors.widths) // _COLUMNS), 1 if activation else modules, tile_count](
        *(operands, product, factors.b, factors.scales),
        *(residual, 0 if residual is None else residual.stride(0), out, float(scale)),
        EDGES=(0, *accumulate(factors.widths)),
        ACTIVATION=activation,
        BLOCK_N=_COLUMNS,
        num_stages=1,
        **options | ({"maxnreg": _REGISTERS} if chip(x.device).hopper else {}),
    )
    return out
