import pytest
import torch

from samedraw.kernels.cpu import layers, set_threads
from samedraw.kernels.reference import layers as reference
from tests.kernels.cpu_builds import assert_same_bits, cpu_build  # noqa: F401


@pytest.mark.parametrize("shape", [(0, 8), (1, 1), (3, 24), (7, 101), (30, 2048)])
def test_norm_matches_the_reference(shape):
    x, residual, weight = torch.randn(shape), torch.randn(shape), torch.randn(shape[1])
    for arguments in [(x, weight, 1e-5), (x, weight, 0.1, residual, torch.tensor([0.7]))]:
        torch.testing.assert_close(layers.rms_norm(*arguments), reference.rms_norm(*arguments))


@pytest.mark.parametrize("threads", [1, 3])
def test_a_normed_row_has_the_same_bits_alone_and_beside_nan(threads):
    x, residual, weight = torch.randn(60, 1003), torch.randn(60, 1003), torch.randn(1003)
    x[1::2], scale = torch.nan, torch.tensor([0.3])
    set_threads(threads)
    whole = layers.rms_norm(x, weight, 1e-6, residual, scale)
    for row in range(0, 60, 2):
        assert_same_bits(layers.rms_norm(x[row, None], weight, 1e-6, residual[row, None], scale)[0], whole[row])
