"""`SamplingKernels` on the CPU. Shapes and dtypes are checked here, and indices in C, before memory is touched."""

from typing import Any

import torch
from torch import Tensor, float32, int32, int64

from samedraw.kernels.cpu import extension
from samedraw.kernels.cpu.extension import address, strided_address
from samedraw.kernels.cpu.packing import format_code
from samedraw.kernels.sampling_types import (
    DRAFT_SUM_TOLERANCE,
    PLAIN,
    Adjustments,
    Draws,
    Stream,
    Verdicts,
    one_draft_each,
)

_VERSION = 1  # raise it with any change that can move a bit


def variant() -> str:
    return f"cpu-sampling-{_VERSION}-{extension.arithmetic()}"


def _empty(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


def _setting(values: Tensor | float | None, dtype: torch.dtype, rows: int) -> tuple[int | None, float]:
    """The structs Longs, Ints and Floats in native/token_row.h."""
    return strided_address(values, dtype, rows) if isinstance(values, Tensor) else (None, values or 0)


def _keys(draws: Draws, rows: int) -> tuple[Any, ...]:
    return *_setting(draws.keys, int64, rows), draws.key_step, *_setting(draws.offsets, int64, rows)


def _batch(logits: Tensor, draws: Draws) -> tuple[Any, ...]:
    """The struct Batch in native/sample.c."""
    rows = draws.row_count(logits)
    start, stride = strided_address(logits, logits.dtype, *logits.shape)
    return (
        *(start, format_code(logits.dtype), stride, *logits.shape, rows),
        *_setting(draws.source_rows, int64, rows),
        *_setting(draws.temperature, float32, rows),
        *_setting(draws.top_k, int32, rows),
        *_setting(draws.top_p, float32, rows),
        *_setting(draws.min_p, float32, rows),
        *(draws.from_probs, draws.joint),
    )


def sample(logits: Tensor, draws: Draws, stream: int = Stream.ANSWER, token_ids: Tensor | None = None) -> Tensor:
    rows = draws.row_count(logits)
    tokens = _empty(rows, dtype=int32)
    ids = None if token_ids is None else address(token_ids, int32, logits.shape[1])
    extension.native.sample(*_batch(logits, draws), *_keys(draws, rows), stream, draws.no_token, ids, tokens.data_ptr())
    return tokens


def token_logprobs(logits: Tensor, tokens: Tensor, draws: Draws = PLAIN) -> Tensor:
    rows = draws.row_count(logits)
    logprobs = _empty(rows, dtype=float32)
    extension.native.token_logprobs(*_batch(logits, draws), *strided_address(tokens, int32, rows), logprobs.data_ptr())
    return logprobs


def _filter_into(out: Tensor, logits: Tensor, draws: Draws, normalise: bool) -> Tensor:
    start, stride = strided_address(out, out.dtype, draws.row_count(logits), logits.shape[1])
    extension.native.filter_rows(*_batch(logits, draws), start, format_code(out.dtype), stride, normalise)
    return out


def filtered_probs(logits: Tensor, draws: Draws, out: Tensor | None = None) -> Tensor:
    probs = _empty(draws.row_count(logits), logits.shape[1], dtype=float32) if out is None else out
    return _filter_into(probs, logits, draws, normalise=True)


def filtered_logits(logits: Tensor, draws: Draws) -> Tensor:
    return _filter_into(_empty(*logits.shape, dtype=logits.dtype), logits, draws, normalise=False)


def top_logprobs(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    count = min(count, logits.shape[1])
    ids, logprobs = _empty(len(logits), count, dtype=int32), _empty(len(logits), count, dtype=float32)
    extension.native.top_logprobs(*_batch(logits, PLAIN), count, ids.data_ptr(), logprobs.data_ptr())
    return ids, logprobs


def adjust_logits(
    logits: Tensor, table: Adjustments, slots: Tensor, positions: Tensor, mask_rows: Tensor, masks: Tensor
) -> Tensor:
    rows, vocabulary = logits.shape
    adjusted, count = _empty(rows, vocabulary, dtype=float32).copy_(logits), len(table.tokens)
    id_tables = (table.tokens, table.stop_ids, table.bias_ids)
    penalties = (table.presence_penalty, table.frequency_penalty, table.repetition_penalty)
    lengths = (table.prompt_lengths, table.min_tokens, table.stop_counts, table.bias_counts)
    first_mask, mask_stride = strided_address(masks, int32, len(masks), max(masks.shape[1], -(-vocabulary // 32)))
    extension.native.adjust_logits(
        *(adjusted.data_ptr(), rows, vocabulary, count),
        *(field for ids in id_tables for field in (address(ids, int32, count, ids.shape[1]), ids.shape[1])),
        address(table.bias_values, float32, *table.bias_ids.shape),
        *(address(penalty, float32, count) for penalty in penalties),
        *(address(length, int32, count) for length in lengths),
        *(field for indices in (slots, positions, mask_rows) for field in strided_address(indices, int32, rows)),
        *(first_mask, len(masks), mask_stride),
    )
    return adjusted


def _probs(probs: Tensor, places: int, vocabulary: int) -> tuple[int, ...]:
    """The struct Probs in native/rejection.c."""
    if probs.shape[1:] != (places, vocabulary) or not probs.is_cpu or (probs.stride(2) != 1 and vocabulary > 1):
        raise ValueError(f"expected rows [any, {places}, {vocabulary}] on the CPU, got {list(probs.shape)}")
    return probs.data_ptr(), format_code(probs.dtype), *probs.stride()[:2]


def verify_chains(
    target_probs: Tensor,
    draft_tokens: Tensor,
    draft_probs: Tensor | None,
    draft_rows: Tensor | None,
    draws: Draws,
    guard_trips: Tensor,
) -> Verdicts:
    count, positions, vocabulary = target_probs.shape
    drafted, drafts = draft_tokens.to(int64).contiguous(), draft_tokens.shape[1]
    verdicts = Verdicts(_empty(count, positions, dtype=int32), _empty(count, dtype=int32), _empty(count, dtype=int32))
    extension.native.verify_chains(
        *_probs(target_probs, positions, vocabulary),
        *((None, 0, 0, 0) if draft_probs is None else _probs(draft_probs, drafts, vocabulary)),
        *(count, positions, drafts, vocabulary, 0 if draft_probs is None else len(draft_probs)),
        address(drafted, int64, count, drafts),
        *_setting(draft_rows, int32, count),
        *_keys(draws, count),
        DRAFT_SUM_TOLERANCE,
        *(verdict.data_ptr() for verdict in verdicts),
        address(guard_trips, int64, 1),
    )
    return verdicts


reject = one_draft_each(verify_chains)
