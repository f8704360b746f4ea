"""The full soak: `make soak`. docs/cluster.md describes it."""

import argparse
import asyncio
import shutil
import sys
import tempfile
from pathlib import Path

from tests.soak.faults import Fault
from tests.soak.run import Plan, soak
from tests.soak.verdict import findings
from tests.tiny_models import save_random_model

FAULTS = tuple(Fault(role, frozen) for frozen in (False, True) for role in ("rank 0", "drafter", "rank 1"))


def main():
    parser = argparse.ArgumentParser("python -m tests.soak", description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--fault-seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    plan = Plan(distinct=300, callers=128, ranks=2, faults=FAULTS, **vars(arguments))

    folder = Path(tempfile.mkdtemp(prefix="soak-"))
    print(f"The server's log is {folder / 'log'}. It is kept if the soak fails.", flush=True)
    model, drafter = save_random_model(folder / "model"), save_random_model(folder / "drafter", noise=0.05)
    record = asyncio.run(soak(plan, str(model), str(drafter), folder / "log"))
    found = list(findings(record))
    print(*record.traffic.mishaps[:20], *found, sep="\n")
    if not all(finding.passed for finding in found):
        sys.exit(1)
    shutil.rmtree(folder)


main()
