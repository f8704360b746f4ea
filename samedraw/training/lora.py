"""A PEFT model's active LoRA, in the sampler's arithmetic and with gradients."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from samedraw.kernels.adapter_types import LowRank
from samedraw.kernels.backends import adapter_kernels, layer_kernels
from samedraw.training.autograd import differentiable
from samedraw.training.layers import product_derivative
from samedraw.workers.adapter import Factors
from samedraw.workers.models.adapters.peft_format import check_config
from samedraw.workers.models.formats.matrices import PackedMatrix


def active_factors(model: Any) -> dict[str, Factors]:
    """By module. There are none under PEFT's `disable_adapter`, as for a reference policy."""
    if not (configs := getattr(model, "peft_config", None)):
        return {}
    for config in configs.values():
        check_config(config.to_dict())
    found = {}
    for name, layer in model.named_modules():
        if "lora_A" not in layer._modules:  # hasattr is slow to fail on a module
            continue
        if layer.merged:
            raise ValueError("the adapter is merged into the model, and the sampler's never is: unmerge it")
        if len(layer.active_adapters) > 1:
            raise ValueError(f"the sampler takes one adapter, but {' and '.join(layer.active_adapters)} are active")
        for adapter in () if layer.disable_adapters else layer.active_adapters:
            if adapter in layer.lora_embedding_A:
                raise ValueError(f"the sampler takes no adapter on {name}")
            if adapter in layer.lora_A:
                a, b = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
                found[name] = Factors(a, b, layer.scaling[adapter])
    return found


@dataclass(frozen=True, slots=True)
class AdaptedLines(PackedMatrix):
    """The product and its adapter are one step of the graph, since a small pass is bound by the host."""

    lora: Factors
    tiles: Tensor

    def multiply(
        self, x: Tensor, bias: Tensor | None = None, residual: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        lora, weight, kernels = self.lora, self.weight.data, layer_kernels(x.device)
        a, b = _rounded(lora.a, x.dtype), _rounded(lora.b.T, x.dtype)

        def forward() -> Tensor:
            factors = _low_rank(a[None], b[None], lora.scale)
            product = kernels.matmul(x, kernels.pack(weight), bias, None, scale)
            return adapter_kernels(x.device).add(product, x, factors, self.tiles, residual, scale)

        derivative = partial(_lines_derivative, a, b, lora.scale, scale)
        return differentiable(forward, derivative, x, weight, bias, residual, lora.a, lora.b)


@dataclass(frozen=True, slots=True)
class AdaptedHeads:
    """Row i takes head i % heads of a [heads, rank, inputs] and b [heads, rank, outputs]."""

    a: Tensor
    b: Tensor
    scale: float
    tiles: Tensor

    def add(self, product: Tensor, x: Tensor) -> Tensor:
        """Over `product`, which its own derivative has no use for."""
        a, b = _rounded(self.a, x.dtype), _rounded(self.b, x.dtype)
        return differentiable(
            lambda: adapter_kernels(x.device).add(product.detach(), x, _low_rank(a, b, self.scale), self.tiles),
            partial(_heads_derivative, a, b, self.scale),
            *(x, self.a, self.b, product),
        )


def _rounded(factor: Tensor, dtype: torch.dtype) -> Tensor:
    return factor.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)


def _low_rank(a: Tensor, b: Tensor, scale: float) -> LowRank:
    heads, rank, outputs = b.shape
    return LowRank(a[:, None], b, *_ranks_and_scales(heads, rank, scale, a.device), (outputs,))


@lru_cache(maxsize=64)
def _ranks_and_scales(heads: int, rank: int, scale: float, device: torch.device) -> tuple[Tensor, Tensor]:
    column = partial(torch.full, (heads, 1), device=device)
    return column(rank, dtype=torch.int32), column(scale, dtype=torch.float32)


def _lines_derivative(
    a: Tensor, b: Tensor, own_scale: float, scale: float, grad: Tensor, wanted: Sequence[bool], x: Tensor, *rest: Any
) -> Sequence[Tensor | None]:
    for_x, *for_product = product_derivative(scale, grad, wanted, x, *rest)
    for_shrunk = (grad @ b.T).mul_(own_scale * scale)
    return (
        None if for_x is None else for_x.addmm_(for_shrunk, a),
        *for_product,
        for_shrunk.T @ x if wanted[4] else None,
        grad.T @ (x @ a.T).mul_(own_scale * scale) if wanted[5] else None,
    )


def _heads_derivative(
    a: Tensor, b: Tensor, scale: float, grad: Tensor, wanted: Sequence[bool], x: Tensor, *_: Tensor
) -> Sequence[Tensor | None]:
    by_head, x = (each.unflatten(0, (-1, len(a))).transpose(0, 1) for each in (grad, x))
    for_shrunk = (by_head @ b.mT).mul_(scale)
    return (
        (for_shrunk @ a).transpose(0, 1).flatten(0, 1) if wanted[0] else None,
        for_shrunk.mT @ x if wanted[1] else None,
        (x @ a.mT).mul_(scale).mT @ by_head if wanted[2] else None,
        grad if wanted[3] else None,
    )
