import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from samedraw.kernels.cpu import layers, set_threads
from tests.kernels.cpu_builds import assert_same_bits, cpu_build  # noqa: F401


def product_of_many_tasks(scale=1.0):
    x, weight = torch.randn(2, 256) * scale, layers.pack(torch.randn(700, 256))
    return lambda: layers.matmul(x, weight)


def running_threads():
    return set(Path("/proc/self/task").iterdir())


def test_python_threads_can_call_at_once_while_the_pool_is_resized():
    products = [product_of_many_tasks() for _ in range(3)]
    expected = [product() for product in products]

    def repeat(product, result):
        for turn in range(150):
            set_threads(1 + turn // 10 % 4)
            assert_same_bits(product(), result)

    with ThreadPoolExecutor(3) as callers:
        list(callers.map(repeat, products, expected))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_helpers_start_when_asked_and_sleep_when_idle():
    product = product_of_many_tasks()
    set_threads(1)
    product()
    before = running_threads()
    set_threads(4)
    product()
    helpers = running_threads() - before
    assert len(helpers) == 3
    for _ in range(1000):
        if all("(sleeping)" in (helper / "status").read_text() for helper in helpers):
            return
        time.sleep(0.01)
    pytest.fail("the helpers never slept")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_a_pool_of_its_own():
    product = product_of_many_tasks()
    set_threads(3)
    expected = product().tolist()
    if (child := os.fork()) == 0:
        try:
            set_threads(2)
            os._exit(product().tolist() != expected)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_a_caller_that_flushes_denormals_gets_the_same_bits_and_keeps_its_mode():
    product, denormal = product_of_many_tasks(scale=1e-41), torch.tensor(1e-40)
    expected = product()
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush denormals")
    try:
        result = product()
        assert denormal * 2 == 0
    finally:
        torch.set_flush_denormal(False)
    assert expected.any()
    assert_same_bits(result, expected)


def test_no_threads_is_refused():
    with pytest.raises(ValueError, match="at least 1"):
        set_threads(0)


def test_the_variant_sets_the_portable_build_apart(request):
    assert ("portable" in layers.variant()) == (request.getfixturevalue("cpu_build") == "portable")
