"""Loads the best build of the C kernels that this processor runs, and checks the tensors that are handed to it."""

import platform
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor


def _load_builds() -> dict[str, ModuleType]:
    try:
        portable = import_module("samedraw.kernels.cpu._portable")
        runs = {"avx512": portable.runs_avx512(), "avx2": portable.runs_avx2(), "portable": True}
        return {name: import_module(f"samedraw.kernels.cpu._{name}") for name in runs if runs[name]}
    except ModuleNotFoundError as error:
        raise ImportError("samedraw's CPU kernels are not built: install the package with pip") from error


BUILDS = _load_builds()  # best first

# Wrappers look this up at each call, so that a test can swap it. Packed weights and caches belong to one build.
native = next(iter(BUILDS.values()))


def arithmetic() -> str:
    """The same for builds with the same bits. The portable one fuses multiply and add only on some architectures."""
    return f"portable-{platform.machine()}" if native.BUILD == "portable" else "avx"


def set_threads(count: int) -> None:
    """Run kernels on `count` threads, the caller included. The default is torch's count. No result depends on it."""
    if count < 1:
        raise ValueError(f"the thread count must be at least 1, got {count}")
    for build in BUILDS.values():
        build.set_threads(count)


def address(tensor: Tensor, dtype: torch.dtype, *shape: int) -> int:
    """Where a contiguous CPU tensor of just this dtype and shape starts. Hold the tensor while the address is used."""
    if tensor.dtype is dtype and tensor.shape == shape and tensor.is_cpu and tensor.is_contiguous():
        return tensor.data_ptr()
    raise _mismatch(tensor, dtype, shape, "contiguous")


def strided_address(tensor: Tensor, dtype: torch.dtype, *shape: int) -> tuple[int, int]:
    """As `address`, for a vector or matrix with any stride on its first axis. Also gives that stride, in elements."""
    if tensor.dtype is dtype and tensor.shape == shape and tensor.is_cpu:
        strides = tensor.stride()
        if len(shape) == 1 or strides[1] == 1 or shape[1] <= 1:
            return tensor.data_ptr(), strides[0]
    raise _mismatch(tensor, dtype, shape, "row-major")


def _mismatch(tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...], layout: str) -> ValueError:
    return ValueError(
        f"expected a {layout} {dtype} {list(shape)} on the CPU, "
        f"got {tensor.dtype} {list(tensor.shape)} with strides {list(tensor.stride())} on {tensor.device}"
    )


set_threads(torch.get_num_threads())
