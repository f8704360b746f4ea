"""Killing and freezing the server's workers. One replica takes every fault, so that the other grows old."""

import asyncio
import re
import signal
import time
from dataclasses import dataclass

from tests.cluster.servers import find_workers, is_gone

RECOVERY_SECONDS = 180
FAILOVER = re.compile(r"replica (\d+) failed, and is being rebuilt \(sequences to move: (\d+)\): (.*)")
LOST_DRAFTER = re.compile(r"a drafter failed, and .*: (.*)")


@dataclass(frozen=True)
class Fault:
    role: str  # "rank 0", "rank 1" or "drafter"
    frozen: bool

    def __str__(self):
        return f"{self.role} {'frozen' if self.frozen else 'killed'}"


@dataclass(frozen=True)
class Recovery:
    fault: Fault
    reason: str  # the server's
    moved: int | None  # sequences; None for a drafter, which holds none
    noticed_seconds: float
    rebuilt_seconds: float


def find_replicas(server):
    """Each replica's processes by role, as their connections show: a drafter calls rank 0, and rank 0 its follower."""
    targets = server.workers
    ends = {process: {(each.laddr, each.raddr) for each in process.net_connections("tcp")} for process in targets}

    def peers(process):
        far = {(each.raddr, each.laddr) for each in process.net_connections("tcp")}
        return [target for target in targets if target != process and ends[target] & far]

    replicas = []
    for drafter in find_workers(server.process.pid, "DraftWorker"):
        (leader,) = peers(drafter)
        ranks = {f"rank {number}": process for number, process in enumerate([leader, *peers(leader)])}
        replicas.append(ranks | {"drafter": drafter})
    return replicas


async def until(condition, what):
    deadline = time.monotonic() + RECOVERY_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        await asyncio.sleep(0.1)


async def inflict(fault, server, spared):
    """Returns once the server has noticed, removed the process, and rebuilt all that it lost."""
    (replica,) = [each for each in await asyncio.to_thread(find_replicas, server) if each != spared]
    victim, logged, started = replica[fault.role], len(server.log), time.monotonic()
    victim.send_signal(signal.SIGSTOP if fault.frozen else signal.SIGKILL)
    drafter = fault.role == "drafter"
    report = LOST_DRAFTER if drafter else FAILOVER
    await until(lambda: report.search(server.log, logged), f"the server to notice {fault}")
    noticed = time.monotonic()
    lost = [victim] if drafter else replica.values()
    await until(lambda: all(map(is_gone, lost)), f"the end of the processes after {fault}")
    for back in ["a drafter is back"] if drafter else ["a drafter is back", r"replica \d+ is back"]:
        await until(lambda back=back: re.search(back, server.log[logged:]), f"a rebuild after {fault}")
    *numbers, reason = report.search(server.log, logged).groups()
    return Recovery(fault, reason, int(numbers[1]) if numbers else None, noticed - started, time.monotonic() - started)
