"""A real Serve instance from deploy/serve.yaml, which is used, scaled, harmed and at last drained, in that order."""

import contextlib
import json
import time

import anthropic
import grpc
import httpx2
import openai
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from samedraw import Client, Reply, RequestError
from samedraw.cluster.gateway.config import GatewayConfig
from samedraw.cluster.gateway.core import Gateway
from samedraw.protos import inference_pb2 as pb
from samedraw.protos.inference_pb2_grpc import InferenceStub
from samedraw.workers.config import EngineConfig
from samedraw.workers.startup import start_engine
from tests.cluster.engine_backend import EngineBackend
from tests.cluster.gateway.harness import HELLO, ask
from tests.cluster.serve.conftest import AGENT_PORT, ARGS, KEY, REPLICA_PORTS, wait_long
from tests.cluster.servers import is_gone, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]  # the first test starts a dozen processes

SHORT = {"seed": 3, "max_tokens": 12, "ignore_eos": True}
LONG = {"seed": 1, "max_tokens": 1000, "ignore_eos": True}
METADATA = [("authorization", f"Bearer {KEY}")]


@contextlib.contextmanager
def frozen(workers):
    """Whatever is sent meanwhile stays open."""
    for worker in workers:
        worker.suspend()
    try:
        yield
    finally:
        for worker in workers:
            if not is_gone(worker):
                worker.resume()


def total(instance, name, **labels):
    return sum(instance.metric(name, **labels).values())


def code_of(call, *arguments, **options):
    with pytest.raises(RequestError) as caught:
        call(*arguments, **options)
    return caught.value.code


def answer_or_none(call):
    with contextlib.suppress(RequestError):
        return call()


def tokens(reply):
    return [(choice.token_ids, choice.logprobs, choice.text) for choice in reply.choices]


async def test_both_protocols_give_the_answers_of_a_gateway_without_serve(client, http, tiny_model):
    engine = start_engine(EngineConfig(tiny_model, device="cpu", kv_cache_tokens=2048, cpu_threads=1))
    with (
        contextlib.closing(engine),
        contextlib.closing(Gateway(GatewayConfig(tiny_model), EngineBackend(engine))) as own,
    ):
        direct = await own.generate(ask("hello", n=2, logprobs=0, **SHORT))
    served = client.generate("hello", n=2, logprobs=0, **SHORT)
    assert (tokens(served), served.system_fingerprint) == (tokens(direct), direct.system_fingerprint)
    assert client.audit("hello", direct.choices[0].token_ids, **SHORT).matches
    assert client.detokenize(client.tokenize("hello"), skip_special_tokens=True) == "hello"

    api = openai.OpenAI(base_url="http://serve/v1", api_key=KEY, http_client=http)
    options = {"model": "tiny", "seed": 3, "max_tokens": 12, "extra_body": {"ignore_eos": True}}
    assert api.completions.create(prompt="hello", **options).choices[0].text == direct.choices[0].text
    chunks = api.chat.completions.create(messages=HELLO, stream=True, **options)
    said, ours = client.generate(HELLO, **SHORT).text, {"seed": 3, "ignore_eos": True}
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == said
    *_, last = api.responses.create(model="tiny", input=HELLO, max_output_tokens=12, stream=True, extra_body=ours)
    messages = anthropic.Anthropic(base_url="http://serve", api_key=KEY, http_client=http).messages
    with messages.stream(model="tiny", messages=HELLO, max_tokens=12, extra_body=ours) as stream:
        assert stream.get_final_text() == last.response.output_text == said
    assert messages.count_tokens(model="tiny", messages=HELLO).input_tokens == len(client.tokenize(HELLO))


def test_grpc_refusals_keep_their_codes_in_streams_and_unary_calls(instance, client):
    assert code_of(client.generate, "hello", temperature=-1) == "INVALID_ARGUMENT"
    assert code_of(client.generate, "hello", model="a-private-word") == "NOT_FOUND"
    assert code_of(client.generate, "hello", system_fingerprint="another") == "FAILED_PRECONDITION"
    assert code_of(client.tokenize, "x" * (7 << 20)) == "RESOURCE_EXHAUSTED"
    with pytest.raises(RequestError, match=r"^prompt .*characters"):  # past gRPC's usual 4 MiB, but within our limit
        client.tokenize("x" * (5 << 20))
    with Client(instance.address, api_key="wrong") as stranger:
        assert code_of(stranger.info) == code_of(stranger.generate, "hello") == "UNAUTHENTICATED"
    with grpc.insecure_channel(instance.address) as channel:
        with pytest.raises(grpc.RpcError) as caught:
            channel.unary_unary("/samedraw.v1.Inference/Generate")(b"\xff\xff", metadata=METADATA)
        assert caught.value.code() is grpc.StatusCode.INVALID_ARGUMENT
        assert "samedraw.v1.Inference" in ProtoReflectionDescriptorDatabase(channel).get_services()
    wait_until(lambda: "NOT_FOUND" in instance.log)
    assert "a-private-word" not in instance.log and KEY not in instance.log


def test_http_refusals_keep_their_statuses_and_probes_need_no_key(instance, http):
    def post(**fields):
        return http.post("/v1/completions", json={"prompt": "hello", **fields}, headers={"X-Request-Id": "mine"})

    refused = post(temperature=-1, stream=True)
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "temperature")
    assert refused.headers["x-request-id"] == "mine"
    assert post(model="another").status_code == 404
    assert [instance.status(path) for path in ("/v1/models", "/health", "/ready")] == [401, 200, 200]
    assert instance.status("/api/healthz", AGENT_PORT) == 200  # what the RayService's pods are probed at


def test_calls_that_found_no_replica_get_the_same_answers_through_the_fallback_proxy(instance, client):
    with Client(instance.fallback_address, api_key=KEY) as waiting:
        assert tokens(waiting.generate("hello", **SHORT)) == tokens(client.generate("hello", **SHORT))
        assert waiting.info() == client.info()
        assert code_of(waiting.generate, "hello", model="another-private-word") == "NOT_FOUND"
    assert "another-private-word" not in instance.log


@pytest.mark.parametrize("way", ["grpc stream", "grpc deadline", "http stream", "http timeout"])
def test_a_caller_that_leaves_stops_its_work(instance, client, http, way):
    aborted = total(instance, "request_success_total", finished_reason="abort")
    body = json.dumps({"prompt": "hello", "stream": way == "http stream", **LONG}).encode()

    def after_the_headers():  # HAProxy would splice such a body, and then miss the hang-up
        time.sleep(0.1)
        yield body

    request = {"content": after_the_headers(), "headers": {"Content-Length": str(len(body))}}
    with frozen(instance.workers):
        if way == "grpc stream":
            with contextlib.closing(client.stream("hello", **LONG)) as chunks:
                next(chunks)
        elif way == "grpc deadline":
            with grpc.insecure_channel(instance.address) as channel, pytest.raises(grpc.RpcError, match="DEADLINE"):
                InferenceStub(channel).Generate(pb.GenerateRequest(prompt="hello"), metadata=METADATA, timeout=1)
        elif way == "http stream":
            with http.stream("POST", "/v1/completions", **request) as response:
                assert response.status_code == 200
        else:
            with pytest.raises(httpx2.ReadTimeout):
                http.post("/v1/completions", **request, timeout=1)
        wait_until(lambda: total(instance, "request_success_total", finished_reason="abort") == aborted + 1)
    wait_until(lambda: total(instance, "open_requests") == total(instance, "num_requests_running") == 0)


def test_a_reader_that_stalls_is_dropped_and_holds_up_no_other_call(instance):
    sampling = pb.Sampling(n=8, logprobs=20, max_tokens=300, ignore_eos=True)
    with grpc.insecure_channel(instance.address, [("grpc.http2.bdp_probe", 0)]) as channel:  # so it buffers little
        stub = InferenceStub(channel)
        stalled = stub.GenerateStream(pb.GenerateRequest(prompt="hello", sampling=sampling), metadata=METADATA)
        next(stalled)
        wait_long(lambda: total(instance, "open_requests") == 0)
        assert stub.GetModelInfo(pb.GetModelInfoRequest(), metadata=METADATA, timeout=60).model == "tiny"
        with pytest.raises(grpc.RpcError, match="was not read for") as caught:
            list(stalled)
    assert caught.value.code() is grpc.StatusCode.UNAVAILABLE


def test_a_killed_worker_is_rebuilt_in_its_replicas_group_and_changes_no_answer(instance, client):
    expected, gateways = tokens(client.generate("hello", **SHORT)), instance.metric("open_requests").keys()
    with frozen(instance.workers):
        chunks = client.stream("hello", **SHORT)
        first = next(chunks)
        instance.workers[0].kill()
        wait_until(lambda: instance.status("/-/healthz", REPLICA_PORTS[0]) == 503)  # so HAProxy leaves it out
    assert tokens(Reply.join([first, *chunks])) == expected
    wait_until(lambda: instance.status("/-/healthz", REPLICA_PORTS[0]) == 200)
    assert instance.metric("open_requests").keys() == gateways


def test_a_flood_fills_the_gateways_own_queue_and_brings_a_second_replica_to_the_same_channel(instance, client, http):
    expected = client.generate("hello", **SHORT).text
    with frozen(instance.workers), contextlib.ExitStack() as open_streams:
        for _ in range(ARGS["max-num-seqs"] + ARGS["max-queued-sequences"]):
            next(open_streams.enter_context(contextlib.closing(client.stream("hello", **LONG))))
        assert code_of(client.generate, "hello") == "RESOURCE_EXHAUSTED"
        assert http.post("/v1/completions", json={"prompt": "hello"}).status_code == 429
        # The flood is one caller, though HAProxy gives each call a connection, so it makes room for another.
        next(open_streams.enter_context(contextlib.closing(client.stream("hello", user="another", **LONG))))
        wait_long(lambda: len(instance.metric("open_requests")) == 2)
        wait_until(lambda: answer_or_none(lambda: client.generate("hello", **SHORT).text) == expected)
    assert len(instance.workers) == 2  # on two cores: the workers reserved nothing beside their replicas' groups
    wait_until(lambda: total(instance, "open_requests") == 0)


def test_the_client_resumes_an_answer_whose_gateway_died(instance, client):
    expected = tokens(client.generate("hello", **SHORT))
    with Client(instance.address, api_key=KEY, resume_timeout=120) as resuming:
        with frozen(instance.workers):
            chunks = resuming.stream("hello", **SHORT)
            first = next(chunks)
            wait_until(lambda: sorted(instance.metric("open_requests").values()) == [0, 1])
            open_requests = instance.metric("open_requests")
            instance.gateway(max(open_requests, key=open_requests.get)).kill()
        assert tokens(Reply.join([first, *chunks])) == expected


def test_sigterm_to_ray_start_takes_the_replica_out_of_rotation_and_lets_a_stream_finish(instance, client):
    expected = tokens(client.generate("hello", **SHORT))
    with frozen(instance.workers):
        chunks = client.stream("hello", **SHORT)
        first = next(chunks)
        instance.node.terminate()
        wait_until(lambda: {instance.status("/-/healthz", port) for port in REPLICA_PORTS} == {503, None})
        with Client(instance.address, api_key=KEY, timeout=1) as late:
            wait_until(lambda: answer_or_none(late.info) is None)
    assert tokens(Reply.join([first, *chunks])) == expected
