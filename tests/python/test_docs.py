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

ROOT = Path(__file__).resolve().parents[2]
PAGES = [
    *(ROOT / f"{name}.md" for name in ("README", "CHANGELOG", "CONTRIBUTING")),
    *sorted((ROOT / "docs").rglob("*.md")),
]
MODEL = "Qwen/Qwen3-30B-A3B"
GGUF_FILE = "Qwen3-30B-A3B-Q4_K_M.gguf"
OPTIONS_OF_OTHER_PROGRAMS = {
    *("--max-lora-rank", "--disable-shared-experts-fusion", "--no-mtp"),  # servers and llama.cpp's converter
    *("--external_plugins", "--target_modules"),  # ms-swift
    "--cap-add",  # Docker
}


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


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def links(page):
    """The file and the anchor of each link that stays in the repository."""
    targets = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / name).resolve() if name else page, anchor) for name, anchor in targets]


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_broken(file, anchor):
    return not file.exists() or (anchor != "" and anchor not in anchors(file))


def options_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text))


@pytest.fixture
def options(capsys, monkeypatch):
    """Those of all commands, as their help lists them."""
    monkeypatch.setenv("COLUMNS", "1000")

    def help_of(*command):
        with pytest.raises(SystemExit):
            build_parser().parse_args([*command, "--help"])
        return capsys.readouterr().out

    commands = re.search(r"{(.*?)}", help_of())[1].split(",")
    return options_in("".join(map(help_of, commands)))


def test_every_link_leads_to_a_file_and_a_heading_that_exist():
    assert [(page.name, *link) for page in PAGES for link in links(page) if is_broken(*link)] == []


def test_a_link_to_a_missing_file_or_heading_is_broken(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `short` page\n\n[a](#a-short-page) [b](page.md#other) [c](other.md)\n")
    assert [is_broken(*link) for link in links(page)] == [False, True, True]


def test_the_index_links_to_every_page():
    index = ROOT / "docs" / "README.md"
    assert set(PAGES) - {file for file, _ in links(index)} == {index, ROOT / "README.md"}


def test_the_options_named_in_the_text_exist(options):
    spans = [span for page in PAGES for span in re.findall(r"`([^`]+)`", prose(page))]
    named = options_in(" ".join(span for span in spans if span.startswith(("--", "kt-moe "))))
    assert named - options == OPTIONS_OF_OTHER_PROGRAMS


def test_the_command_reference_names_every_option(options):
    both_forms = {name.replace("--no-", "--") for name in options_in(prose(ROOT / "docs" / "cli.md"))}
    assert {name.replace("--no-", "--") for name in options} - both_forms == set()


def test_the_paths_named_exist():
    pattern = r"(?<![\w/.-])(?:\.ci|bench|cpp|docs|examples|kt_kernel|python|scripts|tests)/[\w/.-]*[\w/]"
    named = {path for page in PAGES for path in re.findall(pattern, page.read_text(encoding="utf-8"))}
    assert len(named) > 20
    assert sorted(path for path in named if not (ROOT / path).exists()) == []


def test_the_pages_that_the_source_names_exist():
    files = [file for kind in ("kt_kernel/**/*.py", "cpp/**/*.h", "cpp/**/*.cpp") for file in ROOT.glob(kind)]
    named = {page for file in files for page in re.findall(r"docs/\w+\.md", file.read_text(encoding="utf-8"))}
    assert named
    assert sorted(page for page in named if not (ROOT / page).exists()) == []
