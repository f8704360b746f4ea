import shutil

import httpx2
import pytest

from samedraw import LLM, Client, Reply, SamplingParams
from tests.cluster.servers import Server
from tests.tiny_adapters import with_peft
from tests.tiny_models import random_model


@pytest.mark.gpu
def test_a_gpu_worker_streams_through_ray_and_grpc_and_its_death_changes_nothing(tmp_path, tiny_model, good_drafter):
    flags = ["--drafter", good_drafter, "--draft-tokens", 3, "--max-num-seqs", 8, "--kv-cache-tokens", 16384]
    request = {"seed": 1, "max_tokens": 1000, "ignore_eos": True, "logprobs": 0}
    with Server(tmp_path / "log", tiny_model, *flags) as server:
        server.wait_until_ready()
        assert "device='cuda'" in server.log
        with Client(server.address, resume_timeout=0) as client:
            alone = client.generate("hello", **request)
            assert alone.usage.accepted_tokens > 0

            (worker,) = server.workers
            chunks = client.stream("hello", n=4, **request)
            head = [next(chunks), next(chunks)]
            worker.kill()
            assert Reply.join([*head, *chunks]).choices[0] == alone.choices[0]
            assert "is back" in server.log


@pytest.mark.gpu
def test_a_gpu_server_keeps_new_weights_and_adapters_through_sleep_and_death(tmp_path, tiny_model, good_drafter):
    request, allowed = {"seed": 1, "max_tokens": 40, "ignore_eos": True, "logprobs": 0}, tmp_path / "allowed"
    shutil.copytree(good_drafter, allowed / "new")
    with_peft(random_model(), 0).save_pretrained(allowed / "policy")
    with LLM(good_drafter, enable_lora=True, max_num_seqs=8, kv_cache_tokens=16384) as fresh:
        fresh.load_lora_adapter("policy", allowed / "policy")
        (expected,) = fresh.generate("hello", SamplingParams(**request), lora_request="policy")
    (own,) = expected.outputs
    flags = ["--enable-lora", "--enable-sleep-mode", "--max-num-seqs", 8, "--kv-cache-tokens", 16384]
    with (
        Server(tmp_path / "log", tiny_model, *flags, "--allow-updates-from", allowed) as server,
        Client(server.wait_until_ready().address) as client,
    ):

        def is_as_expected():
            reply = client.generate("hello", model="policy", **request)
            served = reply.system_fingerprint, reply.choices[0].token_ids, sum(reply.choices[0].logprobs)
            return served == (expected.system_fingerprint, own.token_ids, own.cumulative_logprob)

        client.load_lora_adapter("policy", "policy")
        assert "device='cuda'" in server.log and not is_as_expected()
        client.update_weights("new")
        assert is_as_expected()
        for route in ("sleep", "wake_up"):
            httpx2.post(f"{server.url}/{route}", trust_env=False, timeout=60).raise_for_status()
        assert is_as_expected()
        server.workers[0].kill()
        assert is_as_expected() and "is back" in server.log
