import pytest

from tests.soak.faults import Fault
from tests.soak.run import Plan, soak
from tests.soak.verdict import findings

SHORT = Plan(
    requests=600,
    distinct=51,
    callers=48,
    ranks=1,
    faults=(Fault("rank 0", True), Fault("drafter", False)),
    fault_seconds=5,
)


@pytest.mark.timeout(900)  # a rebuild competes with the traffic, so a busy machine slows it twice over
@pytest.mark.slow
async def test_answers_hold_under_mixed_traffic_with_a_freeze_and_a_kill(tiny_model, good_drafter, tmp_path):
    record = await soak(SHORT, tiny_model, good_drafter, tmp_path / "log")
    found = list(findings(record))
    print(*record.traffic.mishaps[:20], *found, sep="\n")
    assert [finding.text for finding in found if not finding.passed] == []
