"""The second, narrow input that Gemma's E series gives each layer, made from the token alone."""

from dataclasses import dataclass

from torch import Tensor

from samedraw.kernels.layer_types import Activation
from samedraw.workers.models.loader import Loader
from samedraw.workers.models.modules import Linear, Norm, NormSpec, TokenTable


@dataclass(frozen=True, slots=True)
class PerLayerInputsSpec:
    hidden_size: int
    width: int
    layers: int
    table_rows: int
    norm: NormSpec
    activation: Activation

    @property
    def parameters(self) -> int:
        return self.layers * self.width * (self.table_rows + 3 * self.hidden_size)


class PerLayerInputs:
    def __init__(self, loader: Loader, body: str, spec: PerLayerInputsSpec, vocab_size: int) -> None:
        self._spec, joined = spec, spec.layers * spec.width
        self._table = TokenTable(loader, f"{body}embed_tokens_per_layer", spec.table_rows, joined, vocab_size)
        self._projection = Linear(loader, f"{body}per_layer_model_projection", joined, spec.hidden_size)
        self._norm = Norm(loader, f"{body}per_layer_projection_norm", spec.norm, spec.width)
        self._sum_scale = self._norm.weight.new_full([1], 2**-0.5)

    def __call__(self, token_ids: Tensor, embedded: Tensor) -> tuple[Tensor, ...]:
        """One for each layer."""
        spec = self._spec
        projected = self._projection(embedded, scale=spec.hidden_size**-0.5).view(-1, spec.width)
        looked_up = (self._table.embed(token_ids) * spec.width**0.5).view(-1, spec.width)
        return self._norm(projected, looked_up, self._sum_scale).view(-1, spec.layers, spec.width).unbind(1)


class OwnInputGate:
    """Lets a layer's own input into the residual stream."""

    def __init__(self, loader: Loader, layer: str, spec: PerLayerInputsSpec) -> None:
        self._kernels, self._activation = loader.kernels, spec.activation
        self._gate = Linear(loader, f"{layer}.per_layer_input_gate", spec.width, spec.hidden_size)
        self._projection = Linear(loader, f"{layer}.per_layer_projection", spec.hidden_size, spec.width)
        self._norm = Norm(loader, f"{layer}.post_per_layer_input_norm", spec.norm, spec.hidden_size)

    def __call__(self, x: Tensor, own_input: Tensor, scale: Tensor | None) -> Tensor:
        return self._norm(self._projection(self._kernels.gate(self._gate(x), own_input, self._activation)), x, scale)
