"""The ways that a mixer and a feed-forward are joined to the residual stream."""

from dataclasses import dataclass

from torch import Tensor

from samedraw.kernels.layer_types import Rows
from samedraw.workers.models.architecture import Layer, Sublayer
from samedraw.workers.models.loader import Loader
from samedraw.workers.models.modules import Norm, NormSpec
from samedraw.workers.models.per_layer_inputs import OwnInputGate, PerLayerInputsSpec


@dataclass(frozen=True, slots=True)
class PreNorm:
    """Llama's: a norm before each branch."""

    hidden_size: int
    norm: NormSpec
    branch_scale: float = 1.0

    def build(self, loader: Loader, layer: str, mixer: Sublayer, feed_forward: Sublayer) -> Layer:
        return _PreNormLayer(self, loader, layer, mixer, feed_forward)


class _PreNormLayer:
    def __init__(self, spec: PreNorm, loader: Loader, layer: str, mixer: Sublayer, feed_forward: Sublayer) -> None:
        self.mixer, self._feed_forward, self._scale = mixer, feed_forward, spec.branch_scale
        self.mixer_norm = Norm(loader, f"{layer}.input_layernorm", spec.norm, spec.hidden_size)
        self._feed_forward_norm = Norm(loader, f"{layer}.post_attention_layernorm", spec.norm, spec.hidden_size)

    def __call__(self, normed: Tensor, x: Tensor, rows: Rows, own_input: Tensor | None = None) -> Tensor:
        x = self.mixer(normed, rows, x, self._scale)
        return self._feed_forward(self._feed_forward_norm(x), rows, x, self._scale)


@dataclass(frozen=True, slots=True)
class Sandwich:
    """Gemma's: a norm before each branch, and another after it."""

    hidden_size: int
    norm: NormSpec
    has_scalar: bool = False  # a stored factor of the whole layer's output
    own_input: PerLayerInputsSpec | None = None
    norms_feed_forward: bool = True  # or that has norms of its own, and is given the stream

    def build(self, loader: Loader, layer: str, mixer: Sublayer, feed_forward: Sublayer) -> Layer:
        return _SandwichLayer(self, loader, layer, mixer, feed_forward)


class _SandwichLayer:
    def __init__(self, spec: Sandwich, loader: Loader, layer: str, mixer: Sublayer, feed_forward: Sublayer) -> None:
        def norm(kind: str) -> Norm:
            return Norm(loader, f"{layer}.{kind}_layernorm", spec.norm, spec.hidden_size)

        self.mixer, self.mixer_norm, self._after_mixer = mixer, norm("input"), norm("post_attention")
        self._feed_forward, self._after_feed_forward = feed_forward, norm("post_feedforward")
        self._feed_forward_norm = norm("pre_feedforward") if spec.norms_feed_forward else None
        self._scalar = loader.vector(f"{layer}.layer_scalar", 1) if spec.has_scalar else None
        self._gate = OwnInputGate(loader, layer, spec.own_input) if spec.own_input else None

    def __call__(self, normed: Tensor, x: Tensor, rows: Rows, own_input: Tensor | None = None) -> Tensor:
        x = self._after_mixer(self.mixer(normed, rows, None), x)
        branch = self._feed_forward(self._feed_forward_norm(x) if self._feed_forward_norm else x, rows, None)
        if self._gate is None or own_input is None:
            return self._after_feed_forward(branch, x, self._scalar)
        return self._gate(self._after_feed_forward(branch, x), own_input, self._scalar)
