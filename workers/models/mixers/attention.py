"""Grouped-query attention over paged KV."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from samedraw.kernels.layer_types import HeadNorms, Rows
from samedraw.workers.models.formats.interface import Part, stacked, whole
from samedraw.workers.models.loader import Loader
from samedraw.workers.models.modules import Linear, Norm, NormSpec
from samedraw.workers.models.rope import Rope
from samedraw.workers.scheduling.caches import Paged


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    hidden_size: int
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: Rope
    window: int = 0  # 0: every earlier position
    qkv_bias: bool = False
    output_bias: bool = False
    head_norm: NormSpec | None = None  # over each query and key head
    value_norm: bool = False
    sinks: bool = False  # each head has a logit that no value goes with
    gated: bool = False  # below each head's query lie the lines of a sigmoid gate on its output
    projections: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")  # or one module that holds all three
    kv_layer: int | None = None  # it has no keys or values of its own, and reads that earlier layer's
    # The rest is for drafters' heads.
    inputs: int | None = None  # if not the hidden size
    first_key: int = 0
    takes_context: bool = False  # it also caches rows that have no query

    @property
    def cache(self) -> Paged:
        return Paged(self.window)

    @property
    def cached_numbers(self) -> int:
        return 2 * self.kv_heads * self.head_size if self.kv_layer is None else 0

    @property
    def parameters(self) -> int:
        return ((2 + self.gated) * self.heads * self.head_size + self.cached_numbers) * self.hidden_size

    def build(self, loader: Loader, layer: str) -> "Attention":
        return Attention(loader, layer, self)


class Attention:
    def __init__(self, loader: Loader, layer: str, spec: AttentionSpec) -> None:
        self._kernels, self._shard, self._spec = loader.kernels, loader.shard, spec
        name, size, layout = f"{layer}.self_attn", spec.head_size, loader.shard.heads(spec.heads, spec.kv_heads)
        self._shares = [_lines(heads, size) for heads, _ in layout]
        heads, kv_heads = layout[loader.shard.rank]
        owned = zip(_projections(name, spec), (heads, kv_heads, kv_heads), strict=True)
        parts = [part.within(_lines(own, size)) for part, own in owned]
        if spec.kv_layer is None:
            self._store = loader.kv_store(layer, spec.cache, len(heads), len(kv_heads), size, spec.sinks)
        else:
            self._store, parts = loader.stores[f"{layer.rpartition('.')[0]}.{spec.kv_layer}"], parts[:1]
        queries, gates = _queries_and_gates(parts[0], size) if spec.gated else (parts[:1], [])
        self._qkv = loader.matrix(*queries, *parts[1:])
        self._bias = loader.bias(*queries, *parts[1:]) if spec.qkv_bias else None
        self._gates = loader.matrix(*gates) if gates else None
        self._gate_bias = loader.bias(*gates) if gates and spec.qkv_bias else None
        if spec.takes_context:
            self._kv, self._kv_bias = loader.matrix(*parts[1:]), loader.bias(*parts[1:]) if spec.qkv_bias else None
        self._norms, self._rotations = _head_norms(loader, name, spec), loader.rotations(spec.rope)
        self._sinks = loader.vector(f"{name}.sinks", spec.heads, heads) if spec.sinks else None
        self._output = Linear(loader, f"{name}.o_proj", spec.hidden_size, spec.heads * size, spec.output_bias)

    def store(self, x: Tensor, rows: Rows) -> None:
        """Cache keys and values for rows that have no query."""
        self._rotate_and_cache(self._kv.multiply(x, self._kv_bias), rows)

    def __call__(self, x: Tensor, rows: Rows, residual: Tensor | None, scale: float = 1.0) -> Tensor:
        spec = self._spec
        if self._store.cache.window:
            assert rows.sliding is not None
            rows = rows.sliding
        queries = self._rotate_and_cache(self._qkv.multiply(x, self._bias), rows)
        if rows.window_ends is not None:
            rows = replace(rows, positions=rows.window_ends)
        mixed = self._kernels.attention(
            queries, self._store.tensors, rows, spec.scale, spec.window, spec.first_key, self._sinks
        )
        if self._gates is not None:
            mixed = self._kernels.gate(self._gates.multiply(x, self._gate_bias), mixed, "sigmoid")
        return self._output(self._shard.gather(mixed, self._shares), residual, scale)

    def _rotate_and_cache(self, qkv: Tensor, rows: Rows) -> Tensor:
        cache, (table, query_scales) = self._store.tensors, self._rotations
        if self._spec.kv_layer is not None:
            cache = replace(cache, keys=cache.keys[:, :0], values=cache.values[:, :0])
        return self._kernels.rope_and_cache(qkv, table, cache, rows, self._norms, query_scales)


def _projections(name: str, spec: AttentionSpec) -> list[Part]:
    inputs = spec.inputs or spec.hidden_size
    heights = [count * spec.head_size for count in (spec.heads, spec.kv_heads, spec.kv_heads)]
    if len(spec.projections) == 1:
        return stacked(f"{name}.{spec.projections[0]}", inputs, *heights)
    return [whole(f"{name}.{each}", height, inputs) for each, height in zip(spec.projections, heights, strict=True)]


def _queries_and_gates(queries: Part, head_size: int) -> tuple[list[Part], list[Part]]:
    """`queries` are the lines that there would be without gates."""
    both = stacked(queries.module, queries.inputs, *[head_size] * (2 * queries.outputs // head_size))
    own = both[2 * queries.lines.start // head_size : 2 * queries.lines.stop // head_size]
    return own[::2], own[1::2]


def _head_norms(loader: Loader, name: str, spec: AttentionSpec) -> HeadNorms | None:
    if spec.head_norm is None:
        return None
    query = Norm(loader, f"{name}.q_norm", spec.head_norm, spec.head_size).weight
    key = Norm(loader, f"{name}.k_norm", spec.head_norm, spec.head_size).weight if spec.kv_layer is None else query
    return HeadNorms(query, key, spec.head_norm.eps, torch.ones_like(key) if spec.value_norm else None)


def _lines(heads: range, head_size: int) -> range:
    return range(heads.start * head_size, heads.stop * head_size)
