import re
from dataclasses import dataclass

import pytest

from samedraw.cli import main


@dataclass
class Table:
    status: int
    out: str
    err: str

    @property
    def rows(self):
        """The name and result of each."""
        return re.findall(r"^  (\S.*?)  +(pass|FAIL|inconclusive|skipped|reference)\b", self.out, re.MULTILINE)

    def named(self, result):
        return [name for name, each in self.rows if each == result]

    def says(self, pattern):
        return re.search(pattern, " ".join(self.out.split()))


@pytest.fixture
def check(capsys, monkeypatch):
    monkeypatch.delenv("SAMEDRAW_API_KEY", raising=False)

    def run(*flags):
        with pytest.raises(SystemExit) as exit:
            main(["check", *map(str, flags)])
        return Table(exit.value.code, *capsys.readouterr())

    return run
