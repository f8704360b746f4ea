"""`LayerKernels` on the CPU. Shapes and dtypes are checked here, and indices in C, before memory is touched.

A small model makes hundreds of these calls in a few milliseconds, so each does as little Python as it safely can.
"""

import torch
from torch import Tensor, float32, int32

from samedraw.kernels.cpu import extension
from samedraw.kernels.cpu.extension import address, strided_address
from samedraw.kernels.cpu.packing import cache_format_code, pack, pack_gated, pack_quantised, packed_fields
from samedraw.kernels.cpu.replay import launch
from samedraw.kernels.layer_types import PAGE_TOKENS, Activation, HeadNorms, LayerCache, Rows, Weight

__all__ = [
    "attention",
    "embed",
    "gate",
    "gated_matmul",
    "logits",
    "matmul",
    "pack",
    "pack_gated",
    "pack_quantised",
    "rms_norm",
    "rope_and_cache",
    "variant",
]

_VERSION = 2  # raise it with any change that can move a bit

# The enum Epilogue in native/activation.h.
_LINEAR, _SOFT_CAP = 0, 1
_ACTIVATIONS = {"silu": 2, "gelu_tanh": 3, "sigmoid": 4}


def variant() -> str:
    return f"cpu-layers-{_VERSION}-{extension.arithmetic()}"


def embed(token_ids: Tensor, table: Weight) -> Tensor:
    count = token_ids.numel()
    out = torch.empty(count, table.inputs, dtype=float32, device="cpu")
    launch(
        extension.native.embed,
        *packed_fields(table, gated=False),
        address(token_ids, int32, count),
        out.data_ptr(),
        count,
    )
    return out


def matmul(
    x: Tensor, weight: Weight, bias: Tensor | None = None, residual: Tensor | None = None, scale: float = 1.0
) -> Tensor:
    return _multiply(x, weight, _LINEAR, bias, residual, 0.0, scale)


def gated_matmul(x: Tensor, weight: Weight, activation: Activation) -> Tensor:
    return _multiply(x, weight, _ACTIVATIONS[activation], None, None, 0.0, 1.0)


def logits(x: Tensor, weight: Weight, soft_cap: float | None = None, scale: float = 1.0) -> Tensor:
    return _multiply(x, weight, _LINEAR if soft_cap is None else _SOFT_CAP, None, None, soft_cap or 0.0, scale)


def gate(gates: Tensor, ups: Tensor, activation: Activation) -> Tensor:
    count, width = gates.shape
    out = torch.empty_like(gates)
    launch(
        extension.native.gate,
        address(gates, float32, count, width),
        *strided_address(ups, float32, count, width),
        out.data_ptr(),
        count,
        width,
        _ACTIVATIONS[activation],
    )
    return out


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None, scale: Tensor | None = None
) -> Tensor:
    count, width = x.shape
    out = torch.empty_like(x)
    added = (None, 0) if residual is None else strided_address(residual, float32, count, width)
    launch(
        extension.native.rms_norm,
        address(x, float32, count, width),
        address(weight, float32, width),
        *added,
        out.data_ptr(),
        count,
        width,
        eps,
        1.0 if scale is None else scale.item(),
    )
    return out


def rope_and_cache(
    qkv: Tensor,
    rotations: Tensor,
    cache: LayerCache,
    rows: Rows,
    norms: HeadNorms | None = None,
    query_scales: Tensor | None = None,
) -> Tensor:
    count, width = qkv.shape
    stored = _cache(cache)
    kv_heads, size = stored[-2:]
    heads = max(width // size - 2 * kv_heads, 0)
    rotation_count, rotated = rotations.shape
    queries = qkv.new_empty(count, heads, size)
    launch(
        extension.native.rope_and_cache,
        *stored,
        address(qkv, float32, count, (heads + 2 * kv_heads) * size),
        address(rotations, float32, rotation_count, rotated),
        None if query_scales is None else address(query_scales, float32, rotation_count),
        address(rows.positions, int32, count),
        address(rows.cells, int32, count),
        queries.data_ptr(),
        count,
        heads,
        rotation_count,
        rotated,
        *_head_norms(norms, size),
    )
    return queries


def attention(
    queries: Tensor,
    cache: LayerCache,
    rows: Rows,
    scale: float,
    window: int = 0,
    first_key: int = 0,
    sinks: Tensor | None = None,
) -> Tensor:
    count, heads, size = queries.shape
    stored = _cache(cache)
    table_shape = rows.page_table.shape
    out = queries.new_empty(count, heads * size)
    launch(
        extension.native.attention,
        *stored,
        address(queries, float32, count, heads, stored[-1]),
        None if sinks is None else address(sinks, float32, heads),
        out.data_ptr(),
        address(rows.slots, int32, count),
        address(rows.positions, int32, count),
        address(rows.horizons, int32, count),
        *strided_address(rows.page_table, int32, *table_shape),
        *table_shape,
        count,
        heads,
        window,
        first_key,
        scale,
    )
    return out


def _multiply(
    x: Tensor,
    weight: Weight,
    epilogue: int,
    bias: Tensor | None,
    residual: Tensor | None,
    soft_cap: float,
    scale: float,
) -> Tensor:
    count, outputs = x.shape[0], weight.outputs
    out = x.new_empty(count, outputs)
    launch(
        extension.native.matmul,
        *packed_fields(weight, gated=epilogue > _SOFT_CAP),
        address(x, float32, count, weight.inputs),
        out.data_ptr(),
        count,
        epilogue,
        None if bias is None else address(bias, float32, outputs),
        *((None, 0) if residual is None else strided_address(residual, float32, count, outputs)),
        soft_cap,
        scale,
    )
    return out


def _cache(cache: LayerCache) -> tuple[float, float, int, int, int, int, int, int]:
    """The fields of the C struct Cache."""
    dtype = cache.keys.dtype
    pages, kv_heads, page_size = cache.keys.shape
    size = page_size // PAGE_TOKENS
    keys = address(cache.keys, dtype, pages, kv_heads, PAGE_TOKENS * size)
    values = address(cache.values, dtype, pages, kv_heads, page_size)
    key_scale, value_scale = cache.read_scales()
    return key_scale, value_scale, keys, values, cache_format_code(dtype), pages, kv_heads, size


def _head_norms(norms: HeadNorms | None, size: int) -> tuple[int | None, int | None, int | None, float]:
    if norms is None:
        return None, None, None, 0.0
    value = None if norms.value is None else address(norms.value, float32, size)
    return address(norms.query, float32, size), address(norms.key, float32, size), value, norms.eps
