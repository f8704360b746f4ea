"""What one caller, or a web page, can learn or use of another's."""

import socket
from contextlib import closing

import psutil
import pytest

from samedraw import AsyncClient
from samedraw.cluster.gateway.caller import Caller, peer_address, share_name
from samedraw.cluster.grpc_api.server import start_grpc_server
from samedraw.cluster.http_api.config import HttpConfig
from tests.cluster.gateway.harness import ask, listen, metric  # noqa: F401
from tests.cluster.http_api.samples import CHAT, COMPLETION

# An API key and a request's fields. Those of one row share cached prefixes, and no others do.
SCOPES = [
    [("a", {}), ("a", {"user": ""})],
    [("b", {})],
    [("a", {"user": "one"}), ("a", {"user": "one", "priority": 1})],
    [("a", {"user": "two"})],
    [("b", {"user": "one"})],
    [("a", {"cache_salt": "one"}), ("a", {"cache_salt": "one", "user": "two"})],
    [("b", {"cache_salt": "one"})],
]


async def test_prefixes_are_shared_within_one_caller_on_every_route_and_no_further(serve, listen):  # noqa: F811
    server = await serve(api_key=("a", "b"))
    address = f"127.0.0.1:{(await listen(server.gateway)).port}"
    routes = [
        ("/v1/completions", {"prompt": ["a", "b"], "stream": True}),
        ("/v1/completions", {**COMPLETION, "echo": True, "logprobs": 1, "max_tokens": 0}),
        ("/v1/chat/completions", CHAT),
        ("/v1/messages", CHAT),
        ("/v1/responses", {"input": "a"}),
        ("/v1/audit", {**COMPLETION, "seed": 1, "token_ids": [7]}),
        ("/v1/audit", {**CHAT, "seed": 1, "token_ids": [7]}),
    ]
    salts = []
    for callers in SCOPES:
        server.backend.submitted.clear()
        for key, fields in callers:
            for path, body in routes:
                response = await server.http.post(path, json=body | fields, headers={"x-api-key": key})
                assert response.status_code == 200, response.text
            async with AsyncClient(address, api_key=key) as client:
                await client.generate("a", max_tokens=1, **fields)
                await client.audit("a", [7], seed=1, **fields)
        (salt,) = {sequence.cache_salt for sequence in server.backend.submitted}
        salts.append(salt)
    assert len(set(salts)) == len(SCOPES)


async def test_a_safety_identifier_is_a_user_and_with_both_either_tells_callers_apart(server):
    names = [("x", None), (None, "x"), ("x", "y"), ("x", "z"), ("y", "z"), (None, None)]
    for user, identifier in names:
        await server.http.post("/v1/completions", json={**COMPLETION, "user": user, "safety_identifier": identifier})
    salts = [sequence.cache_salt for sequence in server.backend.submitted]
    assert salts[0] == salts[1] and len(set(salts)) == len(names) - 1


@pytest.mark.parametrize(("host", "shares"), [("10.0.0.1", 1), ("127.0.0.1", 2), ("::1", 2), ("::ffff:127.0.0.1", 2)])
def test_the_engine_is_shared_by_user_or_else_by_address_or_on_one_machine_by_connection(host, shares):
    callers = [Caller(address=peer_address(host, port)) for port in (1, 2)]
    assert len({share_name(caller, None) for caller in callers}) == shares
    assert len({share_name(caller, user) for caller in callers for user in "abc"}) == 3


async def test_behind_a_proxy_callers_are_told_apart_by_the_first_forwarded_address(server):
    chains = ["192.0.2.1", "192.0.2.1 , 192.0.2.9", "192.0.2.2, 192.0.2.9", ""]
    for chain in chains:
        await server.http.post("/v1/completions", json=COMPLETION, headers={"X-Forwarded-For": chain})
    shares = [sequence.caller for sequence in server.backend.submitted]
    assert shares[0] == shares[1] and len(set(shares)) == len(chains) - 1
    assert len({sequence.cache_salt for sequence in server.backend.submitted}) == 1


async def test_a_request_that_lost_its_key_on_the_way_shares_with_nobody(serve):
    server = await serve(api_key="a")
    for _ in range(2):
        await server.gateway.generate(ask())
    assert len({sequence.cache_salt for sequence in server.backend.submitted}) == 2


async def test_only_a_right_key_is_let_in(serve):
    server = await serve(api_key=("secret\n", "other"))

    async def status(**headers):
        return (await server.http.get("/v1/models", headers=headers)).status_code

    assert [await status(authorization=value) for value in ("bearer secret", "Bearer other")] == [200, 200]
    assert await status(authorization="Bearer stale", **{"x-api-key": "other"}) == 200
    for value in ("", "secret", "Bearer", "Bearer secre", "Basic secret", "Bearer secret other"):
        assert await status(authorization=value) == 401


@pytest.mark.parametrize(
    ("settings", "headers", "status"),
    [
        ({}, {"origin": "https://site.example", "content-type": "text/plain"}, 403),
        ({}, {"origin": "null"}, 403),
        ({}, {"origin": "http://localhost:1"}, 403),
        ({}, {"host": "site.example:8000", "origin": "http://site.example:8000"}, 403),
        ({}, {"host": "localhost.site.example"}, 403),
        ({}, {"content-type": "application/x-www-form-urlencoded"}, 200),  # curl -d
        ({}, {"host": "LocalHost:1", "origin": "http://LocalHost:1"}, 200),
        ({}, {"host": "[::1]:8000"}, 200),
        ({}, {"host": "host.docker.internal:8000"}, 200),
        ({"allowed_hosts": ("llm.example",)}, {"host": "llm.example:443"}, 200),
        ({"allowed_origins": ("https://site.example",)}, {"origin": "https://site.example"}, 200),
        ({"host": "0.0.0.0"}, {"host": "llm.example"}, 200),
        ({"host": "0.0.0.0"}, {"origin": "https://site.example"}, 403),
        ({"api_key": "a"}, {"host": "llm.example", "origin": "https://site.example", "x-api-key": "a"}, 200),
    ],
)
async def test_another_sites_page_cannot_use_a_server_with_no_key(serve, settings, headers, status):
    server = await serve(**settings) if "api_key" in settings else await serve(http=HttpConfig(**settings))
    response = await server.http.post("/v1/completions", content=b'{"prompt": "a"}', headers=headers)
    assert (response.status_code, bool(server.backend.submitted)) == (status, status == 200)
    assert metric(server.gateway, "request_errors_total", code="PERMISSION_DENIED") == (status == 403)
    assert (await server.http.get("/metrics", headers=headers)).status_code == status


@pytest.mark.parametrize(("host", "expected"), [("0.0.0.0", "0.0.0.0"), ("localhost", "127.0.0.1")])
async def test_grpc_listens_at_the_one_address_that_http_does(serve, host, expected):
    grpc = await start_grpc_server((await serve(api_key="a")).gateway, host, 0)
    try:
        sockets = [each for each in psutil.Process().net_connections() if each.laddr.port == grpc.port]
        assert [each.laddr.ip.removeprefix("::ffff:") for each in sockets] == [expected]
        with closing(socket.create_connection(("127.0.0.1", grpc.port))):
            pass
    finally:
        await grpc.stop()
