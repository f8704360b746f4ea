"""What the probes have in common: their prompt, sending many requests, and what a failed one means."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from tqdm import tqdm

from samedraw.cli.check.report import Finding, Result
from samedraw.cli.check.url.endpoint import BUSY_STATUSES
from samedraw.cli.request_failed import RequestFailed

T = TypeVar("T")

# It leaves a model much to choose, whether it is continued or answered.
OPEN_PROMPT = "Here are twenty random words, unrelated to each other:"
SAMPLE_TOKENS = 24
CHOICES = 8


async def send_all(requests: Sequence[Callable[[], Awaitable[T]]], at_once: int) -> list[T]:
    """The first failure cancels the rest."""
    places = asyncio.Semaphore(at_once)

    async def send(request: Callable[[], Awaitable[T]]) -> T:
        async with places:
            result = await request()
        bar.update()
        return result

    with tqdm(total=len(requests), unit="request", leave=False, disable=None) as bar:
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(send(request)) for request in requests]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


def finding_for(error: RequestFailed) -> Finding:
    if error.refused:
        return Finding(Result.SKIPPED, f"the server refuses it: {error}")
    if error.http_status in BUSY_STATUSES:
        return Finding(Result.INCONCLUSIVE, f"the server stayed too busy: {error}")
    return Finding(Result.FAIL, f"a request failed: {error}")
