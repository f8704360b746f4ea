"""The arguments that every backend's kernels for latent attention share, and the interface that they implement.

A *table* is one tensor of the cache, [pages, 1, PAGE_TOKENS * width], with a token's numbers side by side. A layer's
`LayerCache` has its latents as keys, and its rotated keys as values. Only keys may be in FP8.
"""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from samedraw.kernels.layer_types import LayerCache, Rows

VERSION = 1  # raise it with any change to a backend that can move a bit


@dataclass(frozen=True, slots=True)
class Preparation:
    """A norm over each head, and then RoPE on its start. Either may be absent. All tensors are fp32."""

    weight: Tensor | None = None
    bias: Tensor | None = None  # with it the norm is a LayerNorm, and without it an RMS norm
    eps: float = 0.0
    rotations: Tensor | None = None  # as for `rope_and_cache`
    interleaved: bool = True  # element 2j pairs with 2j + 1, and not j with j + r / 2


class LatentKernels(Protocol):
    """A head's result has the same bits in any batch and beside any other heads. Activations are `LayerKernels`'.

    A row may see the positions from `first_key` to its horizon, and nothing else in a table touches it.
    """

    def prepare(self, x: Tensor, size: int, how: Preparation, rows: Rows) -> Tensor:
        """From [rows, heads * size], which may be a slice of columns, to [rows, heads, size]."""

    def store(self, x: Tensor, how: Preparation, rows: Rows, table: Tensor) -> None:
        """Prepare one head a row, into the rows' cells. FP8 saturates."""

    def pick(self, queries: Tensor, weights: Tensor, table: Tensor, rows: Rows, count: int, first_key: int) -> Tensor:
        """The `count` positions with the best sum over heads of weight * relu(query . key), as int32 [rows, count].

        They ascend. Ties go to the earlier, and NaN comes last. Where a row sees fewer, the rest is undefined.
        queries: [rows, heads, width]. weights: [rows, heads], which may be a slice of columns.
        """

    def attention(
        self,
        absorbed: Tensor,
        rotated: Tensor,
        cache: LayerCache,
        rows: Rows,
        scale: float,
        first_key: int = 0,
        picks: Tensor | None = None,
    ) -> Tensor:
        """The mean latent under softmax(scale * (absorbed . latent + rotated . key)), shaped like `absorbed`.

        Both queries are [rows, heads, width]. With no position to see, it is zero. A latent is what its table holds,
        times the cache's first scale.
        """
