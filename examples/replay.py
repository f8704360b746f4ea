"""Replay an answer from its seed, among other requests. Start `samedraw serve` first. Argument: its gRPC address."""

import sys
from concurrent.futures import ThreadPoolExecutor

from samedraw import Client

with Client(*sys.argv[1:]) as client, ThreadPoolExecutor(8) as pool:

    def write(seed=None):
        return client.generate("Once upon a time", seed=seed, max_tokens=32, logprobs=0).choices[0]

    first = write()  # the server picks a seed, and reports it
    print(f"seed {first.seed}: {first.text!r}")

    again, *others = pool.map(write, [first.seed, *range(7)])
    assert (again.token_ids, again.logprobs) == (first.token_ids, first.logprobs)
    print(f"The same tokens and logprobs came again, beside {len(others)} other requests.")
