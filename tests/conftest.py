import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    # Triton reads this when a kernel is defined, so it must be set before any test imports one.
    os.environ["TRITON_INTERPRET"] = "1"

# These go first, so that no process is left to run a long file alone at the end.
SLOW_FILES = [
    "tests/cluster/test_two_machines.py",
    "tests/soak/",
    "tests/cli/check/test_local.py",
    "tests/cluster/serve/test_instance.py",
    "tests/cluster/test_server.py",
    "tests/cluster/test_draft_workers.py",
    "tests/cluster/test_startup.py",
    "tests/cluster/runtime/test_replica.py",
    "tests/cluster/runtime/test_private_ray.py",
    "tests/workers/test_tensor_parallel.py",
    "tests/limits/",
    "tests/kernels/test_gpu_layers.py",
    "tests/kernels/sampling/",
    "tests/workers/",
    "tests/sampling/",
]


def pytest_addoption(parser):
    parser.addoption("--card", help="on a Hopper GPU, take the kernels that another of other_cards.CARDS would")


def pytest_configure(config):
    if card := config.getoption("card"):
        from tests.kernels.other_cards import pretend

        pretend(card)


def pytest_collection_modifyitems(items):
    def rank(item):
        return next((at for at, start in enumerate(SLOW_FILES) if item.nodeid.startswith(start)), len(SLOW_FILES))

    items.sort(key=rank)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def triton_device():
    """Where Triton kernels run: the GPU, or the CPU through Triton's interpreter."""
    return torch.device("cuda" if HAS_GPU else "cpu")


def _tiny_checkpoint(tmp_path_factory, name, **settings):
    from tests.tiny_models import save_random_model

    return str(save_random_model(tmp_path_factory.mktemp(name), **settings))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny random Llama with a tokenizer and a chat template."""
    return _tiny_checkpoint(tmp_path_factory, "tiny-model")


@pytest.fixture(scope="session")
def good_drafter(tmp_path_factory):
    """A near twin of `tiny_model`, whose drafts are mostly accepted."""
    return _tiny_checkpoint(tmp_path_factory, "good-drafter", noise=0.05)


@pytest.fixture(scope="session")
def garbage_drafter(tmp_path_factory):
    """An unrelated model with the same tokenizer and another padded width."""
    return _tiny_checkpoint(tmp_path_factory, "garbage-drafter", seed=7, vocab_size=320, num_hidden_layers=1)
