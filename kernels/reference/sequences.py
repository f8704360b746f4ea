"""`SequenceKernels` in plain torch. Integers round nowhere, so this is what a CPU runs too."""

import torch
from torch import Tensor

from samedraw.kernels.layer_types import PAGE_TOKENS
from samedraw.kernels.sampling_types import Draws
from samedraw.kernels.sequence_types import SequenceTables


def locate(
    tables: SequenceTables,
    slots: Tensor,
    bases: Tensor,
    base_rows: Tensor | None,
    shifts: Tensor | int,
    positions: Tensor,
) -> tuple[Tensor, Tensor]:
    torch.add(bases if base_rows is None else bases[base_rows], shifts, out=positions)
    cells = tables.page_table[slots, positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
    return tables.tokens[slots, positions], cells


def take_rows(table: Tensor, indices: Tensor) -> Tensor:
    return table.index_select(0, indices)


def draws(tables: SequenceTables, slots: Tensor, positions: Tensor) -> Draws:
    temperature, top_k, top_p, min_p, prompt_lengths = tables.settings.index_select(1, slots)
    return Draws(
        keys=tables.keys[slots],
        offsets=(positions - prompt_lengths).long(),
        temperature=temperature.view(torch.float32),
        top_k=top_k,
        top_p=top_p.view(torch.float32),
        min_p=min_p.view(torch.float32),
    )


def write_tokens(tables: SequenceTables, slots: Tensor, positions: Tensor, tokens: Tensor) -> None:
    tables.tokens[slots, positions] = tokens.clamp(min=0)


def commit(
    tables: SequenceTables,
    slots: Tensor,
    positions: Tensor,
    tokens: Tensor,
    accepted: Tensor,
    round_starts: Tensor,
    commits: Tensor,
    results: Tensor,
) -> None:
    rejected = (accepted == 0).int()
    rejected_before = rejected.cumsum(0) - rejected
    emitted = commits * (rejected_before == rejected_before[round_starts])
    write_tokens(tables, slots * emitted, positions, tokens)
    tables.lengths.index_add_(0, slots, emitted)
    results[:, 0], results[:, 1] = tokens, emitted
