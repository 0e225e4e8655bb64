"""What reaches the trainer, and what is refused. These tests know the command only by its options and its output."""

import gzip
import json
import re
import resource
from pathlib import Path

import pyarrow as pa
import pytest
import transformers
from cli_support import TEMPLATES, assistant, calling, slow, start, user
from pyarrow import parquet
from tiny_models import tiny_tokenizer

GOOD = {"messages": [user("Q"), assistant("A")]}


class Reached(BaseException):
    pass


@pytest.fixture
def learned(train_on, write, monkeypatch):
    """The text that the loss covers in each example."""

    def stop(trainer, **_):
        raise Reached([trainer.train_dataset[index] for index in range(len(trainer.train_dataset))])

    def run(records, *options):
        monkeypatch.setattr(transformers.Trainer, "train", stop)
        with pytest.raises(Reached) as reached:
            pytest.fail(train_on("--data", write(records), "--eval-fraction", 0, *options).err)
        return [tiny_tokenizer().decode([id for id in row["labels"] if id >= 0]) for row in reached.value.args[0]]

    return run


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder", "deepseekv3"])
def test_a_calls_arguments_give_the_same_tokens_as_a_string_and_as_an_object(learned, name):
    records = [[user("Q"), calling(arguments)] for arguments in ('{"city": "Oslo"}', {"city": "Oslo"})]
    first, second = learned(records, "--chat-template", TEMPLATES / f"{name}.jinja")
    assert first == second
    assert '{"city": "Oslo"}' in first or "<parameter=city>\nOslo" in first


@pytest.mark.parametrize("mark", [{"weight": 0}, {"train": False}])
def test_a_turn_without_weight_is_context_only(learned, mark):
    turns = [user("Q"), assistant("poor", **mark), user("R"), assistant("good", weight=1)]
    records = [turns, {"prompt": turns[:1], "completion": turns[1:]}, turns[:2]]
    chat, completion = learned(records, "--no-assistant-only")
    rest = "<|im_start|>user\nR<|im_end|>\n<|im_start|>assistant\ngood<|im_end|>\n"
    assert (chat, completion) == (f"<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n{rest}", rest)


def test_a_chat_learns_the_assistants_turns_unless_all_are_asked_for(learned, write):
    turns = [{"role": "system", "content": "S"}, user("Q"), assistant("A"), user("R"), assistant("B")]
    assert learned([turns]) == ["A<|im_end|>\nB<|im_end|>\n"]
    everything = learned([turns], "--config", write("assistant-only: false", "a.yaml"), "--output", "all")
    assert everything == [tiny_tokenizer().apply_chat_template(turns, tokenize=False)]


def test_a_chat_whose_answer_starts_past_the_length_is_left_out_and_counted(learned, capsys):
    records = [[user("Q" * length), assistant("answer")] for length in (12, 13, 40)]
    assert learned(records, "--max-length", 32) == ["a"]
    assert re.search(r"2 left out.*--max-length 32.*line 2", capsys.readouterr().out)


def test_reasoning_is_learned_under_a_template_that_would_cut_it(learned):
    record = {"instruction": "Q", "output": "<think>\nwhy\n</think>\nA"}
    (text,) = learned([record], "--chat-template", TEMPLATES / "deepseekv3.jinja")
    assert text.startswith("why\n</think>\nA<")


@pytest.mark.parametrize("layout", ["completion", "messages"])
def test_a_long_answer_is_cut_before_it_is_tokenised(learned, monkeypatch, layout):
    kind, lengths, answer = transformers.PreTrainedTokenizerFast, [], "word " * 200_000
    call = kind.__call__

    def measured(self, text, **options):
        lengths.extend(map(len, [text] if isinstance(text, str) else text))
        return call(self, text, **options)

    monkeypatch.setattr(kind, "__call__", measured)
    record = {"prompt": "Q", "completion": answer} if layout == "completion" else [user("Q"), assistant(answer)]
    assert "word " * 4 in learned([record], "--max-length", 41)[0]
    assert max(lengths) < 100_000


@pytest.mark.parametrize("key", ["messages", "tools", "arguments"])
@pytest.mark.parametrize("depth", [101, 50_000])
def test_deep_nesting_inside_a_string_is_a_bad_record_like_any_other(train_on, learned, write, key, depth):
    nested = "[" * depth + "]" * depth
    bad = [user("Q"), calling(f'{{"a": {nested}}}')] if key == "arguments" else GOOD | {key: nested}
    assert re.search(r"data\.jsonl, line 2: .*limit of 100 levels", train_on("--data", write([GOOD, bad])).cause)
    assert len(learned([GOOD, bad], "--skip-bad-records")) == 1


def cut_among_escapes():
    return json.dumps({"text": 'say \\"a\\" ' * 20_000})[:-9].encode()


def long_completion():
    return json.dumps({"prompt": "Q", "completion": "word " * 10_000_000}).encode()


def many_turns():
    return json.dumps({"messages": [user("Q"), assistant("A")] * 200_000}).encode()


def long_cell():
    return b'"' + b"line\n" * 10_000_000


REFUSED = [
    ("a.jsonl", cut_among_escapes, "invalid JSON"),
    ("a.jsonl", long_completion, "limit of 10,000,000 characters"),
    ("a.jsonl", many_turns, "limit of 10,000,000 characters"),
    ("a.jsonl", lambda: b"[" * 20_000_000, "limit of 100 levels"),
    ("a.csv", long_cell, "limit of 10,000,000 characters"),
]


def refusal(name, content, checkpoint):
    """The last line of a process with 2 GB of address space, which the system ends after 20 seconds of work."""

    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    Path(name).write_bytes(content)
    process = start("--model", checkpoint, "--data", name, "--skip-bad-records", preexec_fn=cap)
    output = process.communicate()[0]
    assert process.returncode == 2, output[-500:]
    return output.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "record", "cause"), [*REFUSED[:2], *slow(*REFUSED[2:])])
def test_a_record_that_is_cut_or_past_a_limit_is_refused_in_little_memory(kt_moe, cli_checkpoint, name, record, cause):
    first = b"text\n" if name.endswith(".csv") else b'{"text": "T"}\n'
    assert re.search(rf"{name}, line 2: .*{cause}", refusal(name, first + record(), cli_checkpoint))


@pytest.mark.slow
def test_a_huge_cell_among_the_small_ones_of_a_parquet_file_is_refused(kt_moe, cli_checkpoint):
    cells, stream = ["a"] * 500 + ["b" * 300_000_000], pa.BufferOutputStream()
    parquet.write_table(pa.table({"text": cells}), stream, compression="zstd")
    assert re.search(r"a\.parquet, row \d+: .*10,000,000", refusal("a.parquet", stream.getvalue(), cli_checkpoint))


@pytest.mark.slow
@pytest.mark.parametrize("line", [b'{"text": "a"}\n', *slow(b"a", b"\n")])
def test_gzip_that_unpacks_to_gigabytes_is_refused(kt_moe, cli_checkpoint, line):
    packed = gzip.compress(line * (10**7 // len(line))) * 1000
    assert re.search(r"a\.gz, line \d+: .*limit of 250 times", refusal("a.gz", packed, cli_checkpoint))
