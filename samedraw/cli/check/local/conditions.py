"""Rows that send the work under some condition, and show that the condition held."""

import uuid

from samedraw.cli.check.local.session import Run, Session
from samedraw.cli.check.report import Finding, Result

TRIES = 3  # for conditions that depend on timing
_LEAST_SHARING = 1.2  # sequences a step, prefill steps counted
_CROWD = 24  # requests, for a pool that holds about ten


async def first_answers(session: Session) -> Finding:
    run = await session.send(session.work.cases, at_once=1)
    evidence = f"{len(run.answers)} requests, {run.total('completion_tokens')} tokens"
    return session.judge(run, evidence, result=Result.REFERENCE)


async def alone(session: Session, with_long: bool = True) -> Finding:
    work = session.work
    run = await session.send(work.cases if with_long else work.short, at_once=1)
    workers = f"{count} workers, " if (count := len(session.workers())) > 1 else ""
    if session.settings.engine.fixed_draft_tokens == 0:
        return session.judge(run, f"{workers}{len(run.answers)} requests")
    return session.judge(run, workers + _drafts(run), happened=run.total("accepted_tokens") > 0)


async def together(session: Session, size: int) -> Finding:
    for _ in range(TRIES):
        run = await session.send(session.work.batch(size), at_once=size)
        sharing = run.rounds / max(run.steps, 1)
        evidence = f"{sharing:.1f} sequences a step" + (f", {_drafts(run)}" if run.total("drafted_tokens") else "")
        if (finding := session.judge(run, evidence, sharing >= _LEAST_SHARING)).result is not Result.INCONCLUSIVE:
            break
    return finding


async def cached_prefixes(session: Session) -> Finding:
    if not session.settings.gateway.enable_prefix_caching:
        return Finding(Result.SKIPPED, "prefix caching is off")
    cases, salt = session.work.cases, uuid.uuid4().hex
    await session.send([case.changed(max_tokens=1) for case in cases], len(cases), salt)
    run = await session.send(cases, len(cases), salt)
    cached = run.total("cached_tokens")
    return session.judge(run, f"{cached} of {run.total('prompt_tokens')} prompt tokens were cached", cached > 0)


async def chunked_prefill(session: Session) -> Finding:
    run = await session.send([session.work.medium], at_once=1)
    steps = run.steps - run.rounds + 1  # the last chunk is the first round
    return session.judge(run, f"a prompt of {run.total('prompt_tokens')} tokens took {steps} steps", steps > 1)


async def preemption(session: Session) -> Finding:
    work = session.work
    for _ in range(TRIES):
        run = await session.send([work.medium, *work.shorts(_CROWD)], at_once=1 + _CROWD)
        finding = session.judge(run, f"{run.preemptions} preemptions", run.preemptions > 0)
        if finding.result is not Result.INCONCLUSIVE:
            break
    return finding


def _drafts(run: Run) -> str:
    return f"{run.total('accepted_tokens')} of {run.total('drafted_tokens')} drafts accepted"
