"""Rotary position tables."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from samedraw.workers.config import StartupError

# The other kinds change with the sequence's length, so a token's key would depend on when it was computed.
_SCALED_KINDS = ("linear", "llama3", "yarn", "proportional")
_POSITIONS_AT_ONCE = 4096  # angles are fp64, and all at once would take several times the table


@dataclass(frozen=True, slots=True)
class Rope:
    frequencies: tuple[float, ...]
    amplitude: float = 1.0

    def table(self, positions: int) -> Tensor:
        """fp32 [positions, head size]: cosines, then sines."""
        table = np.empty((positions, 2 * len(self.frequencies)), np.float32)
        for first in range(0, positions, _POSITIONS_AT_ONCE):
            angles = np.outer(np.arange(first, min(first + _POSITIONS_AT_ONCE, positions)), self.frequencies)
            table[first : first + len(angles)] = np.hstack([np.cos(angles), np.sin(angles)]) * self.amplitude
        return torch.from_numpy(table)


def read_rope(config: Any, layer_type: str, head_size: int) -> Rope:
    by_layer_type = layer_type in config.rope_parameters
    parameters = config.rope_parameters[layer_type] if by_layer_type else config.rope_parameters
    kind = parameters.get("rope_type", "default")
    if kind != "proportional" and parameters.get("partial_rotary_factor", 1.0) != 1.0:
        raise StartupError("RoPE over part of a head is not supported")
    if kind == "default":
        return Rope(tuple(parameters["rope_theta"] ** (-pair / head_size) for pair in range(0, head_size, 2)))
    if kind not in _SCALED_KINDS:
        raise StartupError(f"RoPE scaling {kind!r} is not supported: use one of {', '.join(_SCALED_KINDS)}")
    frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type if by_layer_type else None)
    if kind == "yarn" and parameters.get("attention_factor") is None:
        amplitude *= parameters.get("attn_factor", 1.0)  # vLLM's setting, which transformers ignores
    return Rope(tuple(frequencies.tolist()), amplitude)
