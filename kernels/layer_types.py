"""The arguments that every backend's layer kernels share, and the interface that they implement."""

from dataclasses import dataclass
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from samedraw.kernels.quantised import Quantised

PAGE_TOKENS = 16

Activation = Literal["silu", "gelu_tanh", "sigmoid"]


@dataclass(frozen=True, slots=True)
class Weight:
    """An [outputs, inputs] matrix in its backend's own layout. A gated pair counts each output once."""

    data: Tensor
    outputs: int
    inputs: int


@dataclass(frozen=True, slots=True)
class LayerCache:
    """One layer's keys and values: each [pages, kv heads, PAGE_TOKENS * head size], laid out as the backend likes."""

    keys: Tensor
    values: Tensor
    scales: Tensor | None = None  # fp32 [2], of keys and of values: FP8 holds each number over its scale, clamped

    def read_scales(self) -> list[float]:
        """Not for a GPU kernel: a graph would keep them through an update of the weights."""
        return [1.0, 1.0] if self.scales is None else self.scales.tolist()

    @property
    def kv_heads(self) -> int:
        return self.keys.shape[1]

    @property
    def head_size(self) -> int:
        return self.keys.shape[2] // PAGE_TOKENS


@dataclass(frozen=True, slots=True)
class Rows:
    """Where the rows of a ragged batch belong. All int32. A sequence's rows are adjacent and ascend."""

    slots: Tensor  # [rows], each row's line of the page table
    positions: Tensor  # [rows]
    horizons: Tensor  # [rows], the last position a row attends to: its own, unless attention is bidirectional
    cells: Tensor  # [rows], page * PAGE_TOKENS + offset, where the row's key and value go
    page_table: Tensor  # [slots, pages a sequence]
    schedule: Any = None  # the GPU's division of attention into work items
    window_ends: Tensor | None = None  # [rows], for a layer to attend with in place of the positions
    sliding: "Rows | None" = None  # the same rows in the pages of the layers that keep only a window
    runs: Any = None  # for recurrent layers, from their kernels' `begin_pass`
    routings: list[Any] | None = None  # each layer with experts adds its `Routing`


@dataclass(frozen=True, slots=True)
class HeadNorms:
    """RMS norms over each head, before RoPE. Weights are fp32 [head size]."""

    query: Tensor
    key: Tensor
    eps: float
    value: Tensor | None = None


class LayerKernels(Protocol):
    """A row's result has the same bits in any batch, and an output column's in any shard of a weight.

    Activations are contiguous [rows, width]: fp32 on a CPU, the weights' dtype on a GPU. `rows` may be 0.
    """

    def variant(self) -> str:
        """Names everything about these kernels that can move a bit. It goes into the fingerprint."""

    def pack(self, weight: Tensor) -> Weight:
        """Take a bf16, fp16 or fp32 [outputs, inputs] matrix. The result keeps its dtype and device."""

    def pack_gated(self, gate: Tensor, up: Tensor) -> Weight: ...

    def pack_quantised(self, matrix: Quantised, dtype: torch.dtype, up: Quantised | None = None) -> Weight:
        """A matrix, or a gate and its up, for activations of `dtype`. Only int8 with a scale a line can embed."""

    def embed(self, token_ids: Tensor, table: Weight) -> Tensor:
        """Rows of a packed table, so that a tied head needs no second copy. token_ids: int32 [rows]."""

    def matmul(
        self, x: Tensor, weight: Weight, bias: Tensor | None = None, residual: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        """(x @ weight.T + bias) * scale + residual. bias: fp32 [outputs]. residual may be a slice of columns."""

    def gated_matmul(self, x: Tensor, weight: Weight, activation: Activation) -> Tensor:
        """activation(x @ gate.T) * (x @ up.T)."""

    def logits(self, x: Tensor, weight: Weight, soft_cap: float | None = None, scale: float = 1.0) -> Tensor:
        """z = x @ weight.T * scale in fp32, or soft_cap * tanh(z / soft_cap). Rows may be strided."""

    def gate(self, gates: Tensor, ups: Tensor, activation: Activation) -> Tensor:
        """activation(gates) * ups. `ups` may be a slice of columns."""

    def rms_norm(
        self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None, scale: Tensor | None = None
    ) -> Tensor:
        """(norm(x) * weight + residual) * scale. weight: fp32 [width]. scale: fp32 [1]."""

    def rope_and_cache(
        self,
        qkv: Tensor,
        rotations: Tensor,
        cache: LayerCache,
        rows: Rows,
        norms: HeadNorms | None = None,
        query_scales: Tensor | None = None,
    ) -> Tensor:
        """Rotate queries and keys, store keys and values, and return the queries as [rows, heads, head size].

        qkv: [rows, (heads + 2 * kv heads) * head size]; there may be no query heads, or no KV heads.
        rotations: fp32 [positions, r], cosines then sines. Element j pairs with j + r / 2; those from r on stay.
        query_scales: fp32 [positions].
        """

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
        """Grouped-query attention, as [rows, heads * head size].

        A row sees cached positions from max(first_key, position - window + 1) to its horizon; window 0 has
        no limit. Whatever the cache holds elsewhere, NaN included, never touches it. With no key it gives zeros.
        sinks: fp32 [heads], one more logit in each softmax, which is not scaled and has no value.
        """


def allocate_cache(
    pages: int,
    kv_heads: int,
    head_size: int,
    dtype: torch.dtype,
    device: torch.device,
    scales: Tensor | None = None,
) -> LayerCache:
    keys, values = torch.empty(2, pages, kv_heads, PAGE_TOKENS * head_size, dtype=dtype, device=device)
    return LayerCache(keys, values, scales)
