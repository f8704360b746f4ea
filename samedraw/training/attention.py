"""RoPE and attention with gradients. A cache's layout is its backend's own, so one derivative spans the two kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import torch
from torch import Tensor
from torch.nn import functional

from samedraw.kernels.backends import layer_kernels
from samedraw.kernels.layer_types import HeadNorms, LayerCache, Rows
from samedraw.training.autograd import differentiable
from samedraw.training.padding import Padding


@dataclass(frozen=True, slots=True)
class _Rope:
    """What a layer does to its projections."""

    kv_heads: int
    head_size: int
    rotations: Tensor
    query_scales: Tensor | None
    eps: float

    def split(self, qkv: Tensor) -> Sequence[Tensor]:
        """From [sequences, positions, width] to three of [sequences, positions, heads, head size]."""
        heads = qkv.unflatten(2, (-1, self.head_size))
        return heads.split([heads.shape[2] - 2 * self.kv_heads, self.kv_heads, self.kv_heads], dim=2)

    def rotated(self, x: Tensor, norm: Tensor | None) -> Tensor:
        """In few operations, since a small pass is bound by their launches."""
        x, width = normed(x, norm, self.eps), self.rotations.shape[1]
        cos, sin = _by_column(self.rotations, x.shape[1], x.dtype)
        pairs, *rest = x.tensor_split([width], dim=3) if width < self.head_size else [x]
        turned = torch.addcmul(pairs * cos, pairs.roll(width // 2, dims=3), sin)
        return torch.cat([turned, *rest], dim=3) if rest else turned


@lru_cache(maxsize=4)
def _by_column(rotations: Tensor, positions: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """What multiplies each column, and what multiplies the other of its pair."""
    cos, sin = rotations[:positions, None].to(dtype).tensor_split(2, dim=2)
    return torch.cat([cos, cos], dim=2), torch.cat([-sin, sin], dim=2)


class DifferentiableAttention:
    """For one pass over whole sequences. A layer calls `attention` straight after its `rope_and_cache`."""

    def __init__(self, device: torch.device, padding: Padding, shares_keys: bool) -> None:
        """shares_keys: some layers read an earlier one's."""
        self._kernels, self._padding, self._shares_keys = layer_kernels(device), padding, shares_keys
        self._latest: tuple[_Rope, list[Tensor | None]] | None = None
        self._writers: dict[int, tuple[_Rope, list[Tensor | None]]] = {}  # by the id of their cache

    def rope_and_cache(
        self,
        qkv: Tensor,
        rotations: Tensor,
        cache: LayerCache,
        rows: Rows,
        norms: HeadNorms | None = None,
        query_scales: Tensor | None = None,
    ) -> Tensor:
        rope = _Rope(cache.kv_heads, cache.head_size, rotations, query_scales, norms.eps if norms else 0.0)
        self._latest = rope, [qkv, *((norms.query, norms.key, norms.value) if norms else [None] * 3)]
        if self._shares_keys and cache.kv_heads:
            self._writers.setdefault(id(cache), self._latest)
        return self._kernels.rope_and_cache(qkv.detach(), rotations, cache, rows, norms, query_scales)

    def attention(
        self,
        queries: Tensor,
        cache: LayerCache,
        rows: Rows,
        scale: float,
        window: int = 0,
        first_key: int = 0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        assert self._latest is not None and first_key == 0
        (rope, (qkv, query_norm, *key_norms)), self._latest = self._latest, None
        writer, written = None, None
        if not rope.kv_heads:
            writer, (written, _, *key_norms) = self._writers[id(cache)]
        optional = [] if sinks is None else [sinks]
        return differentiable(
            lambda: self._kernels.attention(queries, cache, rows, scale, window, first_key, *optional),
            self._padding.derivative_of(partial(_attend, rope, writer, scale, window), by_row=2),
            *(qkv, written, query_norm, *key_norms, sinks),
        )


def normed(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return x if weight is None else functional.rms_norm(x, weight.shape, weight.to(x.dtype), eps)


def _attend(
    rope: _Rope,
    writer: _Rope | None,
    scale: float,
    window: int,
    qkv: Tensor,
    written: Tensor | None,
    query_norm: Tensor | None,
    key_norm: Tensor | None,
    value_norm: Tensor | None,
    sinks: Tensor | None,
) -> Tensor:
    """`writer` and `written` are those of the earlier layer whose keys and values this one reads, if it does."""
    queries, keys, values = rope.split(qkv)
    if writer is not None and written is not None:
        _, keys, values = writer.split(written)
    queries, keys = rope.rotated(queries, query_norm), (writer or rope).rotated(keys, key_norm)
    if rope.query_scales is not None:
        queries = queries * rope.query_scales[: qkv.shape[1], None, None].to(qkv.dtype)
    values, group = normed(values, value_norm, rope.eps), queries.shape[2] // keys.shape[2]
    # Of torch's fused kernels only flash attention takes grouped heads everywhere, and it has these limits.
    if sinks is not None or window or qkv.element_size() != 2 or rope.head_size > 256:
        keys, values = (each[:, :, :, None].expand(-1, -1, -1, group, -1).flatten(2, 3) for each in (keys, values))
    if sinks is None:
        return _causal(queries, keys, values, scale, window, sink=False).flatten(2)
    # A sink is a key before the first, in a dimension of its own. Fused kernels take dimensions in eights.
    size = rope.head_size
    queries, keys, values = (functional.pad(each, (0, 8, 0, 0, 1, 0)) for each in (queries, keys, values))
    queries[..., size], keys[:, 0, :, size] = 1.0, sinks / scale
    return _causal(queries, keys, values, scale, window, sink=True)[:, 1:, :, :size].flatten(2)


def _causal(queries: Tensor, keys: Tensor, values: Tensor, scale: float, window: int, sink: bool) -> Tensor:
    positions, mask = queries.shape[1], None
    if 0 < window < positions:
        mask = queries.new_ones(positions, positions, dtype=torch.bool).tril_().triu_(1 - window)
        mask[:, 0] |= sink
    queries, keys, values = (each.transpose(1, 2) for each in (queries, keys, values))
    grouped = keys.shape[1] < queries.shape[1]
    mixed = functional.scaled_dot_product_attention(
        queries, keys, values, mask, is_causal=mask is None, scale=scale, enable_gqa=grouped
    )
    return mixed.transpose(1, 2)
