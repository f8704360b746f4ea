import json
import os
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import grpc
import openai
import pytest

from samedraw.protos.inference_pb2_grpc import InferenceStub


class CappedServer:
    def __init__(self, process, http, channel):
        self.http, self.channel, self.stub = http, channel, InferenceStub(channel)
        self._process = process

    @contextmanager
    def spending(self):
        """Afterwards it has the server's CPU `seconds`, and those of its event loop's `longest_turn`."""
        spent = SimpleNamespace()
        self._read_meter()
        yield spent
        vars(spent).update(self._read_meter())

    def _read_meter(self):
        print(file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


@pytest.fixture(scope="session")
def server(tiny_model, pytestconfig):
    command = [sys.executable, "-m", "tests.limits.capped_server", tiny_model]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = {**os.environ, "RAYON_NUM_THREADS": "2"}  # or a tokenizer thread a core could use up the cap
    with subprocess.Popen(command, cwd=pytestconfig.rootpath, env=environment, **pipes) as process:
        try:
            http_port, grpc_port = json.loads(process.stdout.readline())
            options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
            with (
                openai.DefaultHttpxClient(base_url=f"http://127.0.0.1:{http_port}", trust_env=False) as http,
                grpc.insecure_channel(f"127.0.0.1:{grpc_port}", options) as channel,
            ):
                yield CappedServer(process, http, channel)
        finally:
            process.kill()
