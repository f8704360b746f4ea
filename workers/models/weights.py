"""Where tensors come from: a checkpoint's files, or a seeded generator."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Protocol

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from samedraw.workers.checkpoint import first_line, read_json
from samedraw.workers.config import StartupError

QUANTISED = "quantised checkpoints are not supported: use one with 16-bit or 32-bit weights"
_HASH_CHUNK = 4 << 20


class WeightSource(Protocol):
    @property
    def names(self) -> Collection[str]: ...

    def read(self, name: str, shape: tuple[int, ...], lines: range) -> Tensor:
        """Those lines of the first axis, on any device. It may be a view of a mapped file."""

    def digest(self) -> str: ...


class SafetensorsWeights:
    def __init__(self, folder: Path) -> None:
        index = folder / "model.safetensors.index.json"
        files = (
            sorted(set(read_json(index).get("weight_map", {}).values())) if index.exists() else ["model.safetensors"]
        )
        self._folder, self._files = folder, [folder / name for name in files]
        self._file_of: dict[str, Path] = {}
        for file in self._files:
            try:
                with safe_open(file, "pt") as opened:
                    self._file_of |= dict.fromkeys(opened.keys(), file)
            except (OSError, SafetensorError) as error:
                raise StartupError(f"cannot read the weights in {file}: {first_line(error)}") from error

    @property
    def names(self) -> Collection[str]:
        return self._file_of.keys()

    def read(self, name: str, shape: tuple[int, ...], lines: range) -> Tensor:
        if name not in self._file_of:
            raise StartupError(f"the checkpoint in {self._folder} has no tensor {name}")
        # A mapping for each tensor: one for the whole file would keep every page read so far resident.
        with safe_open(self._file_of[name], "pt") as opened:
            stored = opened.get_slice(name)
            if len(shape) > 1 and stored.get_dtype() not in ("BF16", "F16", "F32"):
                raise StartupError(f"the tensor {name} is {stored.get_dtype()}, and {QUANTISED}")
            check_shape(name, tuple(stored.get_shape()), shape)
            return stored[lines.start : lines.stop]

    def digest(self) -> str:
        return digest_files(self._files)


class DummyWeights:
    """Random weights for timing. A tensor is made whole from its name, so sharding cannot change it."""

    names: Collection[str] = ()

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device)

    def read(self, name: str, shape: tuple[int, ...], lines: range) -> Tensor:
        self._generator.manual_seed(xxhash.xxh32_intdigest(name.encode()))
        whole = torch.empty(shape, dtype=torch.bfloat16, device=self._generator.device)
        mean = 1.0 if len(shape) == 1 and not name.endswith("bias") else 0.0
        return whole.normal_(mean, 0.02, generator=self._generator)[lines.start : lines.stop]

    def digest(self) -> str:
        return "dummy"


def digest_files(files: Iterable[Path]) -> str:
    digest = xxhash.xxh3_128()
    for file in files:
        with file.open("rb") as opened:
            while chunk := opened.read(_HASH_CHUNK):
                digest.update(chunk)
    return digest.hexdigest()


def check_shape(name: str, found: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if found != expected:
        raise StartupError(f"the tensor {name} has shape {list(found)}, but the config needs {list(expected)}")
