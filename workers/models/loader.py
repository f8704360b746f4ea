"""Reads one rank's share of the tensors and puts them in the kernels' form."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from samedraw.kernels.backends import draft_layer_kernels, layer_kernels
from samedraw.kernels.layer_types import LayerKernels
from samedraw.workers.models.rope import Rope
from samedraw.workers.models.weights import WeightSource
from samedraw.workers.parallel import Shard


@dataclass(frozen=True, slots=True)
class Loader:
    source: WeightSource
    device: torch.device
    dtype: torch.dtype
    shard: Shard
    max_positions: int
    drafts: bool = False
    _rotations: dict[Rope, Tensor] = field(default_factory=dict)

    @property
    def kernels(self) -> LayerKernels:
        return draft_layer_kernels(self.device) if self.drafts else layer_kernels(self.device)

    def matrix(self, name: str, shape: tuple[int, int], lines: range | None = None) -> Tensor:
        stored = self.source.read(name, shape, range(shape[0]) if lines is None else lines)
        # The CPU kernels widen as they read, so 16-bit weights lose nothing by staying as they are.
        keep = self.device.type == "cpu" and self.dtype == torch.float32 and stored.element_size() == 2
        is_slice = self.device.type != "cpu" and len(stored) < shape[0]  # it would keep the whole tensor alive
        return stored.to(self.device, stored.dtype if keep else self.dtype, copy=is_slice)

    def vector(self, name: str, size: int, lines: range | None = None) -> Tensor:
        stored = self.source.read(name, (size,), range(size) if lines is None else lines)
        return stored.to(self.device, torch.float32, copy=True)

    def rotations(self, rope: Rope) -> Tensor:
        if rope not in self._rotations:
            self._rotations[rope] = rope.table(self.max_positions).to(self.device)
        return self._rotations[rope]
