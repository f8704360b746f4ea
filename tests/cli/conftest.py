import asyncio
import io
import sys
import threading
from dataclasses import dataclass

import pytest

from samedraw.cli import main
from samedraw.cluster.gateway.config import GatewayConfig
from samedraw.cluster.gateway.core import Gateway
from samedraw.cluster.grpc_api.server import start_grpc_server
from tests.cluster.fake_backend import FakeBackend
from tests.tiny_models import VOCAB_SIZE

LETTERS = range(69, 95)  # a to z


@dataclass
class Result:
    status: int
    out: str
    err: str


@pytest.fixture(scope="module")
def backend():
    return FakeBackend(VOCAB_SIZE, alphabet=LETTERS, tokens_per_step=3, step_seconds=0.001, max_model_len=200)


@pytest.fixture(scope="module")
def address(tiny_model, backend):
    """A real gateway, on a thread, around a backend that writes random letters."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    gateway = Gateway(GatewayConfig(tiny_model, api_key="key"), backend)
    server = asyncio.run_coroutine_threadsafe(start_grpc_server(gateway, "127.0.0.1", 0), loop).result()
    yield f"127.0.0.1:{server.port}"
    asyncio.run_coroutine_threadsafe(server.stop(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    gateway.close()


@pytest.fixture
def samedraw(address, capsys, monkeypatch):
    monkeypatch.setenv("SAMEDRAW_API_KEY", "key")

    def run(command, *flags, stdin=""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode(errors="surrogateescape")), "utf-8"))
        with pytest.raises(SystemExit) as exit:
            main([command, "--address", address, *map(str, flags)])
        return Result(exit.value.code, *capsys.readouterr())

    return run
