"""Real actors on a real Ray, most of them around an engine with no model."""

import asyncio
import functools
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import ray

from samedraw.cluster.runtime.connection import RayConnection
from samedraw.cluster.runtime.placement import place_in_group, place_on_cluster
from samedraw.cluster.runtime.pool import Pool
from samedraw.cluster.runtime.private_ray import PrivateRay
from samedraw.cluster.runtime.process_settings import ProcessSettings
from samedraw.cluster.runtime.replica import RayReplica
from samedraw.cluster.runtime.worker import load_engine
from samedraw.workers.config import DoesNotFitError, EngineConfig, StartupError
from samedraw.workers.protocol import Finish, Sampling
from tests import hub
from tests.cluster.runtime.stand_ins import (
    HANGS,
    RAISES,
    Inbox,
    build_stand_in,
    build_with_broken_drafter,
    sequence,
    until,
)
from tests.cluster.servers import find_ray_servers, find_workers

PROCESS = ProcessSettings(download_dir="/models/hub")
SMALL_POOL = {"device": "cpu", "max_model_len": 256, "kv_cache_tokens": 1024}


@pytest.fixture(scope="module")
def head():
    """The address of a cluster whose one node has two CPUs. This process has joined it as an operator's would."""
    paths = filter(None, [str(Path(__file__).parents[3]), os.environ.get("PYTHONPATH")])
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(paths)):
        node = PrivateRay(num_cpus=2, num_gpus=0)
        address = node.wait_for_address()
        connection = RayConnection(address, wait_seconds=0)
        asyncio.run(connection.connect())
        yield address
        connection.close()
        node.close()


@pytest.fixture
async def pool(head):
    pool = Pool(recovery_seconds=60)
    yield pool
    await pool.close()
    await until(lambda: not find_workers() and ray.available_resources().get("CPU") == 2)


async def start(pool, model="stand-in", replicas=1, stall_seconds=30, group=None, build=build_stand_in, **fields):
    config = EngineConfig(model, **fields)
    placements = place_in_group(config, replicas, group) if group else await place_on_cluster(config, replicas, 10)
    await pool.start([functools.partial(RayReplica, each, stall_seconds, PROCESS, build) for each in placements])


def rank_pid(capsys, rank):
    return int(re.search(rf"\rloading rank {rank} in (\d+) with 1 threads", capsys.readouterr().err)[1])


async def test_workers_answer_report_their_state_and_obey_cancellation(pool, capsys):
    await start(pool, replicas=2)
    assert len(find_workers()) == capsys.readouterr().err.count("from /models/hub") == 2
    endless = Inbox(pool, sequence("endless", max_tokens=10**6))
    short = Inbox(pool, sequence("a", 1), sequence("b", 2))
    await until(lambda: short.over and endless.tokens[0])
    assert short.exact and sorted(stats.running for stats in pool.stats().values()) == [0, 1]
    pool.cancel(["endless"])
    await until(lambda: not any(stats.running for stats in pool.stats().values()))


@pytest.mark.parametrize(("rank", "harm"), [(1, signal.SIGKILL), (0, signal.SIGSTOP), (1, signal.SIGSTOP)])
async def test_a_killed_or_frozen_rank_is_replaced_with_its_group_and_the_answer_goes_on(pool, capsys, rank, harm):
    await start(pool, tensor_parallel_size=2, stall_seconds=1)
    group = find_workers()
    inbox = Inbox(pool, sequence("a", max_tokens=600 if rank and harm == signal.SIGSTOP else 50))
    await until(lambda: inbox.tokens[0])
    os.kill(rank_pid(capsys, rank), harm)
    await until(lambda: not any(process.is_running() for process in group) and inbox.over)
    assert inbox.exact


def test_an_idle_private_ray_leaves_the_cores_to_the_engines(head):
    servers = find_ray_servers()
    before = sum(sum(each.cpu_times()[:2]) for each in servers)
    time.sleep(1)
    assert len(servers) == 2 and sum(sum(each.cpu_times()[:2]) for each in servers) - before < 0.25


async def test_a_stuck_step_counts_as_a_stall_and_idleness_does_not(pool, caplog):
    await start(pool, tensor_parallel_size=2, stall_seconds=1)
    await asyncio.sleep(2)
    assert pool.ready and "failed" not in caplog.text
    Inbox(pool, sequence("stuck", HANGS))
    await until(lambda: "rank 0 made no progress for 1 s" in caplog.text)


async def test_a_request_that_breaks_the_engine_fails_alone(pool, caplog):
    await start(pool)
    neighbour, poison = Inbox(pool, sequence("neighbour")), Inbox(pool, sequence("poison", RAISES))
    await until(lambda: neighbour.over and poison.over)
    assert neighbour.exact and poison.updates["poison"][-1].finish is Finish.ERROR
    assert "RuntimeError: an illegal memory access" in caplog.text


@pytest.mark.parametrize(("rank", "stall_seconds", "reason"), [(0, 60, "monitoredBarrier"), (1, 2, "made no progress")])
async def test_a_drafter_that_raises_on_one_rank_fails_the_replica_before_it_writes_a_token(
    pool, caplog, tiny_model, good_drafter, rank, stall_seconds, reason
):
    """The ranks are then at different collectives, and to go on would mix one's activations with another's."""
    fields = {"tensor_parallel_size": 2, "drafter": good_drafter, "draft_tokens": 2, **SMALL_POOL}
    await start(pool, tiny_model, 1, stall_seconds, build=functools.partial(build_with_broken_drafter, rank), **fields)
    inbox = Inbox(pool, sequence("a"))
    await until(lambda: not pool.ready)
    assert reason in caplog.text and inbox.tokens == [[]] and not inbox.over


@pytest.mark.parametrize(
    ("model", "kind", "message"),
    [("refused", DoesNotFitError, "^the weights need 2 GiB$"), ("too-large", StartupError, "too little memory$")],
)
async def test_a_rank_that_cannot_load_stops_the_start_with_one_line(pool, model, kind, message):
    with pytest.raises(kind, match=message):
        await start(pool, model, tensor_parallel_size=2)


async def test_a_sigterm_that_lands_in_a_finaliser_ends_the_worker_without_a_word(pool, capsys):
    """Ray sends one just as a worker that has been let go is freeing its engine."""
    with pytest.raises(StartupError, match="rank 0 died"):
        await start(pool, "terminated")
    assert "Traceback" not in capsys.readouterr().err


async def test_a_worker_that_ray_cannot_make_stops_the_start_with_the_cause(pool, monkeypatch):
    class Missing:
        def __init__(self, *arguments):
            raise ModuleNotFoundError("No module named 'samedraw'")

        def introduce(self): ...

    monkeypatch.setattr(RayReplica, "_worker", ray.remote(Missing))
    with pytest.raises(
        StartupError, match=r"^a worker did not start: ModuleNotFoundError: No module named 'samedraw'$"
    ):
        await start(pool)


async def test_a_start_that_is_cancelled_while_ray_makes_its_group_leaves_nothing_reserved(head, monkeypatch):
    groups, cancelled, make = [], threading.Event(), ray.util.placement_group

    def make_slowly(*arguments):
        groups.append(make(*arguments))
        cancelled.wait()
        return groups[0]

    monkeypatch.setattr(ray.util, "placement_group", make_slowly)
    (placement,) = await place_on_cluster(EngineConfig("model"), 1, 10)
    reserving = asyncio.create_task(placement.reserve().__aenter__())
    await until(lambda: groups)
    reserving.cancel()
    cancelled.set()
    await until(lambda: ray.util.placement_group_table(groups[0])["state"] == "REMOVED")


def test_a_cluster_with_another_ray_is_refused_with_both_versions(head, tiny_model):
    code = "import ray, samedraw.cli; ray.__version__ = '1.0'; samedraw.cli.main()"
    command = [sys.executable, "-c", code, "serve", tiny_model, "--ray-address", head, "--port=0", "--grpc-port=0"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert re.search(rf"^samedraw: cannot join .* Ray: {ray.__version__} .* Ray: 1.0 ", result.stderr, re.MULTILINE)


async def test_a_layout_that_the_cluster_cannot_hold_fails_instead_of_pending(head):
    with pytest.raises(StartupError, match=r"needs 2 GPUs .* but 0 are free on 1 node$"):
        await place_on_cluster(EngineConfig("model", device="cuda", tensor_parallel_size=2), 1, wait_seconds=0.5)


async def test_workers_use_and_are_rebuilt_in_a_group_that_holds_every_core(pool, capsys):
    group = ray.util.placement_group([{"CPU": 1}, {"CPU": 0.5}, {"CPU": 0.5}])
    with pytest.raises(StartupError, match="needs 4 bundles"):
        await start(pool, tensor_parallel_size=4, group=group)
    await start(pool, tensor_parallel_size=2, group=group)
    os.kill(rank_pid(capsys, 0), signal.SIGKILL)
    inbox = Inbox(pool, sequence("a"))
    await until(lambda: inbox.over)
    assert inbox.exact
    await pool.close()
    ray.util.remove_placement_group(group)


async def test_answers_outlive_a_node_and_its_replica_returns_on_a_new_one(head, pool):
    node = PrivateRay(gcs_address=head, num_cpus=2, num_gpus=0)
    try:
        node.wait_for_address()
        await until(lambda: ray.available_resources()["CPU"] == 4)
        await start(pool, replicas=2)
        assert len({worker.ppid() for worker in find_workers()}) == 2
        inboxes = [Inbox(pool, sequence(f"s{seed}", seed, max_tokens=500)) for seed in range(4)]
        await until(lambda: all(inbox.tokens[0] for inbox in inboxes))
    finally:
        node.close()
    await until(lambda: all(inbox.over for inbox in inboxes))
    assert all(inbox.exact for inbox in inboxes)
    assert pool.ready and len(pool.stats()) == 1

    node = PrivateRay(gcs_address=head, num_cpus=2, num_gpus=0)
    try:
        await until(lambda: len(pool.stats()) == 2)
        await pool.close()
    finally:
        node.close()


async def test_each_rank_sees_only_its_own_gpu_even_where_ray_is_told_not_to_mask_them(head, pool, capsys, monkeypatch):
    monkeypatch.setenv("RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES", "1")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    node = PrivateRay(gcs_address=head, num_cpus=0, num_gpus=2)
    try:
        node.wait_for_address()
        await start(pool, device="cuda", tensor_parallel_size=2)
        assert sorted(re.findall(r"on GPUs \[(.*?)\]", capsys.readouterr().err)) == ["0", "1"]
        await pool.close()
    finally:
        node.close()


@pytest.fixture(scope="module")
def smollm_requests():
    sampling = Sampling(temperature=0.7, top_p=0.95)
    return [
        sequence("story", 1, 6, [6403, 1980, 253, 655, 28, 665, 436, 253], sampling=sampling, top_logprobs=2),
        sequence("repeats", 2, 6, [504, 2240, 28] * 8, sampling=sampling, prompt_logprobs=True),
    ]


def bits(updates):
    """All that a sequence's updates say of its answer, whatever steps they came in."""
    fields = ("token_ids", "logprobs", "top_logprobs", "prompt_logprobs")
    return {name: [value for update in updates for value in getattr(update, name) or ()] for name in fields}


@pytest.fixture(scope="module")
def smollm_in_one_process(smollm_requests):
    engine = load_engine(EngineConfig(hub.pinned(hub.SMOLLM2), drafter="none", **SMALL_POOL), None)
    for request in smollm_requests:
        engine.add(request)
    updates = []
    while engine.has_work:
        updates += engine.step()
    engine.close()
    return [bits([update for update in updates if update.id == request.id]) for request in smollm_requests]


@pytest.mark.hub
@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.slow
async def test_a_real_model_gives_the_same_bits_on_any_number_of_actors(
    pool, smollm_requests, smollm_in_one_process, ranks
):
    """It has 9 query heads and 3 KV heads, so 2 ranks split them unevenly and 4 outnumber the KV heads."""
    await start(
        pool,
        hub.pinned(hub.SMOLLM2),
        stall_seconds=60,
        build=load_engine,
        tensor_parallel_size=ranks,
        draft_tokens=2,
        **SMALL_POOL,
    )
    assert len(find_workers()) == ranks
    inboxes = [Inbox(pool, request) for request in smollm_requests]
    await until(lambda: all(inbox.over for inbox in inboxes), seconds=200)
    answers = [bits(updates) for inbox in inboxes for updates in inbox.updates.values()]
    assert answers == smollm_in_one_process and len(answers[0]["logprobs"]) == 6
