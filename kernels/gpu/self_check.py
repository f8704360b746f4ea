"""Runs the layer kernels against the reference at start-up. Each card and each Triton gets machine code of its own,
and compilers have faults: ptxas 12.8 builds some wgmma descriptors from a register that it never wrote.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch
import triton
from torch import Tensor

from samedraw.kernels.gpu import layers as kernels
from samedraw.kernels.gpu.attention_schedule import MOST_PORTABLE_ROWS, AttentionPlanner, HeadShape
from samedraw.kernels.gpu.launch import chip
from samedraw.kernels.layer_types import PAGE_TOKENS, LayerCache, Rows, allocate_cache
from samedraw.kernels.reference import layers as reference

_PRODUCT_ROWS = 512, 64, 1  # each has a tile of its own
_KEYS = 650  # three spans, and enough for a wide tile to be split
_LEAST_TOLERANCE = 2e-3  # the process may let the reference use TF32


class WrongKernelError(Exception):
    """The message is one line for the operator."""


def check_layer_kernels(shapes: Iterable[HeadShape], hidden_size: int, device: torch.device) -> None:
    """Takes a model's own shapes, so that it runs the variants that will serve, and compiles few others."""
    generator = torch.Generator(device).manual_seed(0)
    for shape in dict.fromkeys(shapes):
        try:
            _Trial(shape, hidden_size, generator).run()
        except torch.OutOfMemoryError:
            raise
        except (WrongKernelError, RuntimeError) as error:  # a fault surfaces in torch's next call, or in Triton's
            raise WrongKernelError(
                f"the GPU kernels fail their check on this card with Triton {triton.__version__}, for {shape.heads} "
                f"heads over {shape.kv_heads} of size {shape.size} in {shape.dtype}: {str(error).splitlines()[0]}. "
                "Another version of Triton may compile them correctly"
            ) from error


class _Trial:
    """One sequence, in shuffled pages of a cache that is otherwise NaN."""

    def __init__(self, shape: HeadShape, hidden_size: int, generator: torch.Generator) -> None:
        self._shape, self._hidden_size, self._generator = shape, hidden_size, generator
        self._table = torch.randperm(-(-_KEYS // PAGE_TOKENS), generator=generator, device=generator.device).int()[None]
        self._device = self._table.device
        self._qkv_width = (shape.heads + 2 * shape.kv_heads) * shape.size
        self._planner = AttentionPlanner.for_layers([shape], chip(self._device), _KEYS)

    def run(self) -> None:
        self._check_norm()
        self._check_products()
        self._check_attention(*self._check_rope())

    def _check_norm(self) -> None:
        x, weight = self._random(4, self._hidden_size), self._random(self._hidden_size).float()
        _expect_near("the norm", kernels.rms_norm(x, weight, 1e-6), reference.rms_norm(x, weight, 1e-6))

    def _check_products(self) -> None:
        x, weight = (self._random(count, self._hidden_size) for count in (_PRODUCT_ROWS[0], self._qkv_width))
        whole, *parts = (kernels.matmul(x[:rows], kernels.pack(weight)) for rows in _PRODUCT_ROWS)
        _expect_near("the GEMM", whole, reference.matmul(x, reference.pack(weight)))
        for part in parts:
            _expect_equal(f"a GEMM of {len(part)} rows", part, whole[: len(part)])

    def _check_rope(self) -> tuple[Tensor, LayerCache]:
        qkv, angles = self._random(_KEYS, self._qkv_width), self._random(_KEYS, self._shape.size // 2).float()
        rotations, written = torch.cat([angles.cos(), angles.sin()], dim=1), 3
        cache, ours = self._empty_cache(), self._empty_cache()
        queries = reference.rope_and_cache(qkv, rotations, cache, self._last_rows(_KEYS))
        reference.rope_and_cache(qkv[:-written], rotations, ours, self._rows(0, _KEYS - written))
        our_queries = kernels.rope_and_cache(qkv[-written:].clone(), rotations, ours, self._last_rows(written))
        _expect_near("RoPE", our_queries, queries[-written:])
        for result, expected in ((ours.keys, cache.keys), (ours.values, cache.values)):
            _expect_near("the KV cache", result.float().nan_to_num(), expected.float().nan_to_num(), result.dtype)
        return queries, cache

    def _check_attention(self, queries: Tensor, cache: LayerCache) -> None:
        sinks = self._random(self._shape.heads).float() + 5 if self._shape.sinks else None
        scale, first = self._shape.size**-0.5, None
        for name, rows in self._divisions():
            arguments = queries[-len(rows.positions) :].clone(), cache, rows, scale, 0, 0, sinks
            result = kernels.attention(*arguments)
            if first is None:
                _expect_near(name, first := result, reference.attention(*arguments))
            _expect_equal(name, result, first[-len(result) :])

    def _divisions(self) -> Iterator[tuple[str, Rows]]:
        """Each kernel in a pass that is padded to select it, with a full tile and a row. The most rows come first."""
        planner = self._planner
        for name, tiling, padded in (
            ("Hopper", planner.hopper, MOST_PORTABLE_ROWS + 1),
            ("wide", planner.wide, MOST_PORTABLE_ROWS),
            ("narrow", planner.narrow, planner.narrow.rows + 1),
        ):
            if tiling is None:
                continue
            for how, dividing in (("whole", planner.splitting(1)), ("split", planner.splitting(64))):
                count = tiling.rows + 1
                plan = torch.from_numpy(dividing.plan(np.array([0]), np.array([count]), np.array([_KEYS]), padded))
                schedule = dividing.view(plan.to(self._device), padded)
                yield f"attention in {how} {name} tiles", replace(self._last_rows(count), schedule=schedule)

    def _last_rows(self, count: int) -> Rows:
        return self._rows(_KEYS - count, _KEYS)

    def _rows(self, start: int, end: int) -> Rows:
        positions = torch.arange(start, end, dtype=torch.int32, device=self._device)
        cells = self._table[0, positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
        return Rows(torch.zeros_like(positions), positions, positions, cells, self._table)

    def _empty_cache(self) -> LayerCache:
        shape = self._shape
        scales = torch.tensor([0.5, 0.25], dtype=torch.float32, device=self._device) if shape.fp8_cache else None
        cache = allocate_cache(self._table.numel(), shape.kv_heads, shape.size, shape.cache_dtype, self._device)
        return LayerCache(cache.keys.fill_(torch.nan), cache.values.fill_(torch.nan), scales)

    def _random(self, *sizes: int) -> Tensor:
        return torch.randn(sizes, generator=self._generator, device=self._device).to(self._shape.dtype)


def _expect_near(name: str, result: Tensor, expected: Tensor, rounded_to: torch.dtype | None = None) -> None:
    """Row by row, so that one wrong row cannot hide among many."""
    errors = (result.float() - expected.float()).flatten(1).norm(dim=1) / expected.float().flatten(1).norm(dim=1)
    if not (worst := errors.max().item()) < max(2 * torch.finfo(rounded_to or result.dtype).eps, _LEAST_TOLERANCE):
        raise WrongKernelError(f"{name} is off by {worst:.2g} of the right result")


def _expect_equal(name: str, result: Tensor, expected: Tensor) -> None:
    if not torch.equal(result, expected):
        raise WrongKernelError(f"{name} gives a row other bits than a larger pass does")
