"""The tables of live sequences, and the interface of the integer kernels that read and advance them."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from samedraw.kernels.sampling_types import Draws

LONGEST_ROUND = 32  # rows


@dataclass(frozen=True, slots=True)
class SequenceTables:
    """By slot, and int32 but for the keys. Slot 0 belongs to padding."""

    tokens: Tensor  # [slots, positions]
    lengths: Tensor
    page_table: Tensor  # [slots, pages]
    keys: Tensor  # int64
    settings: Tensor  # [5, slots]: temperature, top-k, top-p, min-p and prompt length, with floats as their bits


class SequenceKernels(Protocol):
    """Arguments are int32 [rows] and contiguous."""

    def locate(
        self,
        tables: SequenceTables,
        slots: Tensor,
        bases: Tensor,
        base_rows: Tensor | None,
        shifts: Tensor | int,
        positions: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Set positions = bases[base_rows] + shifts. Returns the tokens there, and their cells in the KV cache."""

    def take_rows(self, table: Tensor, indices: Tensor) -> Tensor:
        """table[indices], of a contiguous matrix in any dtype."""

    def draws(self, tables: SequenceTables, slots: Tensor, positions: Tensor) -> Draws:
        """For choosing the tokens that go at `positions`."""

    def write_tokens(self, tables: SequenceTables, slots: Tensor, positions: Tensor, tokens: Tensor) -> None:
        """NO_TOKEN is written as 0, so that the table holds nothing that cannot be embedded."""

    def commit(
        self,
        tables: SequenceTables,
        slots: Tensor,
        positions: Tensor,
        tokens: Tensor,
        accepted: Tensor,
        round_starts: Tensor,
        commits: Tensor,
        results: Tensor,
    ) -> None:
        """Append the emitted tokens: those of rows that commit, with every row from their round's start accepted.

        `tokens` and `accepted` may be strided, and `accepted` bool. results[r, :2] gets the token and whether it
        was emitted.
        """
