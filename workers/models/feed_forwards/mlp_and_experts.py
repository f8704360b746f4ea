"""Gemma 4's: an MLP beside a mixture of experts, each between norms of its own."""

from dataclasses import dataclass

from torch import Tensor

from samedraw.kernels.layer_types import Rows
from samedraw.workers.models.feed_forwards.experts import ExpertsSpec
from samedraw.workers.models.feed_forwards.mlp import MlpSpec
from samedraw.workers.models.loader import Loader
from samedraw.workers.models.modules import Norm, NormSpec


@dataclass(frozen=True, slots=True)
class MlpAndExpertsSpec:
    mlp: MlpSpec
    experts: ExpertsSpec
    norm: NormSpec

    @property
    def parameters(self) -> int:
        return self.mlp.parameters + self.experts.parameters

    @property
    def routed_parameters(self) -> int:
        return self.experts.routed_parameters

    @property
    def active_parameters(self) -> int:
        return self.mlp.parameters + self.experts.active_parameters

    def build(self, loader: Loader, layer: str) -> "MlpAndExperts":
        return MlpAndExperts(loader, layer, self)


class MlpAndExperts:
    def __init__(self, loader: Loader, layer: str, spec: MlpAndExpertsSpec) -> None:
        hidden, self._kernels, self._eps = spec.mlp.hidden_size, loader.kernels, spec.norm.eps

        def norm(side: str, suffix: str) -> Norm:
            return Norm(loader, f"{layer}.{side}_feedforward_layernorm{suffix}", spec.norm, hidden)

        self._mlp, self._experts = spec.mlp.build(loader, layer), spec.experts.build(loader, layer)
        self._before_mlp, self._after_mlp = norm("pre", ""), norm("post", "_1")
        self._before_experts, self._after_experts = norm("pre", "_2"), norm("post", "_2")
        self._router_scale = loader.vector(f"{layer}.router.scale", hidden) * hidden**-0.5

    def __call__(self, x: Tensor, rows: Rows, residual: Tensor | None, scale: float = 1.0) -> Tensor:
        """x is the residual stream itself, not yet normed."""
        assert residual is None and scale == 1
        dense = self._after_mlp(self._mlp(self._before_mlp(x), rows, None))
        routing = self._experts.route(self._kernels.rms_norm(x, self._router_scale, self._eps), rows)
        return self._after_experts(self._experts.mix(self._before_experts(x), routing), dense)
