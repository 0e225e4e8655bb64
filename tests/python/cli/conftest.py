import time
from dataclasses import dataclass

import pytest
import torch
from cli_support import SUMS, write_lines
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

    threads = torch.get_num_threads()
    yield run
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def cli_checkpoint(tmp_path_factory):
    return write_tiny_checkpoint(tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture
def sums(tmp_path):
    return write_lines(tmp_path / "sums.jsonl", SUMS)


@pytest.fixture
def zone():
    with pytest.MonkeyPatch.context() as patch:
        yield lambda name: (patch.setenv("TZ", name), time.tzset())
    time.tzset()


@pytest.fixture
def write(tmp_path):
    """Writes bytes, a text, or a list as JSON Lines."""

    def write(content, name="data.jsonl"):
        if isinstance(content, list):
            return write_lines(tmp_path / name, content)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


@pytest.fixture
def train_on(kt_moe, cli_checkpoint):
    common = ("--model", cli_checkpoint, "--rank", 3, "--learning-rate", 0.01, "--dtype", "float32", "--threads", 1)
    return lambda *options: kt_moe("train", *common, *options)


@pytest.fixture
def train(train_on, sums):
    return lambda *options: train_on("--data", sums, *options)
