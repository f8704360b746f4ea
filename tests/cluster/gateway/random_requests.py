"""What the tests of random requests share: values, damage, and a request that must come to no harm."""

import asyncio
import json
from contextlib import asynccontextmanager
from dataclasses import replace

from tests.cluster.gateway.harness import ask, metric, until

NUMBERS = [0, 0, 1, 1, 2, 3, 5, 20, 21, 257, -1, -2, 2**31 - 1, -(2**31)]
FRACTIONS = [0.0, -0.0, 0.5, 1.0, 2.0, 1e-320, 1e308, -1.5]
SCHEMAS = [{"type": "object"}, {"$ref": "#"}, {"enum": []}, {"x-guidance": 1}, {"properties": {"a": {"minimum": "a"}}}]
TEXTS = ["", " ", "a", "é😀", "\0", "\r\n", "\\", "(", "[a-c]+", "{{ 1 }}", "%s{0}", "<s><|end|>", "x" * 300, "NaN"]
TEXTS += ["user", "assistant", "tool", "vote", "sum_logprob", "2024-02-29", "0000-00-00", "[]", "[{}]", '"\\ud800"']
TEXTS += ['{"a": "\\ud800"}', '{"bos_token": []}', *map(json.dumps, SCHEMAS)]


def damage(draw, data):
    """Change, drop or repeat a few bytes."""
    start = draw.randint(0, len(data))
    end = start + draw.choice([0, 1, 1, 4, len(data)])
    return data[:start] + draw.choice([b"", draw.randbytes(draw.randint(1, 2)), data[start:end] * 2]) + data[end:]


@asynccontextmanager
async def harming_nobody(gateway, backend):
    """Meanwhile a caller keeps asking one thing, and must always get the same answer."""

    async def answer():
        return (await gateway.generate(ask(seed=1, n=2, max_tokens=40, logprobs=1))).choices

    async def keep_asking():
        while not over:
            assert await answer() == quiet
            await asyncio.sleep(0.05)

    backend.info = replace(backend.info, max_model_len=400)
    quiet, over = await answer(), False
    bystander = asyncio.create_task(keep_asking())
    try:
        yield
    finally:
        over = True
        await bystander
    await until(lambda: not backend.live and metric(gateway, "open_requests") == 0)
    assert metric(gateway, "request_errors_total", code="INTERNAL") == 0
    assert {sequence.problem(backend.info) for sequence in backend.submitted} == {None}
