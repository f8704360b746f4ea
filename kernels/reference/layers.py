"""The layer kernels in plain torch: the meaning of `LayerKernels`, without its promise about bits."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from samedraw.kernels.layer_types import PAGE_TOKENS, Activation, HeadNorms, LayerCache, Rows, Weight
from samedraw.kernels.quantised import FP8_LARGEST, Quantised
from samedraw.kernels.reference.quantised import decode

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
}


def variant() -> str:
    return "reference"


def pack(weight: Tensor) -> Weight:
    return Weight(weight, *weight.shape)


def pack_gated(gate: Tensor, up: Tensor) -> Weight:
    return Weight(torch.cat([gate, up]), *gate.shape)


def pack_quantised(matrix: Quantised, dtype: torch.dtype, up: Quantised | None = None) -> Weight:
    return pack(decode(matrix)) if up is None else pack_gated(decode(matrix), decode(up))


def embed(token_ids: Tensor, table: Weight) -> Tensor:
    return table.data[token_ids].float()


def matmul(
    x: Tensor, weight: Weight, bias: Tensor | None = None, residual: Tensor | None = None, scale: float = 1.0
) -> Tensor:
    product = (functional.linear(x.float(), weight.data.float(), bias) * scale).to(x.dtype)
    return product if residual is None else product + residual


def gated_matmul(x: Tensor, weight: Weight, activation: Activation) -> Tensor:
    gates, ups = matmul(x, weight).chunk(2, dim=1)
    return gate(gates, ups, activation)


def logits(x: Tensor, weight: Weight, soft_cap: float | None = None, scale: float = 1.0) -> Tensor:
    product = matmul(x.float(), weight, scale=scale)
    return product if soft_cap is None else soft_cap * torch.tanh(product / soft_cap)


def gate(gates: Tensor, ups: Tensor, activation: Activation) -> Tensor:
    return (_ACTIVATIONS[activation](gates.float()) * ups).to(gates.dtype)


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None, scale: Tensor | None = None
) -> Tensor:
    normed = functional.rms_norm(x.float(), weight.shape, weight, eps)
    return ((normed if residual is None else normed + residual) * (1.0 if scale is None else scale)).to(x.dtype)


def rope_and_cache(
    qkv: Tensor,
    rotations: Tensor,
    cache: LayerCache,
    rows: Rows,
    norms: HeadNorms | None = None,
    query_scales: Tensor | None = None,
) -> Tensor:
    heads = qkv.float().unflatten(1, (-1, cache.head_size))
    queries, keys, values = heads.split([heads.shape[1] - 2 * cache.kv_heads, cache.kv_heads, cache.kv_heads], dim=1)
    if norms is not None:
        queries, keys = rms_norm(queries, norms.query, norms.eps), rms_norm(keys, norms.key, norms.eps)
        if norms.value is not None:
            values = rms_norm(values, norms.value, norms.eps)
    cos, sin = rotations[rows.positions, None].tensor_split(2, dim=2)

    def rotate(x: Tensor) -> Tensor:
        low, high, rest = x.tensor_split([cos.shape[2], 2 * cos.shape[2]], dim=2)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=2)

    pages, offsets = rows.cells // PAGE_TOKENS, rows.cells % PAGE_TOKENS
    key_scale, value_scale = cache.read_scales()
    _by_token(cache.keys)[pages, :, offsets] = as_cached(rotate(keys), key_scale, cache.keys.dtype)
    _by_token(cache.values)[pages, :, offsets] = as_cached(values, value_scale, cache.values.dtype)
    scales = 1.0 if query_scales is None else query_scales[rows.positions, None, None]
    return (rotate(queries) * scales).to(qkv.dtype)


def attention(
    queries: Tensor,
    cache: LayerCache,
    rows: Rows,
    scale: float,
    window: int = 0,
    first_key: int = 0,
    sinks: Tensor | None = None,
) -> Tensor:
    grouped = queries.float().unflatten(1, (cache.kv_heads, -1))
    result, (key_scale, value_scale) = torch.empty_like(grouped), cache.read_scales()
    places = zip(rows.slots.tolist(), rows.positions.tolist(), rows.horizons.tolist(), strict=True)
    for row, (slot, position, horizon) in enumerate(places):
        first = max(first_key, position - window + 1) if window else first_key
        seen = torch.arange(first, max(first, horizon + 1), device=queries.device)
        pages, offsets = rows.page_table[slot, seen // PAGE_TOKENS], seen % PAGE_TOKENS
        keys, values = (_by_token(stored)[pages, :, offsets].float() for stored in (cache.keys, cache.values))
        scores = torch.einsum("hgd,thd->hgt", grouped[row], keys) * scale * key_scale
        if sinks is not None:
            scores = torch.cat([scores, sinks.view(cache.kv_heads, -1, 1)], dim=2)
        weights = scores.softmax(dim=2)[:, :, : len(seen)]
        result[row] = torch.einsum("hgt,thd->hgd", weights, values) * value_scale
    return result.flatten(1).to(queries.dtype)


def as_cached(x: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    return ((x / scale).clamp(-FP8_LARGEST, FP8_LARGEST) if dtype == torch.float8_e4m3fn else x).to(dtype)


def _by_token(stored: Tensor) -> Tensor:
    return stored.unflatten(2, (PAGE_TOKENS, -1))
