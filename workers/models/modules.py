"""What every layer is made of. Each holds one rank's output columns, and returns whole activations."""

from copy import copy
from dataclasses import dataclass

import torch
from torch import Tensor

from samedraw.workers.models.formats.interface import whole
from samedraw.workers.models.loader import Loader


@dataclass(frozen=True, slots=True)
class NormSpec:
    eps: float
    offset: float = 0.0  # added to each stored weight


class Norm:
    def __init__(self, loader: Loader, name: str, spec: NormSpec, width: int) -> None:
        self._kernels, self._eps = loader.kernels, spec.eps
        self.weight = loader.vector(f"{name}.weight", width) + spec.offset

    def __call__(self, x: Tensor, residual: Tensor | None = None, scale: Tensor | None = None) -> Tensor:
        return self._kernels.rms_norm(x, self.weight, self._eps, residual, scale)


class Linear:
    def __init__(self, loader: Loader, name: str, outputs: int, inputs: int, bias: bool = False) -> None:
        self._shard, self._shares = loader.shard, loader.shard.columns(outputs)
        self._own = self._shares[loader.shard.rank]
        part = whole(name, outputs, inputs).within(self._own)
        self._matrix, self._bias = loader.matrix(part), loader.bias(part) if bias else None

    def __call__(self, x: Tensor, residual: Tensor | None = None, scale: float = 1.0) -> Tensor:
        if residual is not None and self._shard.size > 1:
            residual = residual[:, self._own.start : self._own.stop]
        return self._shard.gather(self._matrix.multiply(x, self._bias, residual, scale), self._shares)


class TokenTable:
    """An embedding, a head, or both when they are tied. Each rank holds a run of token ids."""

    def __init__(self, loader: Loader, name: str, tokens: int, width: int, at_least: int = 0) -> None:
        """A drafter's table may lack the target's last few ids, up to `at_least`. Any value will do for those."""
        self._shard, self._shares = loader.shard, loader.shard.columns(tokens)
        self._own, self._missing = self._shares[loader.shard.rank], max(at_least - tokens, 0)
        self._matrix = loader.matrices.table(whole(name, tokens, width).within(self._own))
        self._ends = torch.tensor([share.stop for share in self._shares], dtype=torch.int32, device=loader.device)

    def rounded_for_drafts(self, loader: Loader) -> "TokenTable":
        """A copy for a drafter that borrows the target's head."""
        table = copy(self)
        table._matrix = loader.matrices.rounded_for_drafts(self._matrix)
        return table

    def embed(self, token_ids: Tensor) -> Tensor:
        if self._missing:
            token_ids = token_ids.clamp(max=self._shares[-1].stop - 1)
        if self._shard.size == 1:
            return self._matrix.embed(token_ids)
        own_ids = (token_ids - self._own.start).clamp(0, len(self._own) - 1)
        candidates = self._shard.stack(self._matrix.embed(own_ids))
        owners = torch.bucketize(token_ids, self._ends, right=True)
        return candidates[owners, torch.arange(len(token_ids), device=token_ids.device)]

    def logits(self, x: Tensor, soft_cap: float | None = None, scale: float = 1.0) -> Tensor:
        logits = self._shard.gather(self._matrix.logits(x, soft_cap, scale), self._shares)
        return torch.nn.functional.pad(logits, (0, self._missing)) if self._missing else logits
