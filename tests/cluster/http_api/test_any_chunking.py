"""Seeded random replies through the whole HTTP front: events add up to the whole response, and resume anywhere."""

import random
from collections import Counter

import pytest

from tests.cluster.http_api.samples import CHAT, COMPLETION, LLAMA, NOW, QWEN, WEATHER

WORDS = ["a", " the", " ", "\n", "\n\n", "é", "😀", "\u2028", "\0", '"', "\\", "{", "}", "<", "<tool", "</thi", ";"]
MARKS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>"]


def draw_reply(draw, tagged):
    def prose():
        return "".join(draw.choices(WORDS, k=draw.randint(0, 4)) + draw.sample(MARKS, draw.random() < 0.1))

    def call():
        text = f'{{"name": "{draw.choice(["now", "weather", "other"])}", "arguments": {{"city": "語{prose()}"}}}}'
        return f"<tool_call>\n{text}\n</tool_call>{prose()}" if tagged else f"{text}; "

    opening = [draw.choice(["", f"<think>{prose()}</think>"]), prose()] if tagged else []
    return "".join([*opening, *(call() for _ in range(draw.randint(0, 2))), prose()])


def draw_options(draw, server, text):
    server.will_say(text)
    server.backend.tokens_per_step = draw.randint(1, 9)
    start = draw.randrange(len(text) + 1)
    return {
        "seed": draw.randrange(100),
        "stop": text[start : start + draw.randint(2, 6)] if draw.random() < 0.3 else None,
        "max_tokens": draw.choice([1000, 1000, draw.randint(1, len(text) + 1)]),
        "return_token_ids": True,
    }


def add(total, part, key=None):
    """As a client gathers deltas: texts and lists grow, and a tool call is found by its index."""
    if total is None or part is None:
        return part if total is None else total
    if isinstance(part, dict):
        return {key: add(total.get(key), part.get(key), key) for key in total | part}
    if key == "tool_calls":
        calls = {call["index"]: call for call in total}
        return list((calls | {call["index"]: add(calls.get(call["index"]), call) for call in part}).values())
    grows = isinstance(part, str | list) and key not in ("role", "finish_reason", "stop_reason", "prompt_token_ids")
    return total + part if grows else part


def gather(events):
    total = None
    for event in events:
        total = add(total, *event["choices"])
    return total


def said(message):
    calls = [(call["id"], call["function"]) for call in message.get("tool_calls", ())]
    return message.get("reasoning", ""), message["content"] or "", calls


@pytest.mark.parametrize(("template", "tags"), [(QWEN, "special"), (QWEN, "spelt"), (LLAMA, "added")], ids=list("abc"))
async def test_a_chats_events_add_up_and_resume_anywhere(serve, template, tags):
    server, path, seen = await serve(tags, chat_template=template), "/v1/chat/completions", Counter()
    for seed in range(40):
        draw = random.Random(seed)
        options = draw_options(draw, server, draw_reply(draw, tagged=template is QWEN))
        body = {**CHAT, **options, "tools": [WEATHER, NOW], "logprobs": True, "top_logprobs": 1}
        (whole,) = (await server.http.post(path, json=body)).json()["choices"]
        events = await server.events(path, body)
        streamed = gather(events)
        assert said(streamed["delta"]) == said(whole["message"]), seed
        assert {**streamed, "delta": None, "message": None} == {**whole, "delta": None, "message": None}, seed
        seen[whole["finish_reason"]] += 1

        before = events[: draw.randint(1, len(events))]
        have = gather(before)
        reasoning, content, calls = said(have["delta"])
        received = {
            "token_ids": have["token_ids"],
            "text_length": len(content),
            "reasoning_length": len(reasoning),
            "arguments_lengths": [len(function["arguments"]) for _, function in calls],
        }
        assert gather(before + await server.events(path, {**body, "resume": [received]})) == streamed, seed
    assert seen.keys() == {"stop", "length", "tool_calls"}


async def test_a_completions_events_add_up_and_resume_anywhere(server):
    path = "/v1/completions"
    for seed in range(60):
        draw = random.Random(seed)
        options = draw_options(draw, server, "".join(draw.choices(WORDS, k=12)))
        body = {**COMPLETION, **options, "logprobs": draw.choice([None, 0, 2]), "echo": draw.random() < 0.3}
        (whole,) = (await server.http.post(path, json=body)).json()["choices"]
        events = await server.events(path, body)
        assert gather(events) == whole, seed
        if not body["echo"]:
            before = events[: draw.randint(1, len(events))]
            received = {"token_ids": gather(before)["token_ids"], "text_length": len(gather(before)["text"])}
            assert gather(before + await server.events(path, {**body, "resume": [received]})) == whole, seed
