"""Wide attention tiles on Hopper, in Gluon, with the bits of the portable kernel.

A program has three warpgroups. One copies keys and values into shared memory. The other two take 64 lanes each, and
have the tensor cores in turn: one works out a step's softmax while the other multiplies.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from samedraw.kernels.gpu.attention_ring import (
    BLOCK_KEYS,
    STEP_KEYS,
    Block,
    Ring,
    acquire,
    block_of,
    fill_rings,
    item_in,
    new_ring,
    release,
)
from samedraw.kernels.gpu.attention_schedule import ITEM_FIELDS
from samedraw.kernels.gpu.attention_spans import (
    NO_PEAK,
    Softmax,
    Tensors,
    fold,
    seen_keys,
    starts_span,
    store_tile,
    turns,
    weigh,
)
from samedraw.kernels.gpu.launch import start_next_kernel, wait_for_inputs

_ITEM_FIELDS, _LANES = gl.constexpr(ITEM_FIELDS), gl.constexpr(64)
_KEY_STAGES, _VALUE_STAGES = gl.constexpr(2), gl.constexpr(3)  # with the folded totals, they fill shared memory
_TURN_BARRIERS = gl.constexpr(8)  # this one and the next: Triton's own have lower numbers
_SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
_OPERAND = gl.constexpr(gl.DotOperandLayout(0, _SCORES.value, 2))


@gluon.constexpr_function
def _product(columns: int) -> gl.NVMMADistributedLayout:
    """How a warpgroup holds a result of the tensor cores."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def _private_layout(block_d: int) -> gl.SharedLinearLayout:
    """Each thread's elements of a total, four side by side."""
    threads = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0], [16, 0], [32, 0]]
    later_columns = [[0, 1 << bit] for bit in range(3, block_d.bit_length() - 1)]
    return gl.SharedLinearLayout([[0, 1], [8, 0], *threads, *later_columns])


@gluon.jit
def _await_turn(HALF: gl.constexpr) -> None:
    barrier = gl.to_tensor(_TURN_BARRIERS + HALF)
    gl.inline_asm_elementwise("bar.sync $1, 256; // $0", "=r,n", [barrier], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _give_turn(HALF: gl.constexpr) -> None:
    barrier = gl.to_tensor(_TURN_BARRIERS + HALF)
    gl.inline_asm_elementwise("bar.arrive $1, 256; // $0", "=r,n", [barrier], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _by_lane(x: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(x, gl.SliceLayout(1, like.type.layout), assert_trivial=True)


@gluon.jit
def _as_operand(x: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(x, gl.DotOperandLayout(0, _product(COLUMNS), 2), assert_trivial=True)


@gluon.jit
def _start_scoring(queries: gl.tensor, keys: "Ring", step: gl.tensor, WHICH: gl.constexpr) -> gl.tensor:
    nothing = gl.zeros([_LANES, BLOCK_KEYS], gl.float32, _SCORES)
    return warpgroup_mma(queries, block_of(keys, step, WHICH).permute([1, 0]), nothing, use_acc=False, is_async=True)


@gluon.jit
def _hide_unseen(scores: "Tensors", key: gl.tensor, shared: "Tensors", sight: "Tensors", rows: gl.tensor) -> "Tensors":
    early, late = scores
    if key < shared[0] or key + STEP_KEYS > shared[1]:
        lowest, past = seen_keys(sight, rows, rows)
        offsets = (key + gl.arange(0, BLOCK_KEYS, gl.SliceLayout(0, _SCORES)))[None, :] - lowest[:, None]
        count = gl.maximum(past - lowest, 0).to(gl.uint32)[:, None]
        early = gl.where(offsets.to(gl.uint32) < count, early, float("-inf"))
        late = gl.where((offsets + BLOCK_KEYS).to(gl.uint32) < count, late, float("-inf"))
    return early, late


@gluon.jit
def _weigh_step(peak: gl.tensor, scores: "Tensors", scale: gl.tensor) -> "Tensors":
    peak, early, kept_early = weigh(peak, scores[0], scale, 1)
    peak, late, kept_late = weigh(peak, scores[1], scale, 1)
    return peak, (early, late), (kept_early, kept_late)


@gluon.jit
def _rounded(weights: "Tensors", dtype: gl.constexpr) -> "Tensors":
    return _as_operand(weights[0].to(dtype), BLOCK_KEYS), _as_operand(weights[1].to(dtype), BLOCK_KEYS)


@gluon.jit
def _start_adding(sums: "Tensors", weights: gl.tensor, values: "Block", ones: "Block", onto: gl.tensor) -> "Tensors":
    """Begins (mass, total) += weights @ (ones, values). Unless `onto`, they start from zero."""
    mass = warpgroup_mma(_as_operand(weights, 8), ones.permute([1, 0]), sums[0], use_acc=onto, is_async=True)
    return mass, warpgroup_mma(_as_operand(weights, values.shape[1]), values, sums[1], use_acc=onto, is_async=True)


@gluon.jit
def _finish_adding(sums: "Tensors", weights: gl.tensor, LATER_PRODUCTS: gl.constexpr) -> "Tensors":
    mass, total, _ = warpgroup_mma_wait(LATER_PRODUCTS, [sums[0], sums[1], weights])
    return mass, total


@gluon.jit
def _scaled(sums: "Tensors", kept: gl.tensor) -> "Tensors":
    return sums[0] * _by_lane(kept, sums[0])[:, None], sums[1] * _by_lane(kept, sums[1])[:, None]


@gluon.jit
def _fold_span(folded: "Softmax", peak: gl.tensor, sums: "Tensors") -> "Softmax":
    """The folded total lies in shared memory."""
    before = folded[0], folded[1], folded[2].load(sums[1].type.layout)
    return fold(before, (_by_lane(peak, sums[1]), _by_lane(gl.max(sums[0], 1), sums[1]), sums[1]), 1)


@gluon.jit
def _make_room(
    folded: "Softmax", sums: "Tensors", kept: gl.tensor, afresh: gl.tensor, last_peak: gl.tensor
) -> "tuple[Tensors, Tensors]":
    """Before a step's weights are added: fold the span that has ended, or scale the sums to the new peak."""
    peak, mass = folded[0], folded[1]
    if afresh:
        peak, mass, total = _fold_span(folded, last_peak, sums)
        folded[2].store(total)
        sums = sums[0], total  # the sums are dead, so this can have their registers
    else:
        sums = _scaled(sums, kept)
    return (peak, mass), sums


@gluon.jit
def _attend(
    rings: "tuple[Ring, Ring]",
    schedule: "Tensors",
    sight: "Tensors",
    tensors: "Tensors",
    sinks_ptr: gl.tensor,
    HALF: gl.constexpr,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    SIZE: gl.constexpr,
) -> None:
    keys, values = rings
    queries_ptr, scale, results = tensors
    BLOCK_D: gl.constexpr = keys[0].shape[2]
    DTYPE: gl.constexpr = keys[0].dtype
    no_total = gl.zeros([_LANES, BLOCK_D], gl.float32, _product(BLOCK_D))
    no_peak = gl.full([_LANES], NO_PEAK, gl.float32, gl.SliceLayout(1, _SCORES))
    lanes = HALF * _LANES + gl.arange(0, _LANES, gl.SliceLayout(1, _product(BLOCK_D)))
    folded_total = gl.allocate_shared_memory(gl.float32, [_LANES, BLOCK_D], _private_layout(BLOCK_D))
    ones = gl.allocate_shared_memory(DTYPE, [8, BLOCK_KEYS], gl.NVMMASharedLayout(128, 16))
    ones.store(gl.full([8, BLOCK_KEYS], 1.0, DTYPE, gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0])))
    fence_async_shared()
    if HALF == 1:
        _give_turn(0)
    step = 0
    for turn in range(turns(schedule[1])):
        item_ptr, kv_head, start, end, needed = item_in(turn, schedule, sight, KV_HEADS)
        first_row, height, first = gl.load(item_ptr), gl.load(item_ptr + 1), start // STEP_KEYS * STEP_KEYS
        both_halves = height * GROUP > _LANES
        if needed and height * GROUP > HALF * _LANES:
            rows = first_row + gl.minimum(lanes // GROUP, height - 1)
            places = ((rows * KV_HEADS + kv_head) * GROUP + lanes % GROUP) * SIZE
            places = gl.convert_layout(places, gl.SliceLayout(1, _OPERAND), assert_trivial=True)
            columns = gl.arange(0, BLOCK_D, gl.SliceLayout(0, _OPERAND))[None, :]
            shared = seen_keys(sight, first_row + height - 1, first_row)
            rows = gl.convert_layout(rows, gl.SliceLayout(1, _SCORES), assert_trivial=True)
            wait_for_inputs(True)
            queries = gl.load(queries_ptr + gl.multiple_of(places, 16)[:, None] + columns, columns < SIZE, 0.0)
            folded_total.store(no_total)
            folded = _by_lane(no_peak, no_total), gl.zeros_like(lanes, dtype=gl.float32)
            sums = gl.zeros([_LANES, 8], gl.float32, _product(8)), no_total

            acquire(keys, step)
            early, late = _start_scoring(queries, keys, step, 0), _start_scoring(queries, keys, step, 1)
            scores = warpgroup_mma_wait(0, [early, late])
            release(keys, step)
            peak, exact, kept = _weigh_step(no_peak, _hide_unseen(scores, first, shared, sight, rows), scale)
            weights, afresh, last_peak = _rounded(exact, DTYPE), gl.to_tensor(False), no_peak
            acquire(values, step)
            # Each pass scores the next step's keys, and adds this step's values.
            for key in range(first + STEP_KEYS, end, STEP_KEYS):
                acquire(keys, step + 1)
                if both_halves:
                    _await_turn(HALF)
                early = _start_scoring(queries, keys, step + 1, 0)
                folded, sums = _make_room((folded[0], folded[1], folded_total), sums, kept[0], afresh, last_peak)
                adding = _start_adding(sums, weights[0], block_of(values, step, 0), ones, ~afresh)
                late = _start_scoring(queries, keys, step + 1, 1)
                sums = _scaled(_finish_adding(adding, weights[0], 1), kept[1])
                adding = _start_adding(sums, weights[1], block_of(values, step, 1), ones, True)
                if both_halves:
                    _give_turn(1 - HALF)
                scores = warpgroup_mma_wait(2, [early, late])
                release(keys, step + 1)
                scores = _hide_unseen(scores, key, shared, sight, rows)
                afresh, last_peak = starts_span(key, sight[2]), peak
                peak, exact, kept = _weigh_step(gl.where(afresh, no_peak, peak), scores, scale)
                acquire(values, step + 1)  # its branch also stops ptxas from moving the next wait before the softmax
                sums = _finish_adding(adding, weights[1], 0)
                release(values, step)
                weights = _rounded(exact, DTYPE)
                step += 1
            folded, sums = _make_room((folded[0], folded[1], folded_total), sums, kept[0], afresh, last_peak)
            adding = _start_adding(sums, weights[0], block_of(values, step, 0), ones, ~afresh)
            sums = _scaled(_finish_adding(adding, weights[0], 0), kept[1])
            sums = _finish_adding(_start_adding(sums, weights[1], block_of(values, step, 1), ones, True), weights[1], 0)
            release(values, step)
            step += 1
            whole = _fold_span((folded[0], folded[1], folded_total), peak, sums)
            every_column = gl.arange(0, BLOCK_D, gl.SliceLayout(0, _product(BLOCK_D)))
            store_tile(
                whole, item_ptr, results, sinks_ptr, None, kv_head, lanes, every_column, KV_HEADS, GROUP, SIZE, 1
            )
        elif needed:
            for _ in range(first, gl.maximum(end, first + 1), STEP_KEYS):
                for ring in gl.static_range(2):
                    acquire(rings[ring], step)
                    release(rings[ring], step)
                step += 1


@gluon.jit(do_not_specialize=["table_stride", "window", "first_key"])
def hopper_attention_kernel(
    queries_ptr: gl.tensor,
    keys_ptr: gl.tensor,
    values_ptr: gl.tensor,
    sinks_ptr: gl.tensor,
    out_ptr: gl.tensor,
    partials_ptr: gl.tensor,
    statistics_ptr: gl.tensor,
    counts_ptr: gl.tensor,
    items_ptr: gl.tensor,
    positions_ptr: gl.tensor,
    horizons_ptr: gl.tensor,
    table_ptr: gl.tensor,
    table_stride: gl.tensor,
    scale: gl.tensor,
    window: gl.tensor,
    first_key: gl.tensor,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    SIZE: gl.constexpr,
    BLOCK_D: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    start_next_kernel(OVERLAP)
    narrow_items = gl.load(counts_ptr)
    schedule = items_ptr + narrow_items * _ITEM_FIELDS, (gl.load(counts_ptr + 1) - narrow_items) * KV_HEADS
    if gl.program_id(0) < schedule[1]:
        DTYPE: gl.constexpr = keys_ptr.dtype.element_ty
        rings = new_ring(DTYPE, _KEY_STAGES, BLOCK_D), new_ring(DTYPE, _VALUE_STAGES, BLOCK_D)
        sight, cache = (positions_ptr, horizons_ptr, window, first_key), (keys_ptr, values_ptr, table_ptr, table_stride)
        tensors = queries_ptr, scale, (out_ptr, partials_ptr, statistics_ptr)
        gl.warp_specialize(
            [
                (_attend, (rings, schedule, sight, tensors, sinks_ptr, gl.constexpr(0), KV_HEADS, GROUP, SIZE)),
                (_attend, (rings, schedule, sight, tensors, sinks_ptr, gl.constexpr(1), KV_HEADS, GROUP, SIZE)),
                (fill_rings, (rings, schedule, sight, cache, KV_HEADS, SIZE)),
            ],
            worker_num_warps=[4, 4],
            worker_num_regs=[232, 40],
        )
    if gl.program_id(0) == 0:  # the others leave at once if idle, to make room for the next kernels
        wait_for_inputs(OVERLAP)
