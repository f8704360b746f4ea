"""Quantised GEMMs of many rows on Hopper, in Gluon, with the bits of the portable kernels.

A program stays on its multiprocessor. One warp fills a ring in shared memory, and two warpgroups take half a tile
each, so that one widens or scales while the tensor cores serve the other.
"""

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from samedraw.kernels.gpu.launch import chip, launch_options, start_next_kernel, wait_for_inputs
from samedraw.kernels.gpu.matmul_codes import STRIP, CodedWeight, widen
from samedraw.kernels.gpu.matmul_parts import Epilogue, finish, place_tile
from samedraw.kernels.gpu.matmul_strips import arange, by_input, by_warp
from samedraw.kernels.gpu.matmul_tiles import Tile
from samedraw.kernels.quantised import BITS, Number

_LINES, _HALF = gl.constexpr(128), gl.constexpr(64)
_STEP = 128  # inputs
_RING_BYTES = gl.constexpr(194 << 10)  # the epilogues take up to 32 KiB more
_bulk_copy = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # as in Triton 3.6


@gluon.constexpr_function
def _bytes(descriptors: gl.tuple_type) -> int:
    return sum(each.block_type.nbytes for each in descriptors.types)


@gluon.jit
def _ring(sources: gl.tuple) -> tuple:
    """Each stage is a block of each source, a barrier that says that they are there, and one that they were read."""
    STAGES: gl.constexpr = _RING_BYTES // _bytes(sources.type)
    blocks = ()  # type: tuple
    for index in gl.static_range(len(sources)):
        source = sources[index]
        blocks += (
            gl.allocate_shared_memory(
                source.dtype, [STAGES, source.block_shape[0], source.block_shape[1]], source.layout
            ),
        )
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), count=1)
        mbarrier.init(emptied.index(stage), count=2)
    return blocks, filled, emptied


@gluon.jit
def _tiles(sizes: gl.tuple, BLOCK_M: gl.constexpr) -> gl.tensor:
    return gl.cdiv(sizes[0], BLOCK_M) * gl.cdiv(sizes[1], _LINES)


@gluon.jit
def _fill(sources: gl.tuple, ring: gl.tuple, sizes: gl.tuple) -> None:
    blocks, filled, emptied = ring
    BLOCK_M: gl.constexpr = blocks[0].shape[1]
    turn = 0
    for tile in range(gl.program_id(0), _tiles(sizes, BLOCK_M), gl.num_programs(0)):
        first_row, first_line = place_tile(tile, sizes[0], sizes[1], BLOCK_M, _LINES)
        for step in range(sizes[2]):
            stage = turn % filled.shape[0]
            mbarrier.wait(emptied.index(stage), ~(turn // filled.shape[0]) & 1)
            mbarrier.expect(filled.index(stage), _bytes(sources.type))
            for index in gl.static_range(len(sources)):
                first = first_line // _LINES * blocks[index].shape[1] if index else first_row
                place = [first, step * blocks[index].shape[2]]
                _bulk_copy(sources[index], place, filled.index(stage), blocks[index].index(stage))
            turn += 1


@gluon.jit
def _take(ring: gl.tuple, turn: gl.tensor) -> tuple:
    blocks, filled, _ = ring
    mbarrier.wait(filled.index(turn % filled.shape[0]), turn // filled.shape[0] & 1)
    taken = ()  # type: tuple
    for index in gl.static_range(len(blocks)):
        taken += (blocks[index].index(turn % filled.shape[0]),)
    return taken


@gluon.jit
def _release(ring: gl.tuple, turn: gl.tensor) -> None:
    mbarrier.arrive(ring[2].index(turn % ring[2].shape[0]))


@gluon.jit
def _store(total: gl.tensor, end: Epilogue, rows: gl.tensor, first_row: gl.tensor, first_line: gl.tensor) -> None:
    row_ids = first_row + gl.arange(0, total.shape[0])
    finish(total, end, row_ids, row_ids < rows, first_line, 0, None, arange, _coalesced)


@gluon.jit
def _coalesced(tile: gl.tensor) -> gl.tensor:
    ALONG: gl.constexpr = tile.shape[1] // 8
    return gl.convert_layout(tile, gl.BlockedLayout([1, 8], [32 // ALONG, ALONG], [4, 1], [1, 0]))


@gluon.jit
def _own_strips(taken: gl.tuple, INDEX: gl.constexpr, WHICH: gl.constexpr) -> gl.tensor:
    STRIPS: gl.constexpr = _HALF // STRIP
    return taken[INDEX].slice(WHICH * STRIPS, STRIPS).load(by_warp(STRIPS, taken[INDEX].shape[1], 4, INDEX == 1))


@gluon.jit
def _multiply_packed(
    ring: gl.tuple, sizes: gl.tuple, end: Epilogue, own: gl.tuple, NUMBER: gl.constexpr, WHICH: gl.constexpr
) -> None:
    """The sources are x, the words, and any scales and zeros. A warpgroup takes half the lines."""
    rows, lines, steps = sizes
    line_scales_ptr, segment_steps = own
    BLOCK_M: gl.constexpr = ring[0][0].shape[1]
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_M, 16])
    turn = 0
    for tile in range(gl.program_id(0), _tiles(sizes, BLOCK_M), gl.num_programs(0)):
        first_row, first_line = place_tile(tile, rows, lines, BLOCK_M, _LINES)
        line_ids = first_line + WHICH * _HALF + gl.arange(0, _HALF, gl.SliceLayout(1, SUMS))
        line_scales = gl.load(line_scales_ptr + line_ids, line_ids < lines)
        total = gl.zeros([_HALF, BLOCK_M], gl.float32, SUMS)
        for start in range(0, steps, segment_steps):
            part = gl.zeros_like(total)
            for _ in range(gl.minimum(segment_steps, steps - start)):
                taken = _take(ring, turn)
                scales = _own_strips(taken, 2, WHICH) if len(taken) > 2 else None
                zeros = _own_strips(taken, 3, WHICH) if len(taken) > 3 else None
                weight = widen(_own_strips(taken, 1, WHICH), scales, zeros, taken[0].dtype, NUMBER, True, by_input)
                weight = gl.convert_layout(weight, gl.DotOperandLayout(0, SUMS, 2), assert_trivial=True)
                product = warpgroup_mma(weight, taken[0].permute([1, 0]), part, is_async=True)
                part = warpgroup_mma_wait(0, [product, weight])[0]
                _release(ring, turn)
                turn += 1
            total += part
        sums = (total * line_scales[:, None]).permute(1, 0)
        if end.activation != "":  # a gate and its up must share a thread
            sums = _coalesced(sums)
        _store(sums, end, rows, first_row, first_line + WHICH * _HALF)


@gluon.jit
def _now(x: gl.tensor) -> gl.tensor:
    """LLVM would work it out later, and keep its operands in registers until then."""
    return gl.inline_asm_elementwise("", "=r,0", [x], gl.float32, is_pure=False, pack=1)


@gluon.jit
def _block_scales(
    own: gl.tuple,
    sizes: gl.tuple,
    first_row: gl.tensor,
    first_line: gl.tensor,
    block: gl.tensor,
    BANDS: gl.constexpr,
    SUMS: gl.constexpr,
) -> tuple:
    """Of the even and the odd lines, and of each band's rows."""
    x_scales_ptr, scales_ptr = own
    rows, lines, _ = sizes
    pair_ptr, of_rows = scales_ptr + block * lines + first_line, ()  # type: gl.tensor, tuple
    for band in gl.static_range(BANDS):
        row_ids = first_row + band * _HALF + gl.arange(0, _HALF, gl.SliceLayout(1, SUMS))
        of_rows += (gl.load(x_scales_ptr + (block * rows + gl.minimum(row_ids, rows - 1)))[:, None],)
    return (gl.load(pair_ptr), gl.load(pair_ptr + 1)), of_rows


@gluon.jit
def _multiply_block_fp8(ring: gl.tuple, sizes: gl.tuple, end: Epilogue, own: gl.tuple, WHICH: gl.constexpr) -> None:
    """The sources are x and a weight that is `aligned`. A warpgroup takes half the rows, 64 at a time."""
    rows, lines, blocks = sizes
    BLOCK_M: gl.constexpr = ring[0][0].shape[1]
    BANDS: gl.constexpr = BLOCK_M // 2 // _HALF
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, _LINES, 32])
    nothing, turn = gl.zeros([_HALF, _LINES], gl.float32, SUMS), 0
    even = gl.arange(0, _LINES, gl.SliceLayout(0, SUMS))[None, :] % 2 == 0
    for tile in range(gl.program_id(0), _tiles(sizes, BLOCK_M), gl.num_programs(0)):
        first_row, first_line = place_tile(tile, rows, lines, BLOCK_M, _LINES)
        first_row += WHICH * BANDS * _HALF
        totals, product = (nothing,) * BANDS, nothing
        later = _block_scales(own, sizes, first_row, first_line, 0, BANDS, SUMS)
        for block in range(blocks):
            pair, of_rows = later
            scales = ()  # type: tuple
            for band in gl.static_range(BANDS):
                scales += ((_now(of_rows[band] * pair[0]), _now(of_rows[band] * pair[1])),)
            # A block ahead, since they take longer to come than a product takes to run.
            later = _block_scales(own, sizes, first_row, first_line, gl.minimum(block + 1, blocks - 1), BANDS, SUMS)
            x, weight = _take(ring, turn)
            added = ()  # type: tuple
            for band in gl.static_range(BANDS):
                own_x = x.slice((WHICH * BANDS + band) * _HALF, _HALF)
                # It starts from zero. Saying so outright would let ptxas spill, to find it registers of its own.
                started = warpgroup_mma(own_x, weight.permute([1, 0]), product, use_acc=rows < 0, is_async=True)
                product = warpgroup_mma_wait(0, [started])
                if band == BANDS - 1:
                    _release(ring, turn)
                added += (_now(gl.fma(product, gl.where(even, scales[band][0], scales[band][1]), totals[band])),)
            totals, turn = added, turn + 1
        for band in gl.static_range(BANDS):
            _store(totals[band], end, rows, first_row + band * _HALF, first_line)


@gluon.jit
def _multiply(
    ring: gl.tuple, sizes: gl.tuple, end: Epilogue, own: gl.tuple, NUMBER: gl.constexpr, WHICH: gl.constexpr
) -> None:
    if ring[0][0].dtype.is_fp8():
        _multiply_block_fp8(ring, sizes, end, own, WHICH)
    else:
        _multiply_packed(ring, sizes, end, own, NUMBER, WHICH)


@gluon.jit(do_not_specialize=["rows"])
def _hopper_matmul_kernel(
    x: gl.tensor,
    weight: gl.tensor,
    scales: gl.tensor,
    zeros: gl.tensor,
    own: gl.tuple,
    end: Epilogue,
    rows: gl.tensor,
    lines: gl.tensor,
    steps: gl.tensor,
    NUMBER: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    sources = x, weight  # type: tuple
    if scales is not None:
        sources += (scales,)
    if zeros is not None:
        sources += (zeros,)
    ring, sizes = _ring(sources), (gl.to_tensor(rows), gl.to_tensor(lines), gl.to_tensor(steps))
    wait_for_inputs(OVERLAP)
    start_next_kernel(OVERLAP)
    gl.warp_specialize(
        [
            (_multiply, (ring, sizes, end, own, NUMBER, gl.constexpr(0))),
            (_multiply, (ring, sizes, end, own, NUMBER, gl.constexpr(1))),
            (_fill, (sources, ring, sizes)),
        ],
        [4, 1],
        [232, 40],
    )


def _described(tensor: Tensor, block: list[int], swizzle: int = 128) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(tensor, block, gl.NVMMASharedLayout(swizzle, 8 * tensor.element_size()))


def _launch(x: Tensor, tile: Tile, sources: list, own: gl.tuple, end: Epilogue, lines: int, number: Number) -> None:
    _hopper_matmul_kernel[(min(tile.programs(len(x), lines), chip(x.device).multiprocessors),)](
        _described(x, [tile.rows, _STEP]),
        *(*sources, own, end, len(x), lines, triton.cdiv(x.shape[1], _STEP), number),
        **launch_options(x.device),
    )


def multiply_packed(x: Tensor, weight: CodedWeight, end: Epilogue, tile: Tile, segment: int) -> None:
    strips = _LINES.value // STRIP.value
    sources: list = [_described(weight.data, [strips, _STEP * BITS[weight.number] // 2], 0)]
    for pairs in (weight.scales, weight.zeros):
        sources.append(None if pairs is None else _described(pairs.flatten(1), [strips, _STEP // weight.group * 8], 0))
    _launch(x, tile, sources, (weight.line_scales, segment // _STEP), end, len(weight.line_scales), weight.number)


def multiply_block_fp8(x: Tensor, x_scales: Tensor, codes: Tensor, scales: Tensor, end: Epilogue, tile: Tile) -> None:
    _launch(x, tile, [_described(codes, [_LINES.value, _STEP]), None, None], (x_scales, scales), end, len(codes), "fp8")
