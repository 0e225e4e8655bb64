"""What `chat` prints and remembers of a reply. The model is made to write a given text, token by token."""

import io

import pytest
import torch
from chat_support import tokenizer_for
from cli_support import assistant, slow, user
from tiny_models import tiny_model, tiny_tokenizer
from transformers import GenerationMixin, LogitsProcessorList

HARMONY = "<|channel|>analysis<|message|>SUMS<|end|><|start|>assistant<|channel|>final<|message|>FOUR<|return|>"


@pytest.fixture
def chat(kt_moe, monkeypatch):
    """Asks twice. Gives the outcome, and the second prompt."""

    def run(tokenizer, reply, *options):
        tokenizer.add_special_tokens({"extra_special_tokens": [t for t in tokenizer.get_added_vocab() if "|" in t]})
        tokenizer.add_special_tokens({"eos_token": "<|endoftext|>", "bos_token": "<s>"})
        tokenizer.save_pretrained("model")
        tiny_model(vocab_size=len(tokenizer), eos_token_id=0, num_hidden_layers=1).save_pretrained("model")
        script, prompts = tokenizer.encode(reply + "and on" * 20, add_special_tokens=False), []

        def scripted(model, input_ids, **settings):
            def force(ids, scores):
                return torch.full_like(scores, -1e9).index_fill(1, torch.tensor(script[ids.shape[1] - start]), 0)

            prompts.append(tokenizer.decode(input_ids[0]))
            start = input_ids.shape[1]
            return generate(model, input_ids=input_ids, logits_processor=LogitsProcessorList([force]), **settings)

        generate = GenerationMixin.generate
        monkeypatch.setattr(GenerationMixin, "generate", scripted)
        monkeypatch.setattr("sys.stdin", io.StringIO("One\nTwo\n"))
        outcome = kt_moe("chat", "model", "--threads", 1, "--dtype", "float32", "--max-tokens", 60, *options)
        assert outcome.status == 0, outcome.err
        return outcome, prompts[-1]

    return run


def history(tokenizer, answer):
    turns = [user("One"), assistant(answer), user("Two")]
    return tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("gptoss", HARMONY),
        ("qwen3", "<think>\nSUMS\n</think>\n\nFOUR<|im_end|>"),
        ("qwen3_5_think", "SUMS\n</think>\n\nFOUR<|im_end|>"),
        *slow(
            ("gptoss", HARMONY.replace("<|return|>", "<|end|>")),
            ("qwen2_5", "<think>SUMS</think>FOUR<|im_end|>"),
            ("glm4moe", "\n<think>SUMS</think>\nFOUR<|user|>"),
            ("glm5", "SUMS</think>FOUR<|user|>"),
            ("gemma4", "<|channel>thought\nSUMS\n<channel|>FOUR<turn|>"),
            ("mistral_large_4", "[THINK]SUMS[/THINK]FOUR<|endoftext|>"),
            ("muse_glimmer", " to=self<|message|>SUMS<|eom|><|start|>assistant to=user<|message|>FOUR<|eot|>"),
            ("laguna_v4", "SUMS</think>FOUR</assistant>"),
        ),
    ],
)
def test_reasoning_is_shown_apart_and_the_history_holds_the_answer(chat, name, reply):
    outcome, prompt = chat(tokenizer := tokenizer_for(name), reply)
    assert outcome.out == "FOUR\nFOUR\n"
    assert outcome.err.splitlines().count("SUMS") == 2
    assert "cut off" not in outcome.err
    assert prompt.partition("One")[2] == history(tokenizer, "FOUR").partition("One")[2]


@pytest.mark.parametrize(
    ("name", "reply", "answer"),
    [
        ("gptoss", "<|channel|>final<|message|>FOUR<|return|>", "FOUR"),
        ("deepseekv3", "FOUR<\uff5cend\u2581of\u2581sentence\uff5c>", "FOUR"),
        ("qwen3", "<b>é 😀</b> uses <think> and </think> <<|im_end|>", "<b>é 😀</b> uses <think> and </think> <"),
    ],
)
def test_an_answer_without_reasoning_is_printed_whole(chat, name, reply, answer):
    assert chat(tokenizer_for(name), reply)[0].out == f"{answer}\n" * 2


def test_reasoning_that_is_cut_off_is_no_answer(chat):
    outcome, prompt = chat(tokenizer_for("qwen3_5_think"), "SUMS", "--max-tokens", 4)
    assert (outcome.out, outcome.err.count("SUMS\n\n[cut off after 4 tokens]")) == ("\n\n", 2)
    assert "SUMS" not in prompt


def test_an_ending_of_several_tokens_stops_the_answer(chat):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template.replace("<|im_end|>", "<no_token>")
    outcome, prompt = chat(tokenizer, "FOUR<no_token>")
    assert (outcome.out, prompt) == ("FOUR\nFOUR\n", history(tokenizer, "FOUR"))
