"""`LayerKernels` for a draft model on the CPU. Its pass is bound by reading weights, so they are rounded to int8.

Under rejection sampling a drafter's bits decide answers, so a change to the rounding must raise the layers' version.
"""

from torch import Tensor

from samedraw.kernels.cpu import extension, packing
from samedraw.kernels.cpu.layers import (
    attention,
    embed,
    gated_matmul,
    logits,
    matmul,
    rms_norm,
    rope_and_cache,
    variant,
)
from samedraw.kernels.layer_types import Weight

__all__ = [
    "attention",
    "embed",
    "gated_matmul",
    "logits",
    "matmul",
    "pack",
    "pack_gated",
    "rms_norm",
    "rope_and_cache",
    "variant",
]

_LEAST_ROUNDED = 1 << 18  # fewer weights are read in about the time of a call, so rounding them would gain nothing


def pack(weight: Tensor) -> Weight:
    return packing.pack_int8(weight) if _rounding_pays(weight) else packing.pack(weight)


def pack_gated(gate: Tensor, up: Tensor) -> Weight:
    return packing.pack_int8(gate, up) if _rounding_pays(gate) else packing.pack_gated(gate, up)


def _rounding_pays(matrix: Tensor) -> bool:
    """The portable build takes longer to widen int8 than to read 16 bits."""
    return matrix.numel() >= _LEAST_ROUNDED and extension.native.BUILD != "portable"
