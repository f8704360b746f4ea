"""The AVX-512 and AVX2 builds share a fingerprint, so each kernel must give the same bits in both."""

import pytest
import torch

from samedraw.kernels.cpu import extension, layers, sampling
from samedraw.kernels.layer_types import HeadNorms
from tests.kernels.cpu_builds import DTYPES, assert_same_bits
from tests.kernels.sampling.cases import mixed_draws, random_logits
from tests.kernels.test_cpu_attention import Batch
from tests.kernels.test_cpu_matmul import PRODUCTS, operands

pytestmark = pytest.mark.skipif("avx512" not in extension.BUILDS, reason="this processor has no AVX-512")
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.fixture
def on_both(monkeypatch):
    def run(function, *arguments, **options):
        results = []
        for build in ["avx512", "avx2"]:
            monkeypatch.setattr(extension, "native", extension.BUILDS[build])
            results.append(function(*arguments, **options))
        return results

    torch.manual_seed(0)
    return run


def test_they_have_one_variant(on_both):
    wide, narrow = on_both(lambda: (layers.variant(), sampling.variant()))
    assert wide == narrow


@every_dtype
@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
def test_products(on_both, product, dtype):
    for rows in [*range(1, 14), 101]:
        assert_same_bits(*on_both(product, layers, *operands(rows, 107, 203, dtype)))


def test_norms(on_both):
    x, residual = torch.randn(2, 20, 1003)
    assert_same_bits(*on_both(layers.rms_norm, x, torch.randn(1003), 1e-6, residual, torch.tensor([0.3])))


@every_dtype
@pytest.mark.parametrize("size", [26, 80, 128])
def test_attention(on_both, size, dtype):
    query, key, value = torch.randn(3, size)
    batch = Batch([1, 150, 3], 3, 1, size, dtype)
    assert_same_bits(*on_both(batch.run, norms=HeadNorms(query, key, 0.01, value), window=140))


def test_sampling(on_both):
    logits, draws = random_logits(27, 5003), mixed_draws(27)
    assert torch.equal(*on_both(sampling.sample, logits, draws))
    assert_same_bits(*on_both(sampling.filtered_probs, logits, draws))
    assert_same_bits(*on_both(lambda: sampling.top_logprobs(logits, 20)[1]))
