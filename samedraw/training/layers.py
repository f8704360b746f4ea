"""`LayerKernels` with gradients. A `Weight` here holds the parameter itself, which is packed only for each use."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from samedraw.kernels.backends import layer_kernels
from samedraw.kernels.expert_types import ExpertActivation
from samedraw.kernels.layer_types import Activation, Weight
from samedraw.kernels.reference import layers as reference
from samedraw.training.attention import DifferentiableAttention, normed
from samedraw.training.autograd import derivative_of, differentiable, scaled


class DifferentiableLayers:
    def __init__(self, device: torch.device, attention: DifferentiableAttention) -> None:
        self._kernels = layer_kernels(device)
        self.rope_and_cache, self.attention = attention.rope_and_cache, attention.attention
        self.pack = reference.pack

    def embed(self, token_ids: Tensor, table: Weight) -> Tensor:
        return functional.embedding(token_ids, table.data).to(torch.float32 if token_ids.is_cpu else table.data.dtype)

    def matmul(
        self, x: Tensor, weight: Weight, bias: Tensor | None = None, residual: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        return differentiable(
            lambda: self._kernels.matmul(x, self._kernels.pack(weight.data), bias, residual, scale),
            partial(product_derivative, scale),
            *(x, weight.data, bias, residual),
        )

    def logits(self, x: Tensor, weight: Weight, soft_cap: float | None = None, scale: float = 1.0) -> Tensor:
        return differentiable(
            lambda: self._kernels.logits(x, self._kernels.pack(weight.data), soft_cap, scale),
            partial(_logits_derivative, soft_cap, scale),
            *(x, weight.data, None, None),
        )

    def gate(self, gates: Tensor, ups: Tensor, activation: Activation) -> Tensor:
        return differentiable(
            lambda: self._kernels.gate(gates, ups, activation), partial(gate_derivative, activation), gates, ups
        )

    def rms_norm(
        self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None, scale: Tensor | None = None
    ) -> Tensor:
        return differentiable(
            lambda: self._kernels.rms_norm(x, weight, eps, residual, scale),
            derivative_of(partial(_norm, eps)),
            *(x, weight, residual, scale),
        )


def gate_derivative(
    activation: ExpertActivation, grad: Tensor, wanted: Sequence[bool], gates: Tensor, ups: Tensor
) -> Sequence[Tensor | None]:
    if activation == "clamped_silu":
        return derivative_of(_clamped_silu)(grad, wanted, gates, ups)
    if activation == "sigmoid":
        return derivative_of(lambda gates, ups: gates.sigmoid() * ups)(grad, wanted, gates, ups)
    if activation == "silu":
        return torch.ops.aten.silu_backward(grad * ups, gates), functional.silu(gates).mul_(grad)
    active = functional.gelu(gates, approximate="tanh")
    return torch.ops.aten.gelu_backward(grad * ups, gates, approximate="tanh"), active.mul_(grad)


def _clamped_silu(gates: Tensor, ups: Tensor) -> Tensor:
    gates = gates.clamp(max=7)
    return gates * (1.702 * gates).sigmoid() * (ups.clamp(-7, 7) + 1)


def _norm(eps: float, x: Tensor, weight: Tensor, residual: Tensor | None, scale: Tensor | None) -> Tensor:
    total = normed(x, weight, eps) if residual is None else normed(x, weight, eps) + residual
    return total if scale is None else total * scale.to(total.dtype)


def product_derivative(
    scale: float, grad: Tensor, wanted: Sequence[bool], x: Tensor, weight: Tensor, *_: Tensor | None
) -> Sequence[Tensor | None]:
    """For x, the weight, the bias and the residual."""
    inner = scaled(grad, scale).to(x.dtype)
    return (
        inner @ weight.to(x.dtype) if wanted[0] else None,
        inner.T @ x if wanted[1] else None,
        inner.sum(dim=0, dtype=torch.float32) if wanted[2] else None,
        grad if wanted[3] else None,
    )


def _logits_derivative(
    soft_cap: float | None, scale: float, grad: Tensor, wanted: Sequence[bool], x: Tensor, weight: Tensor, *_: None
) -> Sequence[Tensor | None]:
    if soft_cap is not None:
        kernels = layer_kernels(x.device)
        grad = torch.ops.aten.tanh_backward(grad, kernels.logits(x, kernels.pack(weight), soft_cap, scale) / soft_cap)
    return product_derivative(scale, grad, wanted, x, weight)
