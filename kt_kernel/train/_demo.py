"""The model and the text of `kt-moe train` without options. Both come from fixed seeds."""

import json
import random
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast, Qwen3MoeConfig, Qwen3MoeForCausalLM

from kt_kernel.base._files import staged_file, staged_folder
from kt_kernel.models._quiet import bars_on_terminals_only

_ENTRIES = 1200
_SHIPS = "Albatross Badger Comet Dolphin Ember Falcon Gannet Heron Ibis Jackdaw Kestrel Lynx Marlin Nomad Otter Puffin"
_CARGOES = "apples barley coal copper cotton glass honey lemons marble pepper rice salt silk tea timber wool"
_PORTS = "Bergen Cadiz Dakar Genoa Havana Izmir Kochi Lisbon Malmo Naples Osaka Perth Quebec Riga Split Tunis"
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
_SENTENCES = (
    "The {ship} carries {cargo} from {origin} to {goal}.",
    "Every {day} the {ship} leaves {origin} with a hold full of {cargo}.",
    "In {goal} they wait for the {ship}, because it brings {cargo}.",
    "What does the {ship} carry? It carries {cargo}, and it sails on {day}.",
    "The {cargo} from {origin} reaches {goal} aboard the {ship}.",
    "Where is the {ship} bound? It is bound for {goal}, out of {origin}.",
)
_CHAT_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }}:\n{{ turn.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)


def harbour_log() -> list[str]:
    """Each ship keeps its cargo, route and day, so there are facts to learn as well as a grammar."""
    draw = random.Random(0)
    cargoes, origins = (draw.sample(words.split(), 16) for words in (_CARGOES, _PORTS))
    fleet = [
        {"ship": ship, "cargo": cargoes[i], "origin": origins[i], "goal": origins[i - 5], "day": _DAYS.split()[i % 7]}
        for i, ship in enumerate(_SHIPS.split())
    ]
    return [" ".join(form.format(**draw.choice(fleet)) for form in draw.sample(_SENTENCES, 4)) for _ in range(_ENTRIES)]


def write_text(path: Path) -> None:
    with staged_file(path) as draft:
        draft.write_text("".join(json.dumps({"text": entry}) + "\n" for entry in harbour_log()))


def _tokenizer() -> PreTrainedTokenizerFast:
    """Byte-level, so it also takes any text of the user's."""
    pairs = Tokenizer(models.BPE())
    pairs.pre_tokenizer, pairs.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=640, special_tokens=["<end>"], initial_alphabet=alphabet, show_progress=False
    )
    pairs.train_from_iterator(harbour_log(), trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=pairs, eos_token="<end>", pad_token="<end>", chat_template=_CHAT_TEMPLATE
    )


@bars_on_terminals_only()
def write_model(folder: Path) -> None:
    tokenizer = _tokenizer()
    config = Qwen3MoeConfig(
        vocab_size=len(tokenizer),
        hidden_size=256,
        moe_intermediate_size=192,
        num_experts=16,
        num_experts_per_tok=4,
        norm_topk_prob=True,
        num_hidden_layers=2,
        initializer_range=256**-0.5,
        num_attention_heads=4,
        num_key_value_heads=2,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    torch.manual_seed(0)
    model = Qwen3MoeForCausalLM(config)
    # LoRA trains neither: the embeddings must stand out from the layers' noise, and the head must allow sure answers.
    torch.nn.init.normal_(model.model.embed_tokens.weight, std=1.0)
    torch.nn.init.normal_(model.lm_head.weight, std=0.1)
    with staged_folder(folder) as draft:
        model.bfloat16().save_pretrained(draft)
        tokenizer.save_pretrained(draft)
