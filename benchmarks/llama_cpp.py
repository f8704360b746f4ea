"""Runs llama.cpp's server on loopback. Of its programs, only this one verifies drafts by rejection sampling."""

import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from benchmarks.workload import Run
from samedraw.workers.protocol import SequenceRequest


class LlamaServer:
    def __init__(self, port: int) -> None:
        self._port = port

    def is_ready(self) -> bool:
        with suppress(ConnectionError):
            return self._call("GET", "/health").get("status") == "ok"
        return False

    def answer(self, request: SequenceRequest) -> Run:
        """By its own clock, which leaves out HTTP. As with ours, the first token counts as part of the prompt."""
        body = {
            "prompt": request.prompt,
            "seed": request.seed,
            "n_predict": request.max_tokens,
            "cache_prompt": False,
            "samplers": ["temperature", "top_p"],
            "temperature": request.sampling.temperature,
            "top_p": request.sampling.top_p,
        }
        reply = self._call("POST", "/completion", json.dumps(body))
        if "timings" not in reply:
            raise SystemExit(f"llama-server refused a request: {reply}")
        timings = reply["timings"]
        tokens = timings["predicted_n"] - 1
        return Run(
            prefill_seconds=timings["prompt_ms"] / 1000,
            seconds=timings["predicted_ms"] / 1000,
            rounds=tokens - timings.get("draft_n_accepted", 0),
            tokens=tokens,
        )

    def _call(self, method: str, path: str, body: str | None = None) -> Any:
        with closing(HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request(method, path, body)
            return json.load(connection.getresponse())


@contextmanager
def llama_server(folder: Path, flags: str, threads: int) -> Iterator[LlamaServer]:
    """`folder` holds the program `llama-server`, and the files that `flags` name."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    fixed = f"--host 127.0.0.1 --port {port} --offline -t {threads} -td {threads} -np 1 -c 1024 --cache-ram 0"
    command = ["./llama-server", *fixed.split(), *flags.split()]
    environment = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}  # huge pages, as our weights have
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        try:
            server = LlamaServer(port)
            while not server.is_ready():
                if process.poll() is not None:
                    log.seek(0)
                    raise SystemExit(f"llama-server {flags} ended: {log.read()[-500:].decode(errors='replace')}")
                time.sleep(0.1)
            yield server
        finally:
            process.kill()
            process.wait()
