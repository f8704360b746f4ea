"""Quantised products and FP8 caches, in each build of the CPU kernels."""

import pytest
import torch

from samedraw.kernels.cpu import extension
from samedraw.kernels.cpu import layers as cpu
from samedraw.kernels.layer_types import PAGE_TOKENS, Rows, allocate_cache
from samedraw.kernels.reference import layers as reference
from tests.kernels.quantised_cases import (
    FORMS,
    assert_a_drafters_table_embeds,
    assert_same_bits_in_any_batch_and_shard,
    error,
    every_form,
    one_thread,  # noqa: F401
    operands,
    products,
)


@every_form
def test_cpu_products_match_the_reference_with_the_same_bits_in_any_batch_shard_and_avx_build(form, monkeypatch):
    arguments, by_arithmetic = operands(form, 13, 171, 203 if "8" in form.number else 200, "cpu", torch.float32), {}
    for build in extension.BUILDS.values():
        monkeypatch.setattr(extension, "native", build)
        results = products(cpu, *arguments)
        assert max(map(error, results, products(reference, *arguments))) < (1e-5 if "8" in form.number else 1e-4)
        assert all(map(torch.equal, results, by_arithmetic.setdefault(extension.arithmetic(), results)))
        assert_same_bits_in_any_batch_and_shard(cpu, *arguments[:2], range(1, 8))


def test_rounding_rows_for_4_bit_weights_keeps_zeros_range_and_nan_to_their_own_rows():
    x, matrix, *_ = operands(FORMS["int4"], 6, 40, 256, "cpu", torch.float32)
    x[0], x[1], x[2], x[3, 200], x[4, 7] = 0, x[5] * 2.0**80, x[5] * 2.0**-80, torch.nan, torch.inf
    found = cpu.logits(x, cpu.pack_quantised(matrix, x.dtype))
    assert not found[0].any() and not found[3:5].isfinite().any()
    assert torch.equal(found[1], found[5] * 2.0**80) and torch.equal(found[2], found[5] * 2.0**-80)


def test_a_drafters_table_is_rounded_line_by_line_and_still_embeds():
    assert_a_drafters_table_embeds(cpu, "cpu", torch.float32)


@pytest.mark.parametrize("build", extension.BUILDS)
def test_an_fp8_cache_rounds_saturates_and_keeps_nan_as_the_reference_does(build, monkeypatch):
    """Each row attends to itself alone, and so reads its value back."""
    monkeypatch.setattr(extension, "native", extension.BUILDS[build])
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num(1e9)
    values = torch.stack([codes, (codes + codes.roll(1)) / 2, codes * 1.03]).view(-1, 6).repeat(1, 7) / 4
    values[5, 3] = torch.nan
    ids = torch.arange(len(values), dtype=torch.int32)
    rows = Rows(torch.zeros_like(ids), ids, ids, ids, ids[None, : len(ids) // PAGE_TOKENS].contiguous())
    results, scales = [], torch.tensor([1.0, 0.25])
    for kernels in (cpu, reference):
        cache = allocate_cache(len(ids) // PAGE_TOKENS, 1, 42, torch.float8_e4m3fn, scales.device, scales)
        qkv = torch.cat([torch.ones(len(ids), 84), values], dim=1)
        queries = kernels.rope_and_cache(qkv, torch.ones(len(ids), 42), cache, rows)
        results.append(kernels.attention(queries, cache, rows, 0.1, window=1))
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)
