"""Take the best two of eight answers, and replay one. Start `samedraw serve` first. Argument: its gRPC address."""

import sys

from samedraw import Client

messages = [{"role": "user", "content": "Suggest a name for a bakery."}]

with Client(*sys.argv[1:]) as client:
    reply = client.generate(messages, best_of=8, n=2, seed=7, max_tokens=24)
    for choice in reply.choices:
        print(f"mean logprob {choice.score:.2f}, seed {choice.seed}: {choice.text!r}")

    winner = reply.choices[0]
    alone = client.generate(messages, seed=winner.seed, date=reply.date, max_tokens=24)
    assert alone.text == winner.text
    print(
        f"The winner alone took {alone.usage.completion_tokens} tokens; all eight took {reply.usage.completion_tokens}."
    )
