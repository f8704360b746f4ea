"""Seeded requests, and the timing of an engine's steps."""

import gc
import time
import uuid
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from samedraw.workers.engine import Engine
from samedraw.workers.protocol import Sampling, SequenceRequest

SAMPLING = Sampling(temperature=0.7, top_p=0.95)


def random_requests(engine: Engine, streams: int, context: int, tokens: int) -> list[SequenceRequest]:
    prompts = np.random.default_rng(0).integers(engine.info.vocab_size, size=(streams, context)).tolist()
    return [uncached_request(prompt, seed, tokens) for seed, prompt in enumerate(prompts)]


def uncached_request(prompt: list[int], seed: int, tokens: int, stop: frozenset[int] = frozenset()) -> SequenceRequest:
    return SequenceRequest(str(seed), prompt, seed, tokens, SAMPLING, stop, cache_salt=uuid.uuid4().hex)


@dataclass(slots=True)
class Run:
    """Decoding is timed from when every stream has started until one has finished."""

    prefill_seconds: float = 0.0
    seconds: float = 0.0
    steps: int = 0
    rounds: int = 0
    tokens: int = 0
    answers: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))

    @property
    def tokens_a_second(self) -> float:
        return self.tokens / self.seconds

    @property
    def step_seconds(self) -> float:
        return self.seconds / self.steps


def run(engine: Engine, requests: list[SequenceRequest], tail: int = 0) -> Run:
    """An answer's last `tail` tokens are not timed: rounds are cut short there."""
    gc.freeze()  # as a worker does
    result, finished, last = Run(), False, time.perf_counter()
    for request in requests:
        engine.add(request)
    while engine.has_work:
        decoding = len(result.answers) == len(requests)
        updates = engine.step()
        elapsed, last = time.perf_counter() - last, time.perf_counter()
        for update in updates:
            if update.error:
                raise RuntimeError(update.error)
            result.answers[update.id] += update.token_ids
        if not decoding:
            result.prefill_seconds += elapsed
        elif not finished:
            result.seconds += elapsed
            result.steps += bool(updates)
            result.rounds += len(updates)
            result.tokens += sum(len(update.token_ids) for update in updates)
        longest = max((len(result.answers[update.id]) for update in updates), default=0)
        finished = finished or longest >= requests[0].max_tokens - tail or any(update.finish for update in updates)
    gc.unfreeze()
    return result
