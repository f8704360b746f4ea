"""Llama, SmolLM2, Mistral and Ministral."""

from typing import Any

from samedraw.workers.models.architecture import Architecture, read_architecture, read_attention


def llama(config: Any) -> Architecture:
    return read_architecture(config, [read_attention(config, "full_attention")] * config.num_hidden_layers)


def mistral(config: Any) -> Architecture:
    every_layer = ["sliding_attention" if config.sliding_window else "full_attention"] * config.num_hidden_layers
    layer_types = getattr(config, "layer_types", None) or every_layer
    return read_architecture(config, [read_attention(config, layer_type) for layer_type in layer_types])
