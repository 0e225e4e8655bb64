"""From records to tokens and labels."""

import random
import re

import pytest
from chat_support import OFTEN_USED, decoded, every_template, examples_of, tokenizer_for
from cli_support import assistant, calling, user
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tiny_models import tiny_tokenizer
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from kt_kernel.data import _tokens
from kt_kernel.data._examples import apart
from kt_kernel.data._store import Examples, PackedRows
from kt_kernel.train._demo import harbour_log

ASK, REPLY = user("Q"), assistant("A")


def test_the_loss_covers_completions_and_not_prompts(write):
    path = write([{"prompt": "Q", "completion": " A"}, {"instruction": "Q", "output": "A"}, {"messages": [ASK, REPLY]}])
    chat = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n"
    answered = [("Q A<|im_end|>", " A<|im_end|>"), (chat, "A<|im_end|>\n")]
    assert decoded(path, tiny_tokenizer()) == [*answered, (chat, "A<|im_end|>\n")]
    assert decoded(path, tiny_tokenizer(), assistant_only=False) == [*answered, (chat, chat)]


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
    examples = examples_of(write("abcdefgh", "a.txt"), tokenizer, max_length=length)
    assert all(2 <= len(example["input_ids"]) <= length for example in examples)
    assert tokenizer.decode([t for example in examples for t in example["labels"][1:]]) == "bcdefgh<|im_end|>"


def test_whatever_is_cut_or_left_out_is_reported(write, capsys):
    path = write([{"prompt": "ab", "completion": "cdef"}, {"text": ""}, {"prompt": "abcd", "completion": "e"}])
    assert decoded(path, tiny_tokenizer(), max_length=4, skip_bad_records=True) == [("abcd", "cd")]
    _, bad, cut, dropped = capsys.readouterr().out.splitlines()
    assert ("line 2" in bad, cut.endswith("line 1"), dropped.endswith("line 3")) == (True, True, True)


@every_template
def test_only_the_assistants_turns_and_their_ends_are_learned(write, name):
    tokenizer = tokenizer_for(name)
    # The user's words repeat the assistant's, so that searching for them would go wrong.
    turns = [user("ask1 said1"), assistant("said1"), user("ask2"), assistant("unsaid", weight=0), user("ask3")]
    path = write([[*turns, assistant("<think>\nwhy\n</think>\n\nsaid2"), user("ask4"), assistant("said3")]])
    ((text, learned),) = decoded(path, tokenizer, assistant_only=True, max_length=4000)
    assert re.findall(r"ask\d|said\d|unsaid|(?<!to=)user(?![|\w])", learned) == ["said1", "said2", "said3"]
    (example,) = examples_of(path, tokenizer, assistant_only=True, max_length=4000)
    after_first = len(tokenizer.encode(text[: text.rindex("said1") + 5]))
    assert example["labels"][after_first] == example["input_ids"][after_first]
    ((_, learned),) = decoded(path, tokenizer, assistant_only=False, max_length=4000)
    assert re.findall(r"ask\d|said\d|unsaid", learned) == [
        "ask1",
        "said1",
        "said1",
        "ask2",
        "ask3",
        "said2",
        "ask4",
        "said3",
    ]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder", "llama3_2", "gemma3", "phi3", "deepseekv3", "gptoss"])
def test_the_learned_turns_are_those_that_trls_generation_marks_give(write, name):
    tokenizer, turns = tokenizer_for(f"{name}_training"), [user("one"), assistant("two"), user("three"), assistant("4")]
    marked = tokenizer.apply_chat_template(turns, return_assistant_tokens_mask=True)
    expected = tokenizer.decode(
        [id for id, on in zip(marked["input_ids"], marked["assistant_masks"], strict=True) if on]
    )
    ((_, learned),) = decoded(write([turns]), tokenizer, assistant_only=True, max_length=4000)
    assert learned.split() == expected.split()


@every_template
def test_a_tool_call_is_learned_alike_from_a_string_and_an_object_or_refused(write, name):
    def learned(arguments):
        result = {"role": "tool", "content": "result", "tool_call_id": "call00001", "name": "look"}
        path = write([[user("ask"), calling(arguments), result, assistant("said")]])
        return decoded(path, tokenizer_for(name), assistant_only=True, max_length=4000)

    try:
        ((text, words),) = learned({"city": "Tromsø"})
    except ValueError as error:
        assert re.search("line 1: the chat template (refuses|leaves out the tool calls of turn 2)", str(error))
        assert name not in OFTEN_USED or name == "mistral"
    else:
        assert learned('{"city":"Troms\\u00f8"}') == [(text, words)]
        assert re.findall(r"ask|look|Tromsø|result|said|\\\"|{'", words)[-3:] == ["look", "Tromsø", "said"]


@every_template
def test_the_last_answers_reasoning_is_learned_once_or_refused(write, name):
    path = write([[user("ask"), assistant("<think>\nwhy\n</think>\n\nsaid")]])
    try:
        ((text, learned),) = decoded(path, tokenizer_for(name), assistant_only=True, max_length=4000)
    except ValueError as error:
        assert "leaves out the reasoning of turn 2" in str(error)
        assert name.startswith("deepseekv3_v")
    else:
        assert re.findall("ask|why|said", learned) == ["why", "said"]
        # Laguna's third template has thinking off, and then copies an answer as it is.
        assert ("</think>" in text[text.rindex("ask") : text.index("why")]) == (name == "laguna_v3")


def test_what_a_template_leaves_out_of_the_context_is_counted(write, capsys):
    tokenizer = tokenizer_for("qwen3")
    earlier = [ASK, assistant("<think>why</think>A"), ASK, REPLY]
    assert len(examples_of(write([[ASK, REPLY], earlier, earlier]), tokenizer)) == 3
    assert re.search(r"2 with reasoning that the chat template leaves out; .* line 2", capsys.readouterr().out)
    tokenizer.chat_template = "{% for m in messages if m.role != 'system' %}{{ m.content }}.{% endfor %}"
    examples_of(write([{"system": "S", "messages": [ASK, REPLY], "tools": [{"name": "f"}]}]), tokenizer)
    assert re.findall("1 with (.*) that", capsys.readouterr().out) == ["system text", '"tools"']


def test_a_record_that_the_template_spoils_can_be_left_out(write, capsys):
    path = write([[ASK, calling({"x": 1})], [ASK, REPLY]])
    assert len(examples_of(path, tiny_tokenizer(), skip_bad_records=True)) == 1
    assert re.search(r"1 left out as bad.*line 1: .*tool calls", capsys.readouterr().out)


def test_a_turn_without_weight_is_not_learned_where_the_template_drops_its_call(write):
    turns = [ASK, calling({"x": 1}, weight=0) | {"content": "poor"}, ASK, REPLY]
    ((text, learned),) = decoded(write([turns]), tiny_tokenizer(), assistant_only=False)
    assert learned == text.replace("poor<|im_end|>\n", "")


def test_a_prompt_is_not_learned_where_the_template_rewrites_it_once_it_is_answered(write):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ '*' if loop.last }}[{{ m.content }}]{% endfor %}"
    path = write([{"prompt": [ASK], "completion": [REPLY]}])
    assert decoded(path, tokenizer) == [("[Q]*[A]<|im_end|>", "*[A]<|im_end|>")]


@pytest.mark.parametrize("name", ["gptoss", "llama3_2"])
def test_a_template_prints_the_runs_date(write, name):
    ((text, _),) = decoded(write([[ASK, REPLY]]), tokenizer_for(name), max_length=4000)
    assert re.search("2020-01-02|02 Jan 2020", text)


def test_a_pair_keeps_its_sides_apart_and_is_left_out_if_they_do_not_differ(write, capsys):
    pairs = [{"prompt": "Q", "chosen": chosen, "rejected": "bcde"} for chosen in ("a", "bcdf")]
    (example,) = examples_of(write(pairs), tokenizer := tiny_tokenizer(), dpo=True, max_length=4)
    sides = [tokenizer.decode([id for id in side["labels"] if id >= 0]) for side in apart(example)]
    assert sides == ["a<|im_end|>", "bcd"]
    assert re.search("1 left out, as their sides are the same .* line 2", capsys.readouterr().out)


@pytest.fixture(scope="module", params=[pre_tokenizers.ByteLevel, pre_tokenizers.Metaspace])
def merging_tokenizer(request):
    """Both kinds put a space before a text, so a piece cannot be tokenised alone."""
    pairs = Tokenizer(models.BPE(unk_token="<unk>"))
    pairs.pre_tokenizer = request.param()
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=["<s>", "</s>", "<unk>"], show_progress=False)
    pairs.train_from_iterator([*harbour_log()[:50], "\n\n  " * 9], trainer)
    pairs.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=pairs, eos_token="</s>")


@pytest.mark.parametrize("space", [" ", "", "\n\n  "])
def test_a_long_text_gives_the_same_tokens_in_pieces(merging_tokenizer, monkeypatch, space):
    monkeypatch.setattr(_tokens, "_PIECE", 700)
    text = " ".join(harbour_log()[:40]).replace(" ", space)
    chunks = [text[start : start + 1000] for start in range(0, len(text), 1000)]
    assert list(_tokens.Encoder(merging_tokenizer).document(chunks)) == merging_tokenizer.encode(text + "</s>")


def stored(tmp_path, sequences):
    examples = [{"input_ids": ids, "labels": [-100, *ids[1:]]} for ids in sequences]
    return examples, Examples.write(examples, (tmp_path / "examples").open("w+b"))


def test_copies_of_held_out_examples_are_not_trained_on(tmp_path):
    examples, store = stored(tmp_path, [[0, number % 10] for number in range(30)])
    training, held_out = store.hold_out(0.2, seed=4)
    assert list(held_out) == random.Random(4).sample(examples[:10], 2)
    assert list(training) == [example for example in examples if example not in list(held_out)]
    with pytest.raises(ValueError, match="--eval-fraction 0"):
        stored(tmp_path, [[1, 2]] * 3)[1].hold_out(0.2, seed=0)


@settings(max_examples=40, suppress_health_check=list(HealthCheck))
@given(st.lists(st.integers(2, 20), min_size=1, max_size=60))
def test_packing_keeps_every_example_whole_and_wastes_little(tmp_path, lengths):
    examples, store = stored(tmp_path, [[number] * length for number, length in enumerate(lengths)])
    packed = PackedRows(store, 20, seed=0)
    rows = [packed[index] for index in range(len(packed))]
    assert sorted((one for row in rows for one in apart(row)), key=lambda one: one["input_ids"]) == examples
    filled = sorted(len(row["input_ids"]) for row in rows)
    assert sorted(packed.lengths) == filled
    assert filled[-1] <= 20
    assert len(rows) == 1 or filled[0] + filled[1] > 20
