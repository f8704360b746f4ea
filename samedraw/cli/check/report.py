"""A check's findings: progress on standard error as they come, and a table on standard output at the end."""

import sys
import textwrap
from collections import Counter
from dataclasses import dataclass
from enum import StrEnum
from typing import Self

from samedraw.cli.terminal import one_line

_LONGEST_EVIDENCE = 600


class Result(StrEnum):
    PASS = "pass"
    FAIL = "FAIL"
    INCONCLUSIVE = "inconclusive"  # it ran and found no fault, but could not have been relied on to
    SKIPPED = "skipped"
    REFERENCE = "reference"  # what other rows are compared with


@dataclass(frozen=True, slots=True)
class Finding:
    result: Result
    evidence: str
    tokens_per_round: float | None = None
    tokens_per_second: float | None = None


class Report:
    """Leaving it prints the table, so an interrupted check shows what it has."""

    def __init__(self) -> None:
        self.title = ""
        self._sections: list[tuple[str, list[tuple[str, Finding]]]] = []

    @property
    def failed(self) -> bool:
        return any(finding.result is Result.FAIL for _, finding in self._rows())

    def begin(self, heading: str) -> None:
        self._sections.append((one_line(heading), []))
        print(one_line(heading), file=sys.stderr, flush=True)

    def add(self, name: str, finding: Finding) -> None:
        self._sections[-1][1].append((name, finding))
        print(f"  {name}: {finding.result}", file=sys.stderr, flush=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if not (rows := self._rows()):
            return
        width = 4 + max(len(name) for name, _ in rows)
        timed = any(finding.tokens_per_second for _, finding in rows)
        lines = ["", one_line(self.title)]
        if timed:
            lines.append(f"{'':{width}}{'':12}  tokens a round  tokens/s")
        for heading, section in self._sections:
            lines += [heading, *(_row(*row, width, timed) for row in section)] if section else []
        counts = Counter(finding.result for _, finding in rows)
        words = {Result.PASS: "passed", Result.FAIL: "failed"} | {
            result: str(result) for result in (Result.INCONCLUSIVE, Result.SKIPPED) if counts[result]
        }
        summary = ", ".join(f"{counts[result]} {word}" for result, word in words.items())
        print(*lines, "", f"{summary}{'; the check did not finish' if error else ''}", sep="\n", flush=True)

    def _rows(self) -> list[tuple[str, Finding]]:
        return [row for _, section in self._sections for row in section]


def _row(name: str, finding: Finding, width: int, timed: bool) -> str:
    line = f"{'  ' + name:{width}}{finding.result:12}"
    if timed:
        line += f"{_figure(finding.tokens_per_round, 2):>16}{_figure(finding.tokens_per_second, 1):>10}"
    evidence = one_line(finding.evidence)[:_LONGEST_EVIDENCE]
    if finding.result is not Result.FAIL:
        return f"{line}  {evidence}"
    return "\n".join([line.rstrip(), *(f"      {part}" for part in textwrap.wrap(evidence, 110))])


def _figure(value: float | None, decimals: int) -> str:
    return "" if value is None else f"{value:.{decimals}f}"
