"""The kernels as torch custom ops, which `torch.compile` takes whole."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

from samedraw.kernels.backends import sampling_kernels
from samedraw.kernels.sampling_types import Draws, SamplingKernels

# An op's schema has no unions or records, so `Draws` travels as three lists. A number counts where its tensor is None.
_INTEGERS = ("keys", "offsets", "top_k", "key_step", "from_probs", "joint", "no_token")
_REALS = ("temperature", "top_p", "min_p")
_FIELDS = (*_INTEGERS, *_REALS, "source_rows")
_LIBRARY = torch.library.Library("samedraw", "FRAGMENT")


def flatten(draws: Draws, **changes: int) -> tuple[list[Tensor | None], list[int], list[float]]:
    values = [changes.get(name, getattr(draws, name)) for name in _FIELDS]
    numbers = [0 if isinstance(value, Tensor) else value for value in values]
    tensors = [value if isinstance(value, Tensor) else None for value in values]
    integers = [int(number) for number in numbers[: len(_INTEGERS)]]
    return tensors, integers, [float(number) for number in numbers[len(_INTEGERS) : -1]]


def _unflatten(tensors: list[Tensor | None], integers: list[int], reals: list[float]) -> Draws:
    fields: dict[str, Any] = dict(zip(_FIELDS, [*integers, *reals, None], strict=True))
    fields |= {name: tensor for name, tensor in zip(_FIELDS, tensors, strict=True) if tensor is not None}
    return Draws(**fields)


def _op(*mutated: str) -> Callable[[Callable[..., Any]], Any]:
    """`torch.library.custom_op` would import the compiler at the first call, which takes seconds."""

    def register(function: Callable[..., Any]) -> Any:
        name = function.__name__
        _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=mutated))
        _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
        return getattr(torch.ops.samedraw, name).default

    return register


@contextmanager
def _kernels_for(values: Tensor) -> Iterator[SamplingKernels]:
    if not values.is_cuda and not values.is_cpu:
        raise ValueError(f"samedraw.sampling runs on the CPU and on CUDA devices, not on {values.device}")
    with torch.cuda.device(values.device) if values.is_cuda else nullcontext():
        yield sampling_kernels(values.device)


@_op()
def sample(
    values: Tensor, tensors: list[Tensor | None], integers: list[int], reals: list[float], check_nan: bool
) -> Tensor:
    draws = _unflatten(tensors, integers, reals)
    if check_nan and values.numel() and values.amax().isnan():
        raise ValueError(f"the {'probs' if draws.from_probs else 'logits'} contain NaN")
    with _kernels_for(values) as kernels:
        return kernels.sample(values, draws)


@torch.library.register_fake(sample)
def _(values: Tensor, tensors: list[Tensor | None], integers: list[int], reals: list[float], check_nan: bool) -> Tensor:
    return values.new_empty((values if tensors[-1] is None else tensors[-1]).shape[0], dtype=torch.int32)


@_op()
def token_logprobs(
    values: Tensor, tensors: list[Tensor | None], integers: list[int], reals: list[float], tokens: Tensor
) -> Tensor:
    with _kernels_for(values) as kernels:
        return kernels.token_logprobs(values, tokens, _unflatten(tensors, integers, reals))


@torch.library.register_fake(token_logprobs)
def _(values: Tensor, tensors: list[Tensor | None], integers: list[int], reals: list[float], tokens: Tensor) -> Tensor:
    return values.new_empty(tokens.shape, dtype=torch.float32)


@_op("out")
def filter_probs_into(
    values: Tensor, tensors: list[Tensor | None], integers: list[int], reals: list[float], out: Tensor
) -> None:
    with _kernels_for(values) as kernels:
        kernels.filtered_probs(values, _unflatten(tensors, integers, reals), out)


@torch.library.register_fake(filter_probs_into)
def _(values: Tensor, tensors: list[Tensor | None], integers: list[int], reals: list[float], out: Tensor) -> None:
    pass


@_op()
def filtered_logits(values: Tensor, tensors: list[Tensor | None], integers: list[int], reals: list[float]) -> Tensor:
    with _kernels_for(values) as kernels:
        return kernels.filtered_logits(values, _unflatten(tensors, integers, reals))


@torch.library.register_fake(filtered_logits)
def _(values: Tensor, tensors: list[Tensor | None], integers: list[int], reals: list[float]) -> Tensor:
    return values.new_empty(values.shape)


@cache
def trip_counter(device: torch.device) -> Tensor:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("call chain_speculative_sampling or guard_trips once before capturing a CUDA graph")
    # It outlives this thread's inference mode and memory pool, so another thread makes it.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(lambda: torch.zeros(1, dtype=torch.int64).to(device)).result()


@_op()
def verify_chains(
    target: Tensor, tensors: list[Tensor | None], integers: list[int], reals: list[float], tokens: Tensor, draft: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    draws = _unflatten(tensors, integers, reals)
    with _kernels_for(target) as kernels:
        chains, accepted, coins_won = kernels.verify_chains(
            target, tokens, draft, None, draws, trip_counter(target.device)
        )
    return chains, accepted, coins_won


@torch.library.register_fake(verify_chains)
def _(
    target: Tensor, tensors: list[Tensor | None], integers: list[int], reals: list[float], tokens: Tensor, draft: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    chains = target.new_empty(target.shape[:2], dtype=torch.int32)
    return chains, chains.new_empty(target.shape[0]), chains.new_empty(target.shape[0])
