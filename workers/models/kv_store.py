"""The memory behind one attention layer's pages."""

import torch

from samedraw.kernels.gpu.attention_schedule import HeadShape
from samedraw.kernels.layer_types import PAGE_TOKENS, LayerCache, allocate_cache
from samedraw.workers.scheduling.caches import Paged


class KvStore:
    """Only its own layer writes here. The heads are one rank's."""

    tensors: LayerCache

    def __init__(
        self,
        cache: Paged,
        heads: int,
        kv_heads: int,
        head_size: int,
        dtype: torch.dtype,
        device: torch.device,
        fp8_scales: tuple[float, float] | None = None,
        sinks: bool = False,
    ) -> None:
        self.cache, self.kv_heads, self.head_size = cache, kv_heads, head_size
        self.head_shape = HeadShape(heads, kv_heads, head_size, dtype, sinks, fp8_cache=fp8_scales is not None)
        self._dtype, self._device = self.head_shape.cache_dtype, device
        self._scales = None if fp8_scales is None else torch.tensor(fp8_scales, dtype=torch.float32, device=device)

    @property
    def page_bytes(self) -> int:
        return 2 * self.kv_heads * PAGE_TOKENS * self.head_size * self._dtype.itemsize

    def allocate(self, pages: int) -> None:
        self.tensors = allocate_cache(pages, self.kv_heads, self.head_size, self._dtype, self._device, self._scales)
