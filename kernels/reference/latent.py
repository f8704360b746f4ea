"""The kernels for latent attention in plain torch: the meaning of `LatentKernels`, without its promise about bits."""

import torch
from torch import Tensor
from torch.nn import functional

from samedraw.kernels.latent_types import Preparation
from samedraw.kernels.layer_types import PAGE_TOKENS, LayerCache, Rows
from samedraw.kernels.reference.layers import as_cached


def prepare(x: Tensor, size: int, how: Preparation, rows: Rows) -> Tensor:
    heads = x.float().unflatten(1, (-1, size)).clone()
    if how.bias is not None:
        heads = functional.layer_norm(heads, [size], how.weight, how.bias, how.eps)
    elif how.weight is not None:
        heads = functional.rms_norm(heads, [size], how.weight, how.eps)
    if how.rotations is not None:
        cos, sin = how.rotations[rows.positions, None].chunk(2, dim=2)
        start = heads[:, :, : how.rotations.shape[1]]
        low, high = (start[:, :, ::2], start[:, :, 1::2]) if how.interleaved else start.chunk(2, dim=2)
        low[:], high[:] = low * cos - high * sin, high * cos + low * sin
    return heads.to(x.dtype)


def store(x: Tensor, how: Preparation, rows: Rows, table: Tensor) -> None:
    table.view(-1, x.shape[1])[rows.cells] = as_cached(
        prepare(x.float(), x.shape[1], how, rows)[:, 0], 1.0, table.dtype
    )


def pick(queries: Tensor, weights: Tensor, table: Tensor, rows: Rows, count: int, first_key: int) -> Tensor:
    picks = rows.slots.new_zeros(len(queries), count)
    for row, horizon in enumerate(rows.horizons.tolist()):
        seen = torch.arange(first_key, max(first_key, horizon + 1), device=table.device)
        scores = weights[row].float() @ (queries[row].float() @ _read(table, rows, row, seen).T).relu()
        best = torch.where(scores.isnan(), -torch.inf, scores).argsort(descending=True, stable=True)[:count]
        picks[row, : len(best)] = seen[best].sort().values
    return picks


def attention(
    absorbed: Tensor,
    rotated: Tensor,
    cache: LayerCache,
    rows: Rows,
    scale: float,
    first_key: int = 0,
    picks: Tensor | None = None,
) -> Tensor:
    result = torch.empty_like(absorbed)
    for row, horizon in enumerate(rows.horizons.tolist()):
        seen = torch.arange(first_key, max(first_key, horizon + 1), device=absorbed.device)
        seen = seen if picks is None else picks[row, : len(seen)]
        latents, keys = (_read(table, rows, row, seen) for table in (cache.keys, cache.values))
        latents = latents * cache.read_scales()[0]
        scores = absorbed[row].float() @ latents.T + rotated[row].float() @ keys.T
        result[row] = (scores * scale).softmax(dim=1) @ latents
    return result


def _read(table: Tensor, rows: Rows, row: int, positions: Tensor) -> Tensor:
    pages = rows.page_table[rows.slots[row], positions // PAGE_TOKENS]
    return table.view(len(table), PAGE_TOKENS, -1)[pages, positions % PAGE_TOKENS].float()
