"""Two HTTP servers on loopback: ours around the stand-in backend, and a foreign one that a test scripts."""

import json

import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from samedraw.cli import main
from samedraw.cluster.gateway.config import GatewayConfig
from samedraw.cluster.gateway.core import Gateway
from samedraw.cluster.http_api.app import create_app
from samedraw.cluster.http_api.config import HttpConfig
from tests.cli.listening import listening
from tests.cluster.fake_backend import FakeBackend
from tests.tiny_models import VOCAB_SIZE


@pytest.fixture(scope="module")
def url(tiny_model, backend):
    twin = FakeBackend(VOCAB_SIZE, alphabet=backend.alphabet, tokens_per_step=3, step_seconds=0.001, max_model_len=200)
    gateway = Gateway(GatewayConfig(tiny_model, api_key="key"), twin)
    with listening(create_app(gateway, HttpConfig())) as url:
        yield url
    gateway.close()


class ForeignServer:
    """Takes only OpenAI's own fields, and counts tokens only at the end. `answer` makes a body's response."""

    PIECES = (
        {"choices": [{"delta": {"role": "assistant", "content": ""}}]},
        {"choices": [{"delta": {"content": "One"}}]},
        {"choices": [{"delta": {"content": " two three"}}]},
        {"choices": [{"delta": {}, "finish_reason": "stop"}]},
        {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 3}},
    )

    def __init__(self):
        self.app = Starlette(
            routes=[Route("/v1/models", self._list), Route("/v1/chat/completions", self._chat, methods=["POST"])]
        )
        self.reset()

    def reset(self):
        self.models, self.answer = ["other"], lambda body: self.events(*self.PIECES)

    @staticmethod
    def events(*events):
        lines = [": ping", *(f"data:{json.dumps(event)}" for event in events), "data: [DONE]"]
        return Response("".join(f"{line}\r\n\r\n" for line in lines), media_type="text/event-stream")

    async def _list(self, _):
        return JSONResponse({"data": [{"id": model} for model in self.models]})

    async def _chat(self, request):
        body = await request.json()
        if "cache_salt" in body or body["stream_options"] != {"include_usage": True}:
            return JSONResponse({"error": {"message": "unknown field"}}, 400)
        return self.answer(body) if body["model"] in self.models else Response(status_code=404)


@pytest.fixture(scope="module")
def _foreign():
    server = ForeignServer()
    with listening(server.app) as server.url:
        yield server


@pytest.fixture
def foreign(_foreign):
    _foreign.reset()
    return _foreign


@pytest.fixture
def bench(capsys, monkeypatch, tmp_path):
    """Runs the command in an empty folder. Returns its status, and all that it printed."""
    monkeypatch.setenv("SAMEDRAW_API_KEY", "key")
    monkeypatch.chdir(tmp_path)

    def run(*flags):
        with pytest.raises(SystemExit) as exit:
            main(["bench", *map(str, flags)])
        return exit.value.code, "".join(capsys.readouterr())

    return run
