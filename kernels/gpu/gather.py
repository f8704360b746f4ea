"""Picks rows of a table. torch's own kernel takes a few rows one after another, and overlaps with no other."""

import triton
import triton.language as tl
from torch import Tensor

from samedraw.kernels.gpu.launch import launch_options, start_next_kernel, wait_for_inputs

_BLOCK = tl.constexpr(1024)


@triton.jit
def _take_rows_kernel(
    table_ptr: tl.tensor, indices_ptr: tl.tensor, out_ptr: tl.tensor, width: tl.tensor, OVERLAP: tl.constexpr
) -> None:
    start_next_kernel(OVERLAP)
    wait_for_inputs(OVERLAP)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    taken = tl.load(table_ptr + tl.load(indices_ptr + row).to(tl.int64) * width + columns, mask=columns < width)
    tl.store(out_ptr + row * width + columns, taken, mask=columns < width)


def take_rows(table: Tensor, indices: Tensor) -> Tensor:
    width = table.shape[1]
    out = table.new_empty(len(indices), width)
    grid = len(indices), triton.cdiv(width, _BLOCK.value)
    _take_rows_kernel[grid](table, indices, out, width, **launch_options(table.device))
    return out
