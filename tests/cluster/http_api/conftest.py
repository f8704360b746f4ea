"""The real app and gateway behind uvicorn, with a stand-in for the replicas."""

import asyncio
import json
import socket
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

import openai
import pytest
import uvicorn
from tokenizers import Tokenizer

from samedraw.cluster.gateway.config import GatewayConfig
from samedraw.cluster.gateway.core import Gateway
from samedraw.cluster.http_api.config import HttpConfig
from samedraw.cluster.http_api.server import uvicorn_config
from tests.cluster.fake_backend import FakeBackend
from tests.cluster.http_api.samples import MODEL
from tests.tiny_models import END_OF_TURN, EOS, save_tokenizer

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>"]


@dataclass
class Server:
    gateway: Gateway
    backend: FakeBackend
    tokenizer: Tokenizer
    port: int
    client: openai.AsyncOpenAI
    http: openai.DefaultAsyncHttpxClient
    uvicorn: uvicorn.Server

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def will_say(self, text):
        self.backend.script = self.encode(text)

    @property
    def last_prompt(self):
        return self.tokenizer.decode(self.backend.submitted[-1].prompt, skip_special_tokens=False)

    async def events(self, path, body):
        response = await self.http.post(path, json={**body, "stream": True})
        assert response.headers["content-type"].startswith("text/event-stream"), response.text
        *events, done = [line.removeprefix("data: ") for line in response.text.splitlines() if line]
        assert done == "[DONE]"
        return [json.loads(event) for event in events]


@pytest.fixture(scope="session")
def model_folders(tmp_path_factory):
    """By how the tokenizer has the tags: as added tokens, as special ones, or not at all."""
    folders = {}
    for tags in ("added", "special", "spelt"):
        folder = folders[tags] = tmp_path_factory.mktemp(tags)
        save_tokenizer(folder)
        (folder / "config.json").write_text(json.dumps({"model_type": "llama", "eos_token_id": [EOS, END_OF_TURN]}))
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_tokens(TAGS if tags == "added" else [])
        tokenizer.add_special_tokens(TAGS if tags == "special" else [])
        tokenizer.save(str(folder / "tokenizer.json"))
    return folders


@asynccontextmanager
async def serving(folder, http, backend_options, settings):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    letters = tokenizer.encode("abcdefgh ,.é", add_special_tokens=False).ids
    backend = FakeBackend(tokenizer.get_vocab_size(), eos_token_id=EOS, alphabet=letters, **backend_options)
    gateway = Gateway(GatewayConfig(str(folder), served_model_name=MODEL, **settings), backend)
    config = uvicorn_config(gateway, http)
    config.load()
    server = uvicorn.Server(config)
    server.lifespan = config.lifespan_class(config)
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    port = listener.getsockname()[1]
    await server.startup([listener])
    url = f"http://127.0.0.1:{port}"
    try:
        async with openai.DefaultAsyncHttpxClient(base_url=url, trust_env=False, verify=False) as session:
            client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0, http_client=session)
            yield Server(gateway, backend, tokenizer, port, client, session, server)
    finally:
        server.servers[0].close()
        await gateway.drain(0)
        await asyncio.gather(*server.server_state.tasks)
        gateway.close()


@pytest.fixture
async def serve(model_folders):
    async with AsyncExitStack() as stack:

        async def start(tags="added", http=None, backend=None, **settings):
            context = serving(model_folders[tags], http or HttpConfig(), backend or {}, settings)
            return await stack.enter_async_context(context)

        yield start


@pytest.fixture
async def server(serve):
    return await serve()
