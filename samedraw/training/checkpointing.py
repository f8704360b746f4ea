"""Gradient checkpointing: a layer keeps only its inputs, and runs again in the backward pass."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from samedraw.kernels.layer_types import Rows
from samedraw.workers.models.architecture import Architecture, BlockSpec, Layer


def asks_for_checkpointing(model: torch.nn.Module) -> bool:
    """As transformers' own layers decide."""
    asks = (module.training and vars(module).get("gradient_checkpointing") for module in model.modules())
    return torch.is_grad_enabled() and any(asks)


def checkpointed(architecture: Architecture) -> Architecture:
    layers = (replace(layer, block=_RecomputedBlock(layer.block)) for layer in architecture.layers)
    return replace(architecture, layers=tuple(layers))


@dataclass(frozen=True, slots=True)
class _RecomputedBlock:
    block: BlockSpec

    def build(self, *arguments: Any) -> Layer:
        return _RecomputedLayer(self.block.build(*arguments))


class _RecomputedLayer:
    def __init__(self, layer: Layer) -> None:
        self._layer, self.mixer, self.mixer_norm = layer, layer.mixer, layer.mixer_norm

    def __call__(self, normed: Tensor, x: Tensor, rows: Rows, own_input: Tensor | None = None) -> Tensor:
        return checkpoint(self._layer, normed, x, rows, own_input, use_reentrant=False)
