"""What a gateway is started with, and the limits that it holds every request to."""

from dataclasses import dataclass, field
from typing import Literal

from samedraw.workers.config import StartupError

MAX_CHOICES = 256  # `n` and `best_of`
MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 1024
MAX_MESSAGES = 16_384  # and the tool calls in them
MAX_CHARS_PER_TOKEN = 32  # a prompt with more characters than this for each token of context is not tokenised
MAX_TOKENIZE_CHARS = 1 << 22  # or a prompt's limit, if that is larger
MAX_TOKENIZE_TOKENS = 1 << 20  # likewise, and to detokenise
MAX_SCHEMA_CHARS = 1 << 18  # and a regex or a choice
MAX_LARK_CHARS = 1 << 20  # it may embed several schemas
MAX_TOOLS_CHARS = 1 << 20  # and `chat_template_kwargs`, and the arguments of a call
MAX_JSON_DEPTH = 64
MAX_PATTERN_CHARS = 1024  # `vote_pattern`
MAX_SALT_CHARS = 1024
MAX_LABEL_CHARS = 200  # of the caller's own request id
MAX_HEADER_BYTES = 64 << 10  # HTTP's headers and gRPC's metadata


@dataclass(frozen=True, slots=True)
class GatewayConfig:
    """Each field is the `samedraw serve` flag of the same name."""

    model: str  # a hub id or a folder: only its configs and tokenizer are read
    revision: str | None = None
    served_model_name: str | None = None  # None: `model`
    chat_template: str | None = None  # a file, or the template itself
    generation_config: Literal["auto", "none"] = "auto"
    api_key: str | None = field(default=None, repr=False)
    enable_prefix_caching: bool = True  # False: only the choices of one request share KV
    max_queued_sequences: int = 4096  # beyond those that the replicas can run at once
    max_request_bytes: int = 32 << 20  # of a gRPC message or an HTTP body
    stalled_reader_timeout: float = 60.0  # seconds after which a stream that nobody reads is dropped

    def __post_init__(self) -> None:
        if self.generation_config not in ("auto", "none"):
            raise StartupError(f"--generation-config must be auto or none, got {self.generation_config!r}")
        if self.api_key is not None and not self.api_key.strip():
            raise StartupError("--api-key is empty: give a key, or leave it out to serve without one")
        if self.max_queued_sequences < 0:
            raise StartupError(f"--max-queued-sequences must be at least 0, got {self.max_queued_sequences}")
        if not 0 < self.max_request_bytes < 1 << 31:
            raise StartupError(f"--max-request-bytes must be from 1 to 2147483647, got {self.max_request_bytes}")
        if not self.stalled_reader_timeout > 0:
            raise StartupError(f"--stalled-reader-timeout must be above 0, got {self.stalled_reader_timeout}")
