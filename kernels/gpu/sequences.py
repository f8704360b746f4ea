"""`SequenceKernels` in Triton: a launch each, where torch would take four to fifteen."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from samedraw.kernels.gpu.gather import take_rows
from samedraw.kernels.gpu.launch import launch_options, start_next_kernel, wait_for_inputs
from samedraw.kernels.layer_types import PAGE_TOKENS
from samedraw.kernels.sampling_types import Draws
from samedraw.kernels.sequence_types import LONGEST_ROUND, SequenceTables

__all__ = ["commit", "draws", "locate", "take_rows", "write_tokens"]

_PAGE, _LONGEST_ROUND, _BLOCK = tl.constexpr(PAGE_TOKENS), tl.constexpr(LONGEST_ROUND), tl.constexpr(128)


@triton.jit
def _own_rows(count: tl.tensor, OVERLAP: tl.constexpr) -> tl.tensor:
    """Lanes past the end repeat the last row, so nothing that stores the same value twice needs a mask."""
    start_next_kernel(OVERLAP)
    wait_for_inputs(OVERLAP)
    return tl.minimum(tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK), count - 1)


@triton.jit(do_not_specialize=["count", "shift", "table_stride"])
def _locate_kernel(
    tokens_ptr: tl.tensor,
    table_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    bases_ptr: tl.tensor,
    base_rows_ptr: tl.tensor,
    shifts_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    token_ids_ptr: tl.tensor,
    cells_ptr: tl.tensor,
    count: tl.tensor,
    shift: tl.tensor,
    tokens_stride: tl.tensor,
    table_stride: tl.tensor,
    OVERLAP: tl.constexpr,
) -> None:
    rows = _own_rows(count, OVERLAP)
    slots = tl.load(slots_ptr + rows).to(tl.int64)
    positions = tl.load(bases_ptr + (rows if base_rows_ptr is None else tl.load(base_rows_ptr + rows)))
    positions += shift if shifts_ptr is None else tl.load(shifts_ptr + rows)
    token_ids = tl.load(tokens_ptr + slots * tokens_stride + positions)
    pages = tl.load(table_ptr + slots * table_stride + positions // _PAGE)
    tl.store(positions_ptr + rows, positions)
    tl.store(token_ids_ptr + rows, token_ids)
    tl.store(cells_ptr + rows, pages * _PAGE + positions % _PAGE)


def locate(
    tables: SequenceTables,
    slots: Tensor,
    bases: Tensor,
    base_rows: Tensor | None,
    shifts: Tensor | int,
    positions: Tensor,
) -> tuple[Tensor, Tensor]:
    token_ids, cells = torch.empty_like(slots), torch.empty_like(slots)
    _locate_kernel[_grid(slots)](
        tables.tokens,
        tables.page_table,
        slots,
        bases,
        base_rows,
        None if isinstance(shifts, int) else shifts,
        positions,
        token_ids,
        cells,
        len(slots),
        shifts if isinstance(shifts, int) else 0,
        tables.tokens.stride(0),
        tables.page_table.stride(0),
        **launch_options(slots.device),
    )
    return token_ids, cells


@triton.jit(do_not_specialize=["count"])
def _draws_kernel(
    keys_ptr: tl.tensor,
    settings_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    filters_ptr: tl.tensor,
    count: tl.tensor,
    settings_stride: tl.tensor,
    out_stride: tl.tensor,
    OVERLAP: tl.constexpr,
) -> None:
    rows = _own_rows(count, OVERLAP)
    slots, fields = tl.load(slots_ptr + rows), tl.arange(0, 4)[:, None]
    keys, filters = tl.load(keys_ptr + slots), tl.load(settings_ptr + fields * settings_stride + slots)
    offsets = tl.load(positions_ptr + rows) - tl.load(settings_ptr + 4 * settings_stride + slots)
    tl.store(counters_ptr + rows, keys)
    tl.store(counters_ptr + out_stride + rows, offsets.to(tl.int64))
    tl.store(filters_ptr + fields * out_stride + rows, filters)


def draws(tables: SequenceTables, slots: Tensor, positions: Tensor) -> Draws:
    count, stride = len(slots), triton.cdiv(len(slots), 16) * 16
    counters, filters = slots.new_empty(2, stride, dtype=torch.int64), slots.new_empty(4, stride)
    _draws_kernel[_grid(slots)](
        tables.keys,
        tables.settings,
        slots,
        positions,
        counters,
        filters,
        count,
        tables.settings.stride(0),
        stride,
        **launch_options(slots.device),
    )
    temperature, _, top_p, min_p = filters.view(torch.float32)[:, :count]
    return Draws(counters[0, :count], counters[1, :count], temperature, filters[1, :count], top_p, min_p)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["slots_ptr", "positions_ptr", "new_ptr"])
def _write_tokens_kernel(
    tokens_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    new_ptr: tl.tensor,
    count: tl.tensor,
    tokens_stride: tl.tensor,
    OVERLAP: tl.constexpr,
) -> None:
    rows = _own_rows(count, OVERLAP)
    places = tl.load(slots_ptr + rows).to(tl.int64) * tokens_stride + tl.load(positions_ptr + rows)
    tl.store(tokens_ptr + places, tl.maximum(tl.load(new_ptr + rows), 0))


def write_tokens(tables: SequenceTables, slots: Tensor, positions: Tensor, tokens: Tensor) -> None:
    _write_tokens_kernel[_grid(slots)](
        tables.tokens, slots, positions, tokens, len(slots), tables.tokens.stride(0), **launch_options(slots.device)
    )


@triton.jit(do_not_specialize=["new_stride", "accepted_stride"])
def _commit_kernel(
    tokens_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    new_ptr: tl.tensor,
    accepted_ptr: tl.tensor,
    round_starts_ptr: tl.tensor,
    commits_ptr: tl.tensor,
    results_ptr: tl.tensor,
    tokens_stride: tl.tensor,
    new_stride: tl.tensor,
    accepted_stride: tl.tensor,
    results_stride: tl.tensor,
    OVERLAP: tl.constexpr,
) -> None:
    start_next_kernel(OVERLAP)
    wait_for_inputs(OVERLAP)
    row = tl.program_id(0)
    earlier = tl.load(round_starts_ptr + row) + tl.arange(0, _LONGEST_ROUND)
    accepted = tl.load(accepted_ptr + earlier * accepted_stride, mask=earlier < row, other=1)
    emitted = tl.load(commits_ptr + row) * tl.min((accepted != 0).to(tl.int32))
    slot, token = tl.load(slots_ptr + row).to(tl.int64), tl.load(new_ptr + row * new_stride)
    tl.store(tokens_ptr + slot * tokens_stride + tl.load(positions_ptr + row), tl.maximum(token, 0), mask=emitted > 0)
    tl.atomic_add(lengths_ptr + slot, emitted, sem="relaxed")
    tl.store(results_ptr + row * results_stride, token)
    tl.store(results_ptr + row * results_stride + 1, emitted)


def commit(
    tables: SequenceTables,
    slots: Tensor,
    positions: Tensor,
    tokens: Tensor,
    accepted: Tensor,
    round_starts: Tensor,
    commits: Tensor,
    results: Tensor,
) -> None:
    _commit_kernel[(len(slots),)](
        tables.tokens,
        tables.lengths,
        slots,
        positions,
        tokens,
        accepted,
        round_starts,
        commits,
        results,
        tables.tokens.stride(0),
        tokens.stride(0),
        accepted.stride(0),
        results.stride(0),
        num_warps=1,
        **launch_options(slots.device),
    )


def _grid(slots: Tensor) -> tuple[int]:
    return (triton.cdiv(len(slots), _BLOCK.value),)
