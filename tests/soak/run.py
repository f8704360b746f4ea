"""One soak: a real server under mixed traffic, while its workers are killed and frozen."""

import asyncio
import contextlib
import itertools
import time
from dataclasses import dataclass, field

import psutil

from tests.cluster.servers import Server, find_ray_servers
from tests.soak.callers import GrpcCaller, HttpCaller
from tests.soak.faults import LOST_DRAFTER, RECOVERY_SECONDS, Fault, find_replicas, inflict, until
from tests.soak.footprint import Footprint
from tests.soak.traffic import STALLED_READER_SECONDS, Traffic, quiet_answers
from tests.soak.workload import CONTEXT, Workload

STALL_SECONDS = 5
KV_TOKENS_PER_CALLER = 20  # on each replica: well under half of what the open requests need
FLAGS = [
    *("--device", "cpu", "--replicas", 2, "--draft-placement", "remote", "--draft-tokens", 3),
    *("--max-model-len", CONTEXT),
    *("--stall-timeout", STALL_SECONDS, "--stalled-reader-timeout", STALLED_READER_SECONDS),
]
HELD = ("open_requests", "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")


@dataclass(frozen=True)
class Plan:
    """The soak goes on until it has had both its requests and its faults."""

    requests: int
    distinct: int
    callers: int
    ranks: int
    faults: tuple[Fault, ...]
    fault_seconds: float
    seed: int = 0


@dataclass
class Record:
    plan: Plan
    traffic: Traffic
    footprint: Footprint
    recoveries: list = field(default_factory=list)
    seconds: float = 0
    metrics: dict = field(default_factory=dict)  # once the traffic has ended
    rebuilt_drafts: bool = False  # whether a drafter that was rebuilt had drafts accepted
    log: str = ""
    exit_status: int | None = None


async def soak(plan, model, drafter, log):
    workload = Workload(plan.seed, plan.distinct)
    sizes = "-tp", plan.ranks, "--kv-cache-tokens", KV_TOKENS_PER_CALLER * plan.callers
    with Server(log, model, "--drafter", drafter, *sizes, *FLAGS) as server:
        answers = await quiet_answers(model, workload.cases)
        server.wait_until_ready()
        async with contextlib.AsyncExitStack() as stack:
            callers = {"gRPC": GrpcCaller(server.address), "HTTP": HttpCaller(server.url)}
            for caller in callers.values():
                stack.push_async_callback(caller.close)
            record = await _run(plan, server, workload.calls(), Traffic(callers, answers), callers["HTTP"].metrics)
        server.process.terminate()
        record.exit_status = server.process.wait(RECOVERY_SECONDS)
    return record


async def _run(plan, server, calls, traffic, metrics):
    spared, _ = find_replicas(server)
    ray = {each.name(): each for each in find_ray_servers(server.process.pid)}
    record = Record(plan, traffic, Footprint({"gateway": psutil.Process(server.process.pid)} | spared | ray))
    started = time.monotonic()

    async def call():
        while not traffic.over.is_set():
            await traffic.make(next(calls))

    async def watch():
        while True:
            record.footprint.sample()
            await asyncio.sleep(0.25)

    async def wait(seconds):
        """False if the soak has had enough by then."""
        end = time.monotonic() + seconds
        while len(record.recoveries) < len(plan.faults) or traffic.count() < plan.requests:
            if time.monotonic() >= end:
                return True
            await asyncio.sleep(0.1)
        return False

    async with asyncio.TaskGroup() as tasks:
        watching = tasks.create_task(watch())
        for _ in range(plan.callers):
            tasks.create_task(call())
        pause = plan.fault_seconds
        for fault in itertools.cycle(plan.faults):
            if not await wait(pause):
                break
            record.recoveries.append(await inflict(fault, server, spared))
            pause = max(plan.fault_seconds - record.recoveries[-1].rebuilt_seconds, 2)
        watching.cancel()
        record.log = server.log
        record.rebuilt_drafts = await _rebuilt_drafter_is_used(server, spared, metrics)
        traffic.over.set()
    record.seconds, record.metrics = time.monotonic() - started, await _at_rest(metrics)
    return record


async def _rebuilt_drafter_is_used(server, spared, metrics):
    """Metrics do not say whose drafts were accepted, so the other drafter has to go."""
    logged = len(server.log)
    spared["drafter"].kill()
    await until(lambda: LOST_DRAFTER.search(server.log, logged), "the server to miss its last drafter")
    await asyncio.sleep(0.5)  # for the guesses that it had already sent
    before = (await metrics())["accepted_tokens_total"][""]
    while "a drafter is back" not in server.log[logged:]:
        if (await metrics())["accepted_tokens_total"][""] > before:
            return True
        await asyncio.sleep(0.1)
    return False


async def _at_rest(metrics):
    """The last cancellations take a moment to reach the engines."""
    deadline = time.monotonic() + 30
    while True:
        found = await metrics()
        if time.monotonic() > deadline or not any(any(found[name].values()) for name in HELD):
            return found
        await asyncio.sleep(0.1)
