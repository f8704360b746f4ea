"""Weights in the layout that the C kernels read, which native/formats.h describes."""

import mmap
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from samedraw.kernels.cpu import extension
from samedraw.kernels.layer_types import Weight

_FORMATS = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2}  # the enum Format
_INT8 = 3
_HUGE_PAGE_BYTES = 2 << 20
_ROUNDED_ROWS = 1024  # at a time, to keep their fp32 copy small

PackedFields = tuple[int, int, int, int, int | None]  # the C struct Packed


@dataclass(frozen=True, slots=True)
class _PackedWeight(Weight):
    """Only this module makes one, so its size needs no check at each use."""

    scales: Tensor | None
    fields: PackedFields
    gated: bool
    lanes: int


def pack(weight: Tensor) -> Weight:
    return _pack([weight], _checked_format([weight]))


def pack_gated(gate: Tensor, up: Tensor) -> Weight:
    return _pack([gate, up], _checked_format([gate, up]))


def pack_int8(*matrices: Tensor) -> Weight:
    """One matrix, or a gate and its up. Each row is rounded to whole steps of 1/127 of its largest magnitude."""
    _checked_format(matrices)
    numbers, scales = zip(*map(_round_rows, matrices), strict=True)
    return _pack(numbers, _INT8, _pack(scales, format_code(torch.float32)).data)


def packed_fields(weight: Weight, gated: bool) -> PackedFields:
    if type(weight) is not _PackedWeight or weight.gated != gated or weight.lanes != extension.native.LANES:
        raise ValueError(f"expected a weight from {'pack_gated' if gated else 'pack'} of these kernels")
    return weight.fields


def format_code(dtype: torch.dtype) -> int:
    if dtype not in _FORMATS:
        raise ValueError(f"the CPU kernels store bfloat16, float16 or float32, not {dtype}")
    return _FORMATS[dtype]


def _checked_format(matrices: Sequence[Tensor]) -> int:
    first, last = matrices[0], matrices[-1]
    if (first.shape, first.dtype, first.device) != (last.shape, last.dtype, last.device):
        raise ValueError(f"gate is {first.dtype} {list(first.shape)}, but up is {last.dtype} {list(last.shape)}")
    if first.ndim != 2 or not first.is_cpu:
        raise ValueError(f"expected a matrix on the CPU, got {list(first.shape)} on {first.device}")
    return format_code(first.dtype)


def _round_rows(matrix: Tensor) -> tuple[Tensor, Tensor]:
    numbers, scales = torch.empty_like(matrix, dtype=torch.int8), matrix.new_empty(len(matrix), 1, dtype=torch.float32)
    for start in range(0, len(matrix), _ROUNDED_ROWS):
        rows = slice(start, start + _ROUNDED_ROWS)
        exact = matrix[rows].float()
        scales[rows] = exact.abs().amax(dim=1, keepdim=True).clamp_min(1e-30) / 127
        numbers[rows] = (exact / scales[rows]).round_()
    return numbers, scales


def _pack(matrices: Sequence[Tensor], code: int, scales: Tensor | None = None) -> Weight:
    first, last = matrices[0], matrices[-1]
    outputs, inputs = first.shape
    gated, lanes = len(matrices) == 2, extension.native.LANES
    panels = -(-outputs // (lanes if gated else 2 * lanes))
    data = _allocate(panels * inputs * 2 * lanes, first.dtype)
    fields = data.data_ptr(), code, outputs, inputs, None if scales is None else scales.data_ptr()
    up = (last.data_ptr(), *last.stride()) if gated else (None, 0, 0)
    extension.native.pack(*fields, first.data_ptr(), *first.stride(), *up)
    return _PackedWeight(data, outputs, inputs, scales, fields, gated, lanes)


def _allocate(count: int, dtype: torch.dtype) -> Tensor:
    """Huge pages spare TLB misses. A mapping of its own also keeps a weight from pinning freed heap around it."""
    if sys.platform != "linux" or count * dtype.itemsize < _HUGE_PAGE_BYTES:
        return torch.empty(count, dtype=dtype, device="cpu")
    memory = mmap.mmap(-1, count * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel built without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype)
