import json
from dataclasses import dataclass

import pytest
from tiny_models import write_tiny_checkpoint

from kt_kernel.cli import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def line(self, label):
        """The text after the last such label."""
        return [line[len(label) :].strip() for line in self.out.splitlines() if line.startswith(f"{label} ")][-1]

    @property
    def cause(self):
        assert self.status == 2
        assert "Traceback" not in self.err
        last = self.err.splitlines()[-1]
        assert last.startswith("kt-moe")
        return last


@pytest.fixture
def kt_moe(capsys, monkeypatch, tmp_path):
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def cli_checkpoint(tmp_path_factory):
    return write_tiny_checkpoint(tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture
def sums(tmp_path):
    path = tmp_path / "sums.jsonl"
    records = [{"prompt": f"{a} + {b} =", "completion": f" it is {a + b}"} for a in range(8) for b in range(5, 10)]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
