"""RMS norm. One program takes a whole row, in a shape that depends on the width alone."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from samedraw.kernels.gpu.launch import launch_options, start_next_kernel, wait_for_inputs


@triton.jit
def _rms_norm_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    out_ptr: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start_next_kernel(OVERLAP)
    columns = tl.arange(0, BLOCK)
    inside, places = columns < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + columns
    weight = tl.load(weight_ptr + columns, mask=inside)
    scale = 1.0 if scale_ptr is None else tl.load(scale_ptr)
    wait_for_inputs(OVERLAP)
    x = tl.load(x_ptr + places, mask=inside, other=0.0).to(tl.float32)
    normed = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * weight
    if residual_ptr is not None:
        normed += tl.load(residual_ptr + places, mask=inside).to(tl.float32)
    tl.store(out_ptr + places, (normed * scale).to(out_ptr.dtype.element_ty), mask=inside)


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None, scale: Tensor | None = None
) -> Tensor:
    rows, width = x.shape
    block, out = triton.next_power_of_2(width), torch.empty_like(x)
    warps = min(max(block // 512, 1), 8)
    _rms_norm_kernel[(rows,)](
        x, weight, residual, scale, out, eps, WIDTH=width, BLOCK=block, num_warps=warps, **launch_options(x.device)
    )
    return out
