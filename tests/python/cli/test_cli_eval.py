"""`kt-moe eval`, against stock transformers and PEFT on one record at a time."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from cli_support import PAIRS, assistant, calling, losses, peak_of, slow, stock_log_probs, stock_loss, user, write_lines
from peft import PeftModel
from tiny_models import tiny_tokenizer, write_tiny_checkpoint
from transformers import AutoModelForCausalLM, GenerationConfig, GenerationMixin

import kt_kernel
from kt_kernel.cli import main
from kt_kernel.data._questions import QuestionLayouts, question_of
from kt_kernel.data._settings import DataSettings
from kt_kernel.data._sources import read_records

QUICK = ("--threads", 1, "--dtype", "float32")
CHATS = [{"messages": [user("Who?"), assistant("Ada")]}, {"messages": [user("Where is it?"), assistant("Oslo")]}]
COMPLETIONS = [{"prompt": "1+1=", "completion": "2"}]


def trained(folder, checkpoint, *options):
    data, threads = write_lines(folder / "facts.jsonl", CHATS + COMPLETIONS), torch.get_num_threads()
    options = "--model", checkpoint, "--data", data, "--eval-fraction", 0, *QUICK, *options, "--output", folder / "run"
    assert main(["train", *map(str, options)]) == 0
    torch.set_num_threads(threads)
    return folder / "run"


@pytest.fixture(scope="module")
def run(cli_checkpoint, tmp_path_factory):
    return trained(tmp_path_factory.mktemp("eval"), cli_checkpoint, "--steps", 25, "--learning-rate", 0.02)


@pytest.fixture
def evaluate(kt_moe, write):
    def call(model, records, *options):
        outcome = kt_moe(
            "eval", model, "--data", write(records), "--max-tokens", 6, "--output", "out", *QUICK, *options
        )
        assert (outcome.status, outcome.err) == (0, "")
        return outcome, [json.loads(line) for line in Path("out").read_text().splitlines()]

    return call


def stock(folder):
    return AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")


def test_each_record_gets_the_answers_and_the_losses_of_both_models_in_order(
    evaluate, run, cli_checkpoint, monkeypatch
):
    loads, load = [], kt_kernel.from_pretrained
    monkeypatch.setattr(kt_kernel, "from_pretrained", lambda *a, **k: loads.append(a) or load(*a, **k))
    wrong = {"messages": [user("Who?"), assistant("\x1b[2JBob")]}
    records = [wrong, *COMPLETIONS, *CHATS, {"question": "Where is it?"}, {"text": "Plain text."}]
    outcome, lines = evaluate(run, records, "--batch-size", 3)
    assert (len(loads), [line["line"] for line in lines]) == (1, [1, 2, 3, 4, 5, 6])
    assert [line["tuned"]["answer"] for line in lines] == ["Ada", "2", "Ada", "Oslo", "Oslo", None]
    assert [line["tuned"]["exact_match"] for line in lines] == [False, True, True, True, None, None]
    assert [line["tuned"]["loss"] is None for line in lines] == [False, False, False, False, True, False]
    assert outcome.line("exact match").split() == ["0", "of", "4", "(0%)", "3", "of", "4", "(75%)"]
    assert "\x1b" not in outcome.out

    base, tokenizer = stock(cli_checkpoint), tiny_tokenizer()
    for record, line in zip(CHATS, lines[2:], strict=False):
        inputs = tokenizer.apply_chat_template(record["messages"][:1], add_generation_prompt=True, return_tensors="pt")
        tokens = base.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert line["base"]["answer"] == tokenizer.decode(tokens, skip_special_tokens=True).strip()
        assert line["base"]["cut_off"]
    assert lines[1]["base"]["loss"] == pytest.approx(stock_loss(base, COMPLETIONS), rel=0.005)
    tuned = PeftModel.from_pretrained(base, run / "adapter")
    assert lines[1]["tuned"]["loss"] == pytest.approx(stock_loss(tuned, COMPLETIONS), abs=0.005)


@pytest.mark.parametrize(
    ("record", "prompt", "reference"),
    [
        ({"messages": [user("a"), assistant("b"), user("c"), assistant("<think>d</think> e")]}, ["a", "b", "c"], "e"),
        ({"messages": [user("a"), assistant("b"), user("c")]}, ["a", "b", "c"], None),
        ({"messages": [user("a"), assistant("")]}, ["a"], None),
        ({"messages": [user("a"), calling({"place": "b"})]}, ["a"], None),
        ({"conversations": [{"from": "human", "value": "a"}]}, ["a"], None),
        ({"system": "a", "instruction": "b", "input": "c", "output": " "}, ["a", "b\n\nc"], None),
        ({"prompt": "a", "completion": 7}, "a", "7"),
        ({"prompt": "a", "completion": "[]"}, "a", "[]"),
        ({"prompt": [user("a")]}, ["a"], None),
        ("Question;Topic\na;b\n", ["a"], None),
        ("question,answer\na,\n", ["a"], None),
    ],
)
def test_the_last_answer_is_asked_for_and_may_be_missing(write, record, prompt, reference):
    file = write(record, "a.csv") if isinstance(record, str) else write([record])
    (question,) = map(question_of, read_records(file, DataSettings(), QuestionLayouts))
    said = question.prompt if isinstance(question.prompt, str) else [turn["content"] for turn in question.prompt]
    assert (said, question.reference) == (prompt, reference)


def test_mistakes_are_named_and_leave_the_output_as_it_was(kt_moe, run, write):
    data, old = write([*CHATS, {"title": "a"}]), write("old", "old.jsonl")
    assert "data.jsonl, line 3" in kt_moe("eval", run, "--data", data, "--output", old).cause
    assert "pairs need --dpo" in kt_moe("eval", run, "--data", write(PAIRS, "pairs.jsonl")).cause
    assert "would overwrite the data" in kt_moe("eval", run, "--data", old, "--output", old).cause
    assert "not a plain file" in kt_moe("eval", run, "--data", data, "--output", ".").cause
    assert "--data or --dataset" in kt_moe("eval", run).cause
    assert "--split needs --dataset" in kt_moe("eval", run, "--data", data, "--split", "test").cause
    assert old.read_text() == "old"
    for own in (run / "run.json", run / "loss.csv", run / "adapter/adapter_model.safetensors"):
        assert "would overwrite a file of" in kt_moe("eval", run, "--data", data, "--output", own).cause


def test_long_prompts_are_answered_in_smaller_batches(evaluate, cli_checkpoint, monkeypatch):
    rows, generate = [], GenerationMixin.generate

    def counting(model, **keywords):
        rows.append(len(keywords["input_ids"]))
        return generate(model, **keywords)

    monkeypatch.setattr(GenerationMixin, "generate", counting)
    evaluate(cli_checkpoint, [{"prompt": "a" * 1000}] * 2 + [{"prompt": "a"}] * 5, "--batch-size", 4)
    assert rows == [2, 4, 1]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_large_vocabulary_does_not_cost_the_logits_of_a_batch(tmp_path, write, dtype):
    vocabulary, tokens = 150_000, 2000
    model = write_tiny_checkpoint(tmp_path / "wide", vocab_size=vocabulary)

    def peak(records):
        data = write([{"text": "a" * 499}] * records)
        return peak_of("eval", model, "--data", data, "--threads", 1, "--dtype", dtype)

    assert peak(4) - peak(1) < tokens * vocabulary / 4


@pytest.mark.parametrize(
    ("both", "own"), slow(("--no-dense-kernels", "--weights"), ("--dense-kernels", "--dense-weights"))
)
def test_a_runs_held_out_data_gets_the_losses_that_it_printed(kt_moe, tmp_path, write, both, own):
    data, common = write(CHATS + COMPLETIONS), ("--threads", 1, "--dtype", "bfloat16", both)
    model = write_tiny_checkpoint(tmp_path / "wide", hidden_size=64)
    files = "--model", model, "--data", data, "--eval-data", data, "--output", "run"
    printed = losses(kt_moe("train", *files, "--steps", 3, "--learning-rate", 0.01, *common, own, "int4"))
    outcome = kt_moe("eval", "run", "--data", data, "--max-tokens", 1, *common)
    assert [*map(float, outcome.line("held-out loss").split())] == pytest.approx(printed, abs=0.005)


@pytest.mark.parametrize(
    ("records", "options"),
    [(PAIRS[:4], ["--dpo"]), ([{"It's, A": "a", "B": "b"}] * 4, ["--columns", '"prompt=It\'s, A",completion=B'])],
)
@pytest.mark.slow
def test_the_printed_command_scores_a_file_like_the_runs(kt_moe, train_on, write, records, options):
    outcome = train_on("--data", data := write(records), *options, "--steps", 1, "--eval-fraction", 0)
    words = [data if word == "FILE" else word for word in shlex.split(outcome.line("score it"))[1:]]
    assert kt_moe(*words, "--max-tokens", 1, "--threads", 1).status == 0


@pytest.mark.slow
def test_pairs_are_scored_by_their_likelier_side_and_a_plain_model_alone(evaluate, cli_checkpoint):
    pairs = [{"prompt": "a", "chosen": "b", "rejected": "cdef"}, {"prompt": "a", "chosen": "cdef", "rejected": "b"}]
    outcome, lines = evaluate(cli_checkpoint, pairs, "--dpo")
    short, long = (stock_log_probs(stock(cli_checkpoint), "a", side).sum().item() for side in ("b", "cdef"))
    assert [line["model"]["prefers_chosen"] for line in lines] == [short > long, long > short]
    assert outcome.line("prefers chosen") == "1 of 2 (50%)"


@pytest.mark.slow
def test_a_prompt_that_fills_the_context_keeps_its_line(evaluate, run):
    outcome, lines = evaluate(run, [{"prompt": "a" * 2000}, {"prompt": "a" * 1022}, *CHATS])
    assert "1 not answered, as the prompt fills the context" in outcome.out
    assert [line["tuned"]["answer"] for line in (lines[0], *lines[2:])] == [None, "Ada", "Oslo"]


@pytest.mark.slow
def test_a_run_that_trained_weights_is_compared_with_its_base(evaluate, cli_checkpoint, tmp_path):
    run = trained(tmp_path, cli_checkpoint, "--method", "full", "--steps", 2, "--learning-rate", 0.01)
    outcome, _ = evaluate(run, COMPLETIONS)
    expected = [stock_loss(stock(folder), COMPLETIONS) for folder in (cli_checkpoint, run / "model")]
    assert [*map(float, outcome.line("held-out loss").split())] == pytest.approx(expected, rel=0.01)


@pytest.mark.slow
def test_the_likeliest_token_is_taken_whatever_the_generation_config_says(evaluate, cli_checkpoint):
    config = GenerationConfig.from_pretrained(folder := shutil.copytree(cli_checkpoint, Path("model").absolute()))
    config.update(do_sample=True, repetition_penalty=0.01)
    config.save_pretrained(folder)
    assert evaluate(folder, CHATS)[1] == evaluate(cli_checkpoint, CHATS)[1]
