"""One real server whose drafter has two ranks of its own, one of which is frozen. The soak has drafters rebuilt."""

import signal
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from samedraw import Client
from tests.cluster.servers import Server, find_workers, is_gone, wait_until

FLAGS = "--device cpu --kv-cache-tokens 2048 --draft-placement remote --draft-tensor-parallel-size 2 --draft-tokens 3"
REQUEST = {"seed": 1, "max_tokens": 30, "ignore_eos": True, "logprobs": 0, "repetition_penalty": 1.1}


def generate_slowly(client, target):
    """Two ranks are slower than so tiny a target, unless it runs in short bursts."""
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(client.generate, "hello", **REQUEST)
        while not reply.done():
            target.suspend()
            time.sleep(0.05)
            target.resume()
            time.sleep(0.003)
    return reply.result()


def drafter_failures(server):
    with urllib.request.urlopen(f"{server.url}/metrics") as metrics:
        lines = metrics.read().decode().splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith("samedraw_drafter_failures_total"))


@pytest.mark.slow
def test_the_answer_is_the_same_when_two_ranks_draft_freeze_and_are_gone(tiny_model, good_drafter, tmp_path):
    with (
        Server(tmp_path / "log", tiny_model, "--drafter", good_drafter, "--stall-timeout", 3, *FLAGS.split()) as server,
        Client(server.wait_until_ready().address, resume_timeout=0) as client,
    ):
        (target,), ranks, replies = server.workers, find_workers(server.process.pid, "DraftWorker"), []
        assert len(ranks) == 2

        def drafts_are_accepted():
            replies.append(generate_slowly(client, target))
            return replies[-1].usage.accepted_tokens > 0

        wait_until(drafts_are_accepted)
        ranks[0].send_signal(signal.SIGSTOP)
        replies.append(frozen := client.generate("hello", **REQUEST))
        wait_until(lambda: all(map(is_gone, ranks)) and drafter_failures(server) == 1)
        plain = client.generate("hello", **REQUEST)
        assert frozen.usage.drafted_tokens == plain.usage.drafted_tokens == 0
        assert all(reply.choices == plain.choices for reply in replies)
        assert "made no progress" in server.log and server.workers == [target]

        descendants = server.descendants
        server.process.terminate()
        assert server.process.wait() == 0
        assert all(map(is_gone, descendants))
        assert "Traceback" not in server.log
