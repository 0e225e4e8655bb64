"""Checks the manual. A page's Python blocks run in order, in one namespace, in an empty folder, on tiny models."""

import re
import shlex
import sys
import textwrap
import types
from pathlib import Path

import pytest
from tiny_gguf import write_gguf
from tiny_models import write_tiny_checkpoint

from kt_kernel.cli._options import build_parser

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MODEL = "Qwen/Qwen3-30B-A3B"
GGUF_FILE = "Qwen3-30B-A3B-Q4_K_M.gguf"


def blocks(page, language):
    """Each is padded with empty lines, so that a traceback gives the page's own line numbers."""
    text = page.read_text(encoding="utf-8")
    fences = re.finditer(rf"^ *```(?:{language}) *\n(.*?)^ *```", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, fence.start(1)) + textwrap.dedent(fence[1]) for fence in fences]


def run_samples(page, checkpoint, monkeypatch):
    module = types.ModuleType("sample")
    monkeypatch.setitem(sys.modules, module.__name__, module)  # Dataclasses and transformers look modules up.
    module.__file__ = str(page)
    for block in blocks(page, "python|py"):
        exec(compile(block.replace(MODEL, str(checkpoint)), str(page), "exec"), vars(module))
    return [name for name in vars(module) if not name.startswith("__")]


def pages_with(language):
    return [pytest.param(page, id=str(page.relative_to(ROOT))) for page in PAGES if blocks(page, language)]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    sizes = {"hidden_size": 64, "head_dim": 16, "num_attention_heads": 4}  # `dense_weights` needs layers this wide.
    return write_tiny_checkpoint(tmp_path_factory.mktemp("checkpoint"), **sizes)


@pytest.mark.parametrize("page", pages_with("python|py"))
def test_the_python_samples_run(page, checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if GGUF_FILE in "".join(blocks(page, "python|py")):
        write_gguf(tmp_path / GGUF_FILE)
    assert run_samples(page, checkpoint, monkeypatch), "the samples have defined nothing"


def test_the_commands_shown_have_only_options_that_exist(tmp_path, monkeypatch):
    lines = [
        line for page in PAGES for block in blocks(page, "sh|bash") for line in block.replace("\\\n", "").splitlines()
    ]
    lines = [re.sub(r"^torchrun .* -m kt_kernel\.cli ", "kt-moe ", line) for line in lines if "--help" not in line]
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("kt-moe ")]
    assert commands
    monkeypatch.chdir(tmp_path)
    Path("tuned").mkdir()
    for name in {"tuned/run.json", *(word for command in commands for word in command if word.endswith(".gguf"))}:
        Path(name).touch()
    for command in commands:
        build_parser().parse_args(command[1:])


def test_a_broken_sample_fails_at_its_own_line(tmp_path, monkeypatch):
    page = tmp_path / "page.md"
    page.write_text(f'```python\nname = "{MODEL}"\n```\n\n- Then:\n  ```python\n  raise KeyError(name)\n  ```\n')
    with pytest.raises(KeyError, match="tiny") as caught:
        run_samples(page, "tiny", monkeypatch)
    assert caught.traceback[-1].lineno + 1 == 7
