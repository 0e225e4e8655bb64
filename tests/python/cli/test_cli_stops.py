"""The token on which an answer ends, in the examples and in the tuned model."""

import json
import re
from pathlib import Path

import gguf
import llama_cpp_tools
import pytest
from chat_support import decoded, every_template, tokenizer_for
from cli_support import TEMPLATES, assistant, calling, slow, user, write_lines
from huggingface_hub import snapshot_download
from tiny_models import tiny_model, tiny_tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl.chat_template_utils import get_chat_template_end_of_turn_token_id

import kt_kernel
from kt_kernel.cli import main

ASK, REPLY = user("ask"), assistant("said")
RESULT = {"role": "tool", "content": "result", "tool_call_id": "call00001", "name": "look"}
LAYOUTS = [
    {"messages": [ASK, REPLY]},
    {"instruction": "ask", "output": "said"},
    {"prompt": [ASK], "completion": [REPLY]},
]
QUICK = ("--temperature", 0, "--threads", 1, "--dtype", "float32", "--max-tokens", 12)


def endings(write, tokenizer, **options):
    """What is learned after the answer, in each layout and on both sides of a pair."""
    options |= {"max_length": 9000}
    texts = [learned for _, learned in decoded(write(LAYOUTS), tokenizer, **options)]
    pair = {"prompt": [ASK], "chosen": [REPLY], "rejected": [assistant("other said")]}
    ((_, sides),) = decoded(write([pair]), tokenizer, dpo=True, **options)
    assert sides.partition("said")[2].startswith(sides.rpartition("said")[2])
    return {text.rpartition("said")[2] for text in (*texts, sides)}


@pytest.mark.parametrize("assistant_only", [True, False])
@pytest.mark.parametrize(
    ("name", "ending"),
    [("glm4moe", "<|user|>"), ("glm5", "<|user|>"), ("gptoss", "<|return|>"), ("llama3_1_v2", "<|eot_id|>")],
)
def test_the_last_answer_ends_on_the_models_stop_token(write, name, ending, assistant_only):
    assert endings(write, tokenizer_for(name), assistant_only=assistant_only) == {ending}


@every_template
def test_each_template_ends_where_trls_template_for_training_does(write, name):
    tokenizer = tokenizer_for(name)
    (ending,) = endings(write, tokenizer)
    if name.startswith("glm"):
        tokenizer.chat_template = (TEMPLATES / f"{name}_training.jinja").read_text(encoding="utf-8")
    # This one opens a further turn after every chat, and TRL takes that for the end.
    stop = (
        "<|eot_id|>" if name == "llama3_1_v2" else tokenizer.decode(get_chat_template_end_of_turn_token_id(tokenizer))
    )
    assert ending.rstrip().endswith(stop)


def test_a_call_ends_on_the_token_that_hands_over_to_the_tool(write):
    turns = [ASK, calling({"x": 1}), RESULT, REPLY]
    (_, alone), (_, whole) = decoded(write([turns[:2], turns]), tokenizer_for("glm4moe"), max_length=9000)
    assert alone.endswith("</tool_call><|observation|>")
    assert whole == alone + "\n<think></think>\nsaid<|user|>"


@pytest.mark.parametrize(
    ("template", "ending"),
    [
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}", "\n\n<|im_end|>"),
        ("{% for m in messages %}{{ '\n' + m.role }}: {{ m.content }}{% endfor %}", "\n<|im_end|>"),
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}<no_token>{% endfor %}", "<no_token><|im_end|>"),
    ],
)
def test_the_tokenizers_end_follows_a_turn_that_no_one_token_closes(write, template, ending):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template + "{{ 'assistant: ' if add_generation_prompt }}"
    assert endings(write, tokenizer) == {ending}


@pytest.mark.parametrize("rules", [1, 2])
def test_a_run_of_earlier_rules_ends_its_chats_as_it_did(write, rules):
    assert endings(write, tokenizer_for("glm4moe"), rules=rules, assistant_only=False) == {""}


# The stop tokens of those templates in llama.cpp's source that do not simply end on theirs.
UNUSUAL = {
    "Apertus-8B-Instruct": "<|assistant_end|>",
    "Apriel-1.6-15b-Thinker-fixed": "<|end|>",
    "CohereForAI-c4ai-command-r7b-12-2024-tool_use": "<|END_OF_TURN_TOKEN|>",
    "GLM-4.6": "<|user|>",
    "GLM-4.7-Flash": "<|user|>",
    "llama-cpp-rwkv-world": "<|im_end|>",
    "tencent-Hy3": "<\uff5chy_eos:opensource\uff5c>",
    "upstage-Solar-Open-100B": "<|im_end|>",  # Its <|end|> also ends the reasoning.
}
# These are for speech or translation, or refuse a chat without tools.
NO_CHATS = re.compile(r"-tts|translategemma|firefunction|Hermes-.*tool_use|command-r-plus")


@pytest.mark.slow
def test_every_template_of_llama_cpp_ends_on_a_stop_token(write):
    folder = llama_cpp_tools.home() / "source/models/templates"
    names = [path.stem for path in folder.glob("*.jinja") if not NO_CHATS.search(path.stem)]
    assert len(names) > 60
    for name in names:
        tokenizer = tokenizer_for(name, folder)
        tokenizer.add_tokens(["[e~[", "<seed:eos>", "<|ifm|im_end|>", UNUSUAL["tencent-Hy3"]])
        (ending,) = endings(write, tokenizer)
        last = tokenizer.tokenize(ending.rstrip())[-1]
        if name in UNUSUAL:
            assert last == UNUSUAL[name], name
        else:
            chat = tokenizer.apply_chat_template([ASK, REPLY | {"reasoning_content": ""}], tokenize=False)
            assert last in tokenizer.get_added_vocab() and chat.endswith(f"said{ending}"), name


def train_on_facts(base, folder, *options):
    data = write_lines(folder / "facts.jsonl", [[user("Who?"), assistant("Ada")], [user("Where?"), assistant("Oslo")]])
    common = ["--learning-rate", 0.02, "--eval-fraction", 0, "--threads", 1, "--dtype", "float32", "--assistant-only"]
    arguments = ["train", "--model", base, "--data", data, *common, "--output", folder / "run", *options]
    assert main(list(map(str, arguments))) == 0
    return folder / "run"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """It has ChatML's tokens, and stops at <|endoftext|> alone. Its files are those of an older transformers."""
    folder, tokenizer = tmp_path_factory.mktemp("base"), tiny_tokenizer()
    tiny_model(eos_token_id=0).save_pretrained(folder)
    tokenizer.eos_token = "<|endoftext|>"
    tokenizer.save_pretrained(folder)
    (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "<|endoftext|>"}}))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 0, "max_new_tokens": 11}))
    return folder


@pytest.fixture(scope="module")
def run(base, tmp_path_factory):
    return train_on_facts(base, tmp_path_factory.mktemp("tuned"), "--steps", 30, "--rank", 4)


def generated(model):
    tokenizer = tiny_tokenizer()
    inputs = tokenizer.apply_chat_template([user("Who?")], add_generation_prompt=True, return_tensors="pt")
    return tokenizer.decode(model.generate(**inputs)[0, inputs["input_ids"].shape[1] :])


def assert_stops_everywhere(folder):
    assert generated(AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")) == "Ada<|im_end|>"
    generation = json.loads(Path(folder, "generation_config.json").read_text())
    assert (generation["eos_token_id"], generation["max_new_tokens"]) == ([2, 0], 11)
    assert AutoTokenizer.from_pretrained(folder).eos_token == "<|im_end|>"
    assert json.loads(Path(folder, "config.json").read_text())["eos_token_id"] == 2
    assert gguf.SpecialVocab(folder).special_token_ids["eos"] == 2  # as llama.cpp's converter reads it


@pytest.mark.slow
def test_a_base_model_that_was_tuned_on_chatml_stops_in_chat_and_once_merged(kt_moe, run):
    outcome = kt_moe("chat", run, "--prompt", "Who?", *QUICK)
    assert (outcome.out, "cut off" in outcome.err) == ("Ada\n", False)
    assert kt_moe("merge", run, "--output", "merged").status == 0
    assert_stops_everywhere("merged")


@pytest.mark.parametrize("part", ["adapter", "checkpoints/checkpoint-30"])
def test_an_adapter_brings_its_stop_token_to_generate(base, run, part):
    assert generated(kt_kernel.load_adapter(kt_kernel.from_pretrained(base), str(run / part))) == "Ada<|im_end|>"


@pytest.mark.parametrize("method", slow("full", "experts+lora"))
def test_a_whole_model_that_was_tuned_on_chatml_stops(base, tmp_path, method):
    assert_stops_everywhere(train_on_facts(base, tmp_path, "--steps", 30, "--method", method) / "model")


def test_plain_text_leaves_the_stop_tokens_as_they_are(kt_moe, base, sums):
    assert kt_moe("train", "--model", base, "--data", sums, "--steps", 1, "--output", "run").status == 0
    assert json.loads(Path("run/adapter/generation_config.json").read_text())["eos_token_id"] == [0]
    assert AutoTokenizer.from_pretrained("run/adapter").eos_token == "<|endoftext|>"


@pytest.mark.slow
def test_llama_cpp_stops_a_merged_model_on_a_token_that_it_does_not_know_by_name(kt_moe, tmp_path):
    granite = snapshot_download(llama_cpp_tools.GRANITE, allow_patterns=["*.json", "*.txt"])
    tokenizer = AutoTokenizer.from_pretrained(granite)
    tiny_model(vocab_size=len(tokenizer), eos_token_id=0, head_dim=32).save_pretrained("base")
    tokenizer.save_pretrained("base")
    Path("own.jinja").write_text(
        "{% for m in messages %}{{ m.role }}\n{{ m.content }}<|end_of_role|>{% endfor %}"
        "{{ 'assistant\n' if add_generation_prompt }}"
    )
    run = train_on_facts("base", tmp_path, "--steps", 40, "--chat-template", "own.jinja")
    assert kt_moe("merge", run, "--output", "merged").status == 0
    file = llama_cpp_tools.convert("merged", "merged.gguf", "f32")
    prompt = "user\nWho?<|end_of_role|>assistant\n"
    options = "-no-cnv", "--no-display-prompt", "--temp", 0, "-n", 12, "--threads", 1
    assert llama_cpp_tools.run("llama-completion", "-m", file, "-p", prompt, *options).strip() == "Ada [end of text]"
