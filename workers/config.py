"""What an engine is started with. Importing this needs no torch."""

from dataclasses import dataclass
from typing import Literal

MAX_DRAFT_TOKENS = 16


class StartupError(Exception):
    """The service cannot start as configured. The message is one line for the operator."""


@dataclass(frozen=True, slots=True)
class EngineConfig:
    """Each field is the `samedraw serve` flag of the same name."""

    model: str  # a hub id or a folder
    revision: str | None = None
    load_format: Literal["auto", "dummy"] = "auto"
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    max_model_len: int | None = None  # None: the model's own limit
    max_num_seqs: int = 256
    max_num_batched_tokens: int | None = None  # None: 2048 on a GPU, 256 on a CPU
    kv_cache_tokens: int | None = None  # None: sized from the memory there is
    gpu_memory_utilization: float = 0.9
    enforce_eager: bool = False
    cpu_threads: int | None = None  # None: every core this process may use
    drafter: str = "ngram"  # "none", "ngram", a hub id or a folder
    draft_tokens: int | Literal["auto"] | None = None  # None: "auto" under match, 4 under rejection
    verifier: Literal["match", "rejection"] = "match"
    tensor_parallel_size: int = 1

    def __post_init__(self) -> None:
        for name in (
            "max_model_len",
            "max_num_seqs",
            "max_num_batched_tokens",
            "kv_cache_tokens",
            "cpu_threads",
            "tensor_parallel_size",
        ):
            value = getattr(self, name)
            if value is not None and value < 1:
                raise StartupError(f"--{name.replace('_', '-')} must be at least 1, got {value}")
        if not 0 < self.gpu_memory_utilization <= 1:
            raise StartupError(f"--gpu-memory-utilization must be in (0, 1], got {self.gpu_memory_utilization}")
        if isinstance(self.draft_tokens, int) and not 0 <= self.draft_tokens <= MAX_DRAFT_TOKENS:
            raise StartupError(f"--draft-tokens must be auto or 0 to {MAX_DRAFT_TOKENS}, got {self.draft_tokens}")
        if self.verifier == "rejection" and self.draft_tokens == "auto":
            raise StartupError("--verifier rejection needs a fixed --draft-tokens: the length decides its draws")

    @property
    def fixed_draft_tokens(self) -> int | None:
        """The draft length, or None when the engine chooses it each step."""
        if self.drafter == "none":
            return 0
        if isinstance(self.draft_tokens, int):
            return self.draft_tokens
        return 4 if self.verifier == "rejection" else None


@dataclass(frozen=True, slots=True)
class Rendezvous:
    """Where one rank of a tensor-parallel replica meets the others. Rank 0 listens at `host:port`."""

    rank: int
    host: str
    port: int
    timeout_seconds: float = 300.0  # to meet
    # For a collective. Ranks download, load and compile at their own pace, and once they serve, the gateway watches.
    lag_seconds: float = 1800.0
    backend: Literal["auto", "gloo", "nccl"] = "auto"
    store_path: str | None = None  # a new file: ranks on one machine meet there instead, with no name lookup
