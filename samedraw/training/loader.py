"""Builds the engine's layers over parameters, with kernels that have gradients."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samedraw.kernels.adapter_types import tile_rows
from samedraw.kernels.layer_types import Weight
from samedraw.training.experts import DifferentiableExperts, ExpertStack
from samedraw.training.latent import DifferentiableLatents
from samedraw.training.layers import DifferentiableLayers
from samedraw.training.lora import AdaptedHeads, AdaptedLines
from samedraw.training.parameters import Parameters
from samedraw.workers.adapter import Factors
from samedraw.workers.execution.transfer import upload
from samedraw.workers.models.formats.interface import GatedMatrix, Matrix, Part
from samedraw.workers.models.formats.matrices import Matrices, PackedMatrix, SeparateMatrices
from samedraw.workers.models.loader import Loader
from samedraw.workers.models.rope import Rope, Rotations

_tables = lru_cache(maxsize=8)(Rope.tables)


@dataclass(frozen=True, slots=True, kw_only=True)
class TrainingLoader(Loader):
    parameters: Parameters
    layers: DifferentiableLayers
    latents: DifferentiableLatents
    rows: int
    tiles: dict[int, Tensor] = field(default_factory=dict)  # an adapter's, by its heads

    @property
    def kernels(self) -> Any:
        return self.layers

    @property
    def expert_kernels(self) -> Any:
        return DifferentiableExperts(self.device)

    @property
    def latent_kernels(self) -> Any:
        return self.latents

    @property
    def matrices(self) -> "_ParameterMatrices":
        return _ParameterMatrices(self.parameters, self.device, self.dtype, self.layers)

    def matrix(self, *parts: Part) -> Matrix:
        """A column has the same bits whether or not its module is joined to others."""
        if not any(self.parameters.take_lora(part.module) for part in parts):
            return self.matrices.joined(parts)
        modules = [*map(self._module, _by_module(parts))]
        return modules[0] if len(modules) == 1 else SeparateMatrices(modules)

    def gated(self, gate: Part, up: Part) -> GatedMatrix:
        """Joining these would copy half of the model."""
        return SeparateMatrices([self._module([gate]), self._module([up])])

    def head_adapters(self, part: Part, key_size: int, value_size: int) -> list[Any]:
        if (found := self.parameters.take_lora(part.module)) is None:
            return []
        keys, values = found.b.unflatten(0, (-1, key_size + value_size)).mT.split([key_size, value_size], dim=2)
        shared, tiles = found.a.expand(len(keys), -1, -1), self._tiles(len(keys))
        return [AdaptedHeads(keys, shared, found.scale, tiles), AdaptedHeads(shared, values, found.scale, tiles)]

    def rotations(self, rope: Rope) -> Rotations:
        with torch.inference_mode(False):  # they outlive this pass
            return _tables(rope, 1 << self.max_positions.bit_length(), self.device)

    def _module(self, parts: Sequence[Part]) -> PackedMatrix:
        base = self.matrices.joined(parts)
        if (found := self.parameters.take_lora(parts[0].module)) is None:
            return base
        lora = Factors(found.a, _lines(found.b, parts), found.scale)
        return AdaptedLines(base.kernels, base.weight, base.is_dense, lora, self._tiles(1))

    def _tiles(self, heads: int) -> Tensor:
        if heads not in self.tiles:
            self.tiles[heads] = upload(tile_rows(np.arange(self.rows * heads) % heads, heads), self.device)
        return self.tiles[heads]


def _by_module(parts: Sequence[Part]) -> list[list[Part]]:
    return [[*own] for _, own in groupby(parts, lambda part: part.module)]


def _lines(matrix: Tensor, parts: Sequence[Part]) -> Tensor:
    if [part.lines for part in parts] == [range(len(matrix))]:
        return matrix
    lines = np.concatenate([np.arange(part.lines.start, part.lines.stop) for part in parts])
    return matrix.index_select(0, upload(lines, matrix.device))


class _ParameterMatrices(Matrices):
    def __init__(self, parameters: Parameters, device: torch.device, dtype: torch.dtype, layers: Any) -> None:
        super().__init__(parameters, device, dtype, drafts=False)
        self._parameters, self._kernels = parameters, layers

    def joined(self, parts: Sequence[Part]) -> PackedMatrix:
        matrices = [
            _lines(self._read_dense(own[0]._replace(lines=range(own[0].outputs))), own) for own in _by_module(parts)
        ]
        return self._pack(torch.cat(matrices) if len(matrices) > 1 else matrices[0])

    def experts(self, *factors: Sequence[Part]) -> Weight:
        """The whole stack: a slice for each expert would have a gradient as large as all of them."""
        first = factors[0][0]
        layer = re.split(r"(?<=\d)\.", first.module)[0]
        stack = self._parameters.stack(layer, "experts.gate_up_proj" if len(factors) == 2 else "experts.down_proj")
        outputs = len(stack) * first.outputs
        return ExpertStack(stack.to(self._dtype), outputs, first.inputs, self._parameters.interleaves_experts)
