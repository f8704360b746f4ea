"""How much memory an engine may use, and how many KV pages that leaves."""

from pathlib import Path

import psutil
import torch

from samedraw.kernels.layer_types import PAGE_TOKENS
from samedraw.workers.config import EngineConfig, StartupError

_GIB = 1 << 30
_CGROUP = Path("/sys/fs/cgroup")
_CUDA_CONTEXT_BYTES = 600 << 20  # taken before the first reading can be made
_GRAPH_BYTES = 512 << 20  # the graphs' own, beside their tensors
_CPU_KV_BYTES = 4 * _GIB  # by default, unless one sequence needs more
_CPU_WORKING_BYTES = 512 << 20


class MemoryBudget:
    """Made before anything is loaded."""

    def __init__(self, config: EngineConfig, device: torch.device) -> None:
        self._config, self._device = config, device
        self._free_at_start = self._free()
        self._allowed = self._free_at_start
        if device.type == "cuda":
            share = int(torch.cuda.mem_get_info(device)[1] * config.gpu_memory_utilization)
            self._allowed = min(self._allowed, share - _CUDA_CONTEXT_BYTES)

    def check_weights(self, size: int) -> None:
        if size > self._allowed:
            raise StartupError(
                f"too little memory: the weights need {size / _GIB:.1f} GiB, and {self._describe(self._allowed)}"
            )

    def kv_pages(self, page_bytes: int, sequence_pages: int, sequences: int, working_bytes: int) -> int:
        """Call with the weights loaded. `working_bytes` is the most that a step allocates on a GPU."""
        if self._device.type == "cuda":
            room = self._allowed - (self._free_at_start - self._free()) - working_bytes * 5 // 4 - _GRAPH_BYTES
            default = room // page_bytes
        else:
            room = self._free() - _CPU_WORKING_BYTES
            default = min(_CPU_KV_BYTES, room // 2) // page_bytes
        pages = max(sequence_pages, min(default, sequence_pages * sequences))
        if self._config.kv_cache_tokens is not None:
            pages = -(-self._config.kv_cache_tokens // PAGE_TOKENS)
        if pages < sequence_pages:
            raise StartupError(
                f"--kv-cache-tokens {self._config.kv_cache_tokens} cannot hold one sequence, which may need "
                f"{sequence_pages * PAGE_TOKENS}: raise it, or lower --max-model-len"
            )
        if pages * page_bytes > room:
            flag = "--max-model-len" if self._config.kv_cache_tokens is None else "--kv-cache-tokens"
            raise StartupError(
                f"too little memory: KV for {pages * PAGE_TOKENS} tokens needs {pages * page_bytes / _GIB:.1f} GiB, "
                f"and after the weights {self._describe(room)}; lower {flag}"
                + (f" to {room // page_bytes * PAGE_TOKENS - 64} or less" if room // page_bytes > 8 else "")
            )
        return pages

    def _describe(self, size: int) -> str:
        limit = f" within --gpu-memory-utilization {self._config.gpu_memory_utilization}"
        return f"{max(size, 0) / _GIB:.1f} GiB is free{limit if self._device.type == 'cuda' else ''}"

    def _free(self) -> int:
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
            return torch.cuda.mem_get_info(self._device)[0]
        available = psutil.virtual_memory().available
        if (_CGROUP / "memory.max").exists() and (limit := (_CGROUP / "memory.max").read_text().strip()).isdigit():
            # Of all the container's processes. Its cached files can be dropped, so they count as free.
            usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
            return min(available, int(limit) - int(usage["anon"]) - int(usage["shmem"]))
        return available
