"""Names everything in an engine that can move a bit of an answer, and nothing that cannot."""

import hashlib

import torch
import xxhash

from samedraw.kernels.backends import layer_kernels, sampling_kernels
from samedraw.workers.checkpoint import locate
from samedraw.workers.config import EngineConfig, StartupError
from samedraw.workers.models.loader import Loader
from samedraw.workers.models.source import ModelSource
from samedraw.workers.models.weights import digest_files

_DRAFTER_FILES = ("config.json", "model*.safetensors", "pytorch_model.bin", "*.pt")


def fingerprint(config: EngineConfig, model: ModelSource, loader: Loader, max_model_len: int) -> str:
    """Every rank must call it. Each computes a part of every answer, so all must have the same."""
    device = loader.device
    facts = {
        "weights": loader.source.digest(),
        "config": repr([model.architecture, model.vocab_size, max_model_len, loader.dtype]),
        "RoPE table": _digest_rotations(model, loader, max_model_len),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "kernels": f"{layer_kernels(device).variant()} {sampling_kernels(device).variant()}",
        "torch version": str(torch.__version__),
    }
    if config.verifier == "rejection":
        facts["drafter"] = f"{_drafter_identity(config)} {config.fixed_draft_tokens}"
    first, *others = loader.shard.exchange(facts)
    for rank, theirs in enumerate(others, 1):
        if differing := [name for name in first if theirs[name] != first[name]]:
            raise StartupError(f"tensor-parallel ranks 0 and {rank} differ in their {' and '.join(differing)}")
    return hashlib.blake2b(repr(facts).encode(), digest_size=8).hexdigest()


def _digest_rotations(model: ModelSource, loader: Loader, positions: int) -> str:
    """They come from the host's sine and cosine, whose last bit varies between C libraries."""
    digest = xxhash.xxh3_128()
    for rope in dict.fromkeys(layer.rope for layer in model.architecture.layers):
        digest.update(loader.rotations(rope)[:positions].cpu().numpy().data)
    return digest.hexdigest()


def _drafter_identity(config: EngineConfig) -> str:
    if config.drafter == "ngram" or config.fixed_draft_tokens == 0:
        return "ngram"
    folder = locate(config.drafter, weights=False)  # loading has fetched the weights
    return digest_files(file for pattern in _DRAFTER_FILES for file in sorted(folder.glob(pattern)))
