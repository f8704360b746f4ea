"""Seeded random messages. Each gets an answer or a refusal that names its cause, and harms no other request."""

import math
import random
import re
from collections import Counter

import grpc
from google.protobuf.message import DecodeError

from samedraw.cluster.grpc_api import parsing
from samedraw.protos import inference_pb2 as pb
from tests.cluster.gateway.random_requests import FRACTIONS, NUMBERS, TEXTS, damage, harming_nobody
from tests.cluster.http_api.samples import QWEN

ROUNDS = 800
Status = grpc.StatusCode
SHORT = {"seed": 1, "max_tokens": 4}
CHAT = {
    "messages": [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": [{"name": "now"}]}],
    "tools": '[{"function": {"name": "now"}}]',
}
REQUESTS = [
    {"prompt": "a", "sampling": {**SHORT, "n": 2, "stop": ["b"], "logit_bias": {7: 1}, "prompt_logprobs": 1}},
    {"prompt": "a", "sampling": {**SHORT, "best_of": 3, "selector": "vote", "vote_pattern": "(a)|b"}},
    {"token_ids": {"ids": [5, 200]}, "sampling": SHORT, "resume": [{"token_ids": [9]}], "return_drafts": True},
    {"chat": CHAT, "sampling": SHORT},
    {"chat": CHAT, "sampling": SHORT, "choice": {"values": ["a"]}},
]
VALID = [(method, pb.GenerateRequest(**fields)) for method in ("Generate", "GenerateStream") for fields in REQUESTS]
VALID += [("Audit", pb.AuditRequest(request=fields, token_ids=[9])) for fields in REQUESTS[3:]]
VALID += [("Tokenize", pb.TokenizeRequest(chat=CHAT)), ("Detokenize", pb.DetokenizeRequest(token_ids=[5, 200]))]
FIELDS = {field.name for message in pb.DESCRIPTOR.message_types_by_name.values() for field in message.fields}


def draw_value(draw, field):
    values = {
        field.TYPE_STRING: TEXTS,
        field.TYPE_BOOL: [True, False],
        field.TYPE_DOUBLE: [*FRACTIONS, math.nan, math.inf],
        field.TYPE_INT32: NUMBERS,
        field.TYPE_INT64: [*NUMBERS, 2**63 - 1, -(2**63)],
    }
    return draw.choice(values[field.type])


def mutate(draw, message):
    """Set or clear one field at any depth. Those that are set already are likelier."""
    field = draw.choice([*message.DESCRIPTOR.fields, *(field for field, _ in message.ListFields() * 3)])
    value = getattr(message, field.name)
    if draw.random() < 0.1:
        message.ClearField(field.name)
    elif field.name == "logit_bias":
        value[draw.choice(NUMBERS)] = draw_value(draw, field.message_type.fields_by_name["value"])
    elif field.message_type and hasattr(value, "add"):
        mutate(draw, draw.choice(value) if value and draw.random() < 0.8 else value.add())
    elif field.message_type:
        mutate(draw, value)
    elif hasattr(value, "append"):
        value.append(draw_value(draw, field))
    else:
        setattr(message, field.name, draw_value(draw, field))


def draw_request(draw):
    method, valid = draw.choice(VALID)
    message = type(valid).FromString(valid.SerializeToString())
    for _ in range(draw.choice([1, 1, 2, 4])):
        mutate(draw, message)
    data = message.SerializeToString(deterministic=True)
    return method, type(message), damage(draw, data) if draw.random() < 0.25 else data


async def test_any_message_gets_an_answer_or_a_refusal_that_names_its_cause(make_gateway, listen, backend):
    gateway, outcomes, backend.tokens_per_step = make_gateway(chat_template=QWEN), Counter(), 8
    address = f"127.0.0.1:{(await listen(gateway)).port}"
    async with grpc.aio.insecure_channel(address) as channel, harming_nobody(gateway, backend):
        for seed in range(ROUNDS):
            method, _, data = draw_request(random.Random(seed))
            call = channel.unary_stream(f"/samedraw.v1.Inference/{method}")(data)
            try:
                assert [message async for message in call]
            except grpc.aio.AioRpcError as error:
                code, details = error.code(), error.details()
                assert code in (Status.INVALID_ARGUMENT, Status.NOT_FOUND, Status.FAILED_PRECONDITION), (seed, details)
                assert details.startswith("the request") or re.match(r"\w+", details)[0] in FIELDS, (seed, details)
            outcomes[method, await call.code()] += 1
    assert all(outcomes[method, code] > 5 for method, _ in VALID for code in (Status.OK, Status.INVALID_ARGUMENT))


def count_fields(message):
    count = 0
    for field, value in message.ListFields():
        if field.name == "logit_bias":
            count += 3 * len(value)
        elif field.message_type:
            count += sum(1 + count_fields(entry) for entry in (value if hasattr(value, "add") else [value]))
        else:
            count += len(value) if field.type == field.TYPE_STRING and not isinstance(value, str) else 1
    return count


def test_counting_fields_agrees_with_the_parser_and_survives_any_bytes():
    compared = 0
    for seed in range(3000):
        _, kind, data = draw_request(random.Random(seed))
        try:
            counted = sum(1 for _ in parsing._fields(kind.DESCRIPTOR, memoryview(data)))
        except DecodeError:
            counted = None
        try:
            message = kind.FromString(data)
        except DecodeError:
            continue
        message.DiscardUnknownFields()
        if message.SerializeToString(deterministic=True) == data:
            assert counted == count_fields(message), seed
            compared += 1
    assert compared > 2000
