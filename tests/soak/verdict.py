"""What a soak must show, the proof that each of its conditions arose included."""

from collections.abc import Iterator
from typing import NamedTuple

from tests.soak.faults import FAILOVER, LOST_DRAFTER
from tests.soak.run import HELD
from tests.soak.traffic import Outcome
from tests.soak.workload import KINDS, Manner

# The most that a process may gain after the warm-up. Files and threads come and go with the connections.
MOST_GROWTH = {"MiB": 4, "files": 16, "threads": 8}
EXPECTED = {
    Manner.WHOLE: Outcome.FINISHED,
    Manner.STREAM: Outcome.FINISHED,
    Manner.CANCEL: Outcome.CANCELLED,
    Manner.DEADLINE: Outcome.EXPIRED,
    Manner.PAUSE: Outcome.FINISHED,
    Manner.STALL: Outcome.DROPPED,
    Manner.BAD: Outcome.REFUSED,
}


class Finding(NamedTuple):
    passed: bool
    text: str

    def __str__(self):
        return f"{'ok  ' if self.passed else 'FAIL'} {self.text}"


def findings(record) -> Iterator[Finding]:
    for part in (_answers, _conditions, _faults, _remains):
        yield from part(record)


def _answers(record):
    count = record.traffic.count
    finished, wrong, hung = count(Outcome.FINISHED), count(Outcome.WRONG), count(Outcome.HUNG)
    due = finished + wrong + hung + count(Outcome.FAILED)
    yield Finding(count() >= record.plan.requests, f"{count()} requests in {record.seconds:.0f} s")
    yield Finding(finished >= 0.99 * due, f"{finished} of {due} valid, uncancelled requests finished")
    yield Finding(not wrong, f"{wrong} answers, whole or begun, differed from the quiet one")
    yield Finding(not hung, f"{hung} requests hung")


def _conditions(record):
    traffic, metrics = record.traffic, record.metrics
    for manner, outcome in EXPECTED.items():
        counts = [traffic.count(protocol, manner, outcome) for protocol in ("gRPC", "HTTP")]
        yield Finding(all(counts), f"{manner}: {counts[0]} {outcome} over gRPC, and {counts[1]} over HTTP")
    kinds = {kind: traffic.finished_kinds[kind] for kind in KINDS}
    yield Finding(all(kinds.values()), "finished: " + ", ".join(f"{count} {kind}" for kind, count in kinds.items()))
    for count, text in [
        (metrics["request_errors_total"]["CANCELLED"], "requests were cancelled in the server"),
        (metrics["pruned_candidates_total"][""], "candidates were pruned"),
        (metrics["cached_prompt_tokens_total"][""], "prompt tokens were cached"),
        (sum(metrics["num_preemptions_total"].values()), "preemptions, in the replicas that are left"),
        (metrics["accepted_tokens_total"][""], "draft tokens were accepted"),
        (metrics["draft_tokens_total"][""] - metrics["accepted_tokens_total"][""], "draft tokens were rejected"),
    ]:
        yield Finding(count > 0, f"{count:.0f} {text}")


def _faults(record):
    for each in record.recoveries:
        as_planned = ("made no progress" in each.reason) == each.fault.frozen
        moved = "" if each.moved is None else f", {each.moved} sequences moved"
        times = f"noticed in {each.noticed_seconds:.1f} s, rebuilt in {each.rebuilt_seconds:.1f} s"
        yield Finding(as_planned and each.moved != 0, f"{each.fault}: {times}{moved} ({each.reason})")
    yield Finding(record.rebuilt_drafts, "a drafter that was rebuilt had drafts accepted")
    unplanned = len(FAILOVER.findall(record.log) + LOST_DRAFTER.findall(record.log)) - len(record.recoveries)
    yield Finding(not unplanned, f"{unplanned} other failures of a replica or a drafter")


def _remains(record):
    held = {name: list(record.metrics[name].values()) for name in HELD}
    yield Finding(len(held["kv_cache_usage_perc"]) == 2 and not any(map(any, held.values())), f"at rest: {held}")
    for (name, unit), (warm, last) in record.footprint.ends().items():
        yield Finding(last - warm <= MOST_GROWTH[unit], f"{name}: {warm:.1f} {unit} when warm, {last:.1f} at the end")
    yield Finding(record.exit_status == 0, f"the server exited with {record.exit_status}")
