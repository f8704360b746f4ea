"""A model's checkpoint, checked before any weight is fetched."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from samedraw.workers.checkpoint import QUANTISATION_FILE, has_tokenizer, load_tokenizer, locate, read_json
from samedraw.workers.config import StartupError
from samedraw.workers.models.architecture import Architecture
from samedraw.workers.models.families import parse_architecture
from samedraw.workers.models.weights import QUANTISED, DummyWeights, SafetensorsWeights, WeightSource

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True, slots=True)
class ModelSource:
    name: str
    dummy: bool
    folder: Path
    settings: dict[str, Any]
    architecture: Architecture
    tokenizer: "PreTrainedTokenizerBase | None"  # dummy weights can do without
    vocab_size: int  # real tokens

    @classmethod
    def open(cls, name: str, revision: str | None, dummy: bool) -> "ModelSource":
        folder = locate(name, revision, weights=False)
        settings = read_json(folder / "config.json")
        architecture = parse_architecture(settings)
        if (folder / QUANTISATION_FILE).exists():
            raise StartupError(f"{name} has a {QUANTISATION_FILE}, and {QUANTISED}")
        tokenizer = None if dummy and not has_tokenizer(folder) else load_tokenizer(folder)
        tokens = architecture.table_rows if tokenizer is None else max(tokenizer.get_vocab().values()) + 1
        return cls(name, dummy, folder, settings, architecture, tokenizer, min(tokens, architecture.table_rows))

    def weights(self, device: torch.device) -> WeightSource:
        # A folder in the hub's cache is named by its commit, so these are this config's weights even if a branch moves.
        return DummyWeights(device) if self.dummy else SafetensorsWeights(locate(self.name, self.folder.name))

    @property
    def stored_dtype(self) -> str | None:
        return self.settings.get("dtype") or self.settings.get("torch_dtype")

    @property
    def eos_ids(self) -> set[int]:
        generation = self.folder / "generation_config.json"
        listed = [
            self.settings.get("eos_token_id"),
            read_json(generation).get("eos_token_id") if generation.exists() else None,
            getattr(self.tokenizer, "eos_token_id", None),
        ]
        ids = {token for entry in listed for token in (entry if isinstance(entry, list) else [entry])}
        return {token for token in ids if isinstance(token, int) and 0 <= token < self.vocab_size}
