"""Options from a YAML file."""

import pytest

from kt_kernel.cli._options import build_parser

RECIPE = """\
# a remark
data: [a.jsonl, "b, c.csv"]
learning-rate: 1e-4
Max_Length: 010
steps: 7
eval_fraction: 0.1
packing: yes
rslora: false
alpha:
target_modules:
  - q_proj
  - down_proj
columns: {prompt: "Ask, nicely", completion: no}
date: 2026-01-31
"""
TYPED = ["--data", "a.jsonl", "b, c.csv", "--learning-rate", "0.0001", "--max-length", "10", "--packing"]
TYPED += ["--target-modules", "q_proj,down_proj", "--columns", '"prompt=Ask, nicely",completion=no']


def parsed(*arguments):
    return vars(build_parser().parse_args(["train", *map(str, arguments)]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_gives_what_the_same_options_give_when_typed(write, encoding):
    found = parsed("--config", write(RECIPE.replace("\n", "\r\n").encode(encoding), "a.yaml"))
    assert found == parsed(*TYPED, "--steps", 7, "--eval-fraction", 0.1, "--date", "2026-01-31")
    assert found["columns"] == {"prompt": "Ask, nicely", "completion": "no"}


def test_typed_options_win_over_the_files_and_over_their_alternatives(write):
    typed = ("--epochs", 2, "--eval-data", "e.jsonl", "--date", "2020-02-02")
    assert parsed(*typed, "--config", write(RECIPE, "a.yaml")) == parsed(*TYPED, *typed)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("assistant-only: false", False), ("assistant_only: yes", True), ("no-assistant-only: true", False)],
)
def test_a_switch_that_is_on_by_default_can_be_turned_off(write, text, expected):
    assert parsed("--config", write(text, "a.yaml")) == parsed() | {"assistant_only": expected}
    assert parsed("--config", write(text, "a.yaml"), "--assistant-only")["assistant_only"] is True


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("rank: 8\nlerning_rate: 1", "line 2: there is no option lerning_rate; is it learning_rate?"),
        ("rank: 8\nrank: 4", "line 2: rank is given twice"),
        ("rank: [8, 4]", "line 1: a list or mapping"),
        ("rank: 0", "--rank: '0' is not a rank"),
        ("packing: maybe", "line 1: packing must be true or false"),
        ("steps: 1\nepochs: 1", "not allowed with"),
        ("config: a.yaml", "no option config"),
        ("rank: 8\n\tsteps: 1", "line 2"),
        ("- rank", "must hold options"),
        pytest.param("#" * 2**21, "limit of 1 MB", id="large"),
    ],
)
def test_a_mistake_in_the_file_is_named(kt_moe, write, text, cause):
    found = kt_moe("train", "--config", write(text, "a.yaml")).cause
    assert "a.yaml: " in found
    assert cause in found
