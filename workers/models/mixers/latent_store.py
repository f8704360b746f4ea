"""The memory behind the pages of latent attention, or of its indexer. It is whole on every rank."""

from dataclasses import replace

import torch
from torch import Tensor

from samedraw.kernels.latent_types import Preparation
from samedraw.kernels.layer_types import PAGE_TOKENS, LayerCache, Rows
from samedraw.kernels.quantised import FP8_LARGEST
from samedraw.workers.models.formats.kv_scales import find_kv_scale
from samedraw.workers.models.kv_store import KvStore
from samedraw.workers.models.loader import Loader
from samedraw.workers.scheduling.caches import Paged


class LatentStore(KvStore):
    """Its keys come from a norm, and may be in FP8. Its values are few and have no bound, so they never are."""

    picks: Tensor  # of an indexer, in the pass that is running: later layers may use them too

    def __init__(self, loader: Loader, name: str, norming: Preparation, value_width: int = 0) -> None:
        assert norming.weight is not None
        # Its kernels need no schedule, so the planner is shown the simplest of layers.
        super().__init__(Paged(), 1, 1, 64, loader.dtype, loader.device)
        self._kernels, self._norming = loader.latent_kernels, norming
        key_dtype = torch.float8_e4m3fn if loader.fp8_cache else loader.dtype
        self._tables = (len(norming.weight), key_dtype), (value_width, loader.dtype)
        if loader.fp8_cache:
            scale = find_kv_scale(loader.source, name, "k") or _largest(norming) / FP8_LARGEST
            self._scales = norming.weight.new_tensor([scale, 1.0])
            bias = None if norming.bias is None else norming.bias / scale
            self._norming = replace(norming, weight=norming.weight / scale, bias=bias)
        loader.stores[name] = self

    @property
    def page_bytes(self) -> int:
        return PAGE_TOKENS * sum(width * dtype.itemsize for width, dtype in self._tables)

    def allocate(self, pages: int) -> None:
        keys, values = (
            torch.empty(pages, 1, PAGE_TOKENS * width, dtype=dtype, device=self._device)
            for width, dtype in self._tables
        )
        self.tensors = LayerCache(keys, values, self._scales)

    def store_keys(self, x: Tensor, rows: Rows) -> None:
        self._kernels.store(x, self._norming, rows, self.tensors.keys)


def _largest(norming: Preparation) -> float:
    """No output of the norm is larger, even after RoPE. With it for a scale, nothing is ever clipped."""
    assert norming.weight is not None
    bias = 0.0 if norming.bias is None else 2 * float(norming.bias.abs().max())
    return float(norming.weight.abs().max()) * len(norming.weight) ** 0.5 + bias or 1.0
