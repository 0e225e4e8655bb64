import gzip
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import tiny_tokenizer

from kt_kernel.cli._examples import hold_out, read_examples
from kt_kernel.cli._records import read_records
from kt_kernel.cli._settings import Settings

ASK, REPLY = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
SYSTEM = {"role": "system", "content": "S"}
ONE, TWO = '{"text": "café, //x"}', '{"text": "a\\nb,]"}'


@pytest.fixture
def write(tmp_path):
    def write(content, name="data.jsonl"):
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    ("record", "kind", "prompt", "target"),
    [
        ({"text": "T", "id": 7}, "text", "", "T"),
        ("T", "text", "", "T"),
        ({"Text ": "T", "messages": None}, "text", "", "T"),
        ({"prompt": "Q", "completion": " A"}, "prompt/completion", "Q", " A"),
        ({"prompt": "Q", "response": 42}, "prompt/completion", "Q", "42"),
        ({"prompt": [ASK], "completion": [REPLY]}, "prompt/completion", [ASK], [REPLY]),
        ({"system": "S", "prompt": "Q", "completion": "A"}, "prompt/completion", [SYSTEM, ASK], [REPLY]),
        ({"prompt": "unused", "messages": [ASK, REPLY]}, "chat", [], [ASK, REPLY]),
        ([ASK, REPLY], "chat", [], [ASK, REPLY]),
        ({"messages": json.dumps([ASK, REPLY])}, "chat", [], [ASK, REPLY]),
        ({"messages": [{"role": "User", "content": [{"type": "text", "text": "Q"}]}, REPLY]}, "chat", [], [ASK, REPLY]),
        (
            {"system": "S", "conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
            *("ShareGPT", [], [SYSTEM, ASK, REPLY]),
        ),
        ({"instruction": "Q", "input": "", "output": "A", "text": "unused"}, "Alpaca", [ASK], [REPLY]),
        ({"instruction": "Q", "input": "I", "output": "A"}, "Alpaca", [ASK | {"content": "Q\n\nI"}], [REPLY]),
        ({"instruction": "Q", "output": "A", "history": [["Q", "A"]]}, "Alpaca", [ASK, REPLY, ASK], [REPLY]),
        ({"question": "Q", "answer": "A"}, "Alpaca", [ASK], [REPLY]),
    ],
)
def test_each_layout_gives_its_prompt_and_target(write, record, kind, prompt, target):
    assert [(r.line, r.kind, r.prompt, r.target) for r in read_records(write([record] * 2))] == [
        (line, kind, prompt, target) for line in (1, 2)
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_read_the_same_however_they_were_saved(write, encoding, newline):
    for text, lines in [
        (f"{ONE}\n{TWO}", [1, 2]),
        (f"\n{ONE}\n  \n\n{TWO}\n\n", [2, 5]),
        (f"{ONE},\n\ufeff{TWO},\n\x1a", [1, 2]),
        (f"[{ONE}, {TWO}]", [1, 1]),
        (f"// two\n[\n{ONE},\n{TWO},\n]\n", [3, 4]),
        (f"```json\n{ONE[:-1]}, // a remark\n}}\n{TWO}\n```\n", [2, 4]),
        (f'{{"version": 1,\n"data": [\n{ONE},\n\n{TWO}]}}', [3, 5]),
    ]:
        records = read_records(write(text.replace("\n", newline).encode(encoding)))
        assert [(r.line, r.target) for r in records] == list(zip(lines, ["café, //x", "a\nb,]"], strict=True))
    plain = write("[1] café\n\n  b\n \n".replace("\n", newline).encode(encoding), "data.txt")
    assert [record.target for record in read_records(plain)] == ["[1] café\n\n  b"]


def test_compressed_misnamed_and_legacy_files_are_read(write):
    assert read_records(write(gzip.compress(ONE.encode()), "data.jsonl.gz"))[0].target == "café, //x"
    assert read_records(write(ONE, "data.txt"))[0].target == "café, //x"
    assert read_records(write(ONE.encode("cp1252")), "cp1252")[0].target == "café, //x"


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.text().filter(str.strip), min_size=1, max_size=4), st.sampled_from([None, 2]), st.booleans())
def test_any_text_survives_with_or_without_trailing_commas(tmp_path_factory, texts, indent, loose):
    values = [json.dumps({"text": text}, indent=indent, ensure_ascii=False) for text in texts]
    path = tmp_path_factory.getbasetemp() / "any.json"
    path.write_bytes("\r\n".join(value[:-1] + ",}" if loose else value for value in values).encode())
    assert [record.target for record in read_records(path)] == texts


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ('{"text": "cut', "invalid JSON"),
        ("{'text': 'python'}", "invalid JSON"),
        ('[{"text": "a"},', "never closed"),
        ('{"text": "a", "text": "b"}', "appears twice"),
        ('{"text": "a", "TEXT": "b"}', "appears twice"),
        ('{"text": " "}', '"text" is empty'),
        ('{"text": ["a"]}', "must be a string"),
        ('{"text": "\\ud83d"}', "surrogate"),
        ('{"prompt": "Q", "completion": null}', '"completion" .null.'),
        ('{"body": "T"}', 'this one has "body"'),
        ("17", "must be an object"),
        ('{"messages": []}', "is empty"),
        (json.dumps({"messages": [ASK]}), "no assistant turn"),
        (json.dumps({"messages": [ASK, {"role": "narrator", "content": "A"}]}), "turn 2 .* unknown role"),
        (json.dumps({"messages": [ASK | {"content": [{"type": "image"}]}, REPLY]}), "only text"),
        (json.dumps({"train": [{"text": "a"}], "test": [{"text": "b"}]}), "several lists"),
        (b'{"text": "caf\xe9"}', "0xe9 .* --encoding"),
        ("\0", "NUL"),
    ],
)
def test_a_bad_record_is_reported_with_its_line(write, bad, cause):
    bad = bad if isinstance(bad, bytes) else bad.encode()
    with pytest.raises(ValueError, match=rf"data\.jsonl, line 3: .*{cause}"):
        read_records(write(b"\xef\xbb\xbf%s\r\n\r\n%s\r\n%s\r\n" % (ONE.encode(), bad, TWO.encode())))


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [
        ("\n", "a.txt", "no records"),
        ("[]", "a.json", "no records"),
        ("a,b", "a.csv", "not read"),
        (b"\x1f\x8bx", "a.gz", "damaged"),
    ],
)
def test_an_unusable_file_is_refused(write, content, name, cause):
    with pytest.raises(ValueError, match=cause):
        read_records(write(content, name))


def decoded(path, tokenizer, **options):
    """Each example's text, and the part of it that the loss covers."""
    return [
        (tokenizer.decode(example["input_ids"]), tokenizer.decode([t for t in example["labels"] if t >= 0]))
        for example in read_examples([path], tokenizer, Settings(**options))
    ]


def test_the_loss_covers_completions_and_not_prompts(write):
    path = write([{"prompt": "Q", "completion": " A"}, {"instruction": "Q", "output": "A"}, {"messages": [ASK, REPLY]}])
    chat = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n"
    assert decoded(path, tiny_tokenizer()) == [("Q A<|im_end|>", " A<|im_end|>"), (chat, "A<|im_end|>\n"), (chat, chat)]


def test_only_chat_records_need_a_template_that_takes_them(write):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = None
    alpaca = {"instruction": "Q", "output": "A"}
    assert decoded(write([alpaca]), tokenizer) == [("user:\nQ\n\nassistant:\nA<|im_end|>", "A<|im_end|>")]
    with pytest.raises(ValueError, match=r"line 2: .*--chat-template"):
        decoded(write([alpaca, {"messages": [ASK, REPLY]}]), tokenizer)
    tokenizer.chat_template = "{{ raise_exception('roles must alternate') }}"
    with pytest.raises(ValueError, match=r"line 1: .*roles must alternate"):
        decoded(write([alpaca]), tokenizer)


@pytest.mark.parametrize("length", [2, 4, 5, 9, 10])
def test_every_token_of_a_long_text_is_predicted_once(write, length):
    tokenizer = tiny_tokenizer()
    examples = read_examples([write("abcdefgh", "a.txt")], tokenizer, Settings(max_length=length))
    assert all(2 <= len(example["input_ids"]) <= length for example in examples)
    assert tokenizer.decode([t for example in examples for t in example["labels"][1:]]) == "bcdefgh<|im_end|>"


def test_whatever_is_cut_or_left_out_is_reported(write, capsys):
    path = write([{"prompt": "ab", "completion": "cdef"}, {"text": ""}, {"prompt": "abcd", "completion": "e"}])
    assert decoded(path, tiny_tokenizer(), max_length=4, skip_bad_records=True) == [("abcd", "cd")]
    _, bad, cut, dropped = capsys.readouterr().out.splitlines()
    assert ("line 2" in bad, cut.endswith("line 1"), dropped.endswith("line 3")) == (True, True, True)


def test_copies_of_held_out_examples_are_not_trained_on():
    examples = [{"input_ids": [number % 10]} for number in range(30)]
    training, held_out = hold_out(examples, 0.2, seed=0)
    assert (len(training), len(held_out)) == (24, 2)
    assert not any(example in held_out for example in training)
    with pytest.raises(ValueError, match="--eval-fraction 0"):
        hold_out(examples[:1] * 3, 0.2, seed=0)
