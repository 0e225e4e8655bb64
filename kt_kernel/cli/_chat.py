"""`kt-moe chat`: a model's answers go to standard output as they are made, and everything else to standard error."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import fields
from datetime import date
from typing import Any

import torch
from transformers import StoppingCriteriaList, set_seed
from transformers.generation import GenerateDecoderOnlyOutput

import kt_kernel
from kt_kernel.base._machine import choose_dtype
from kt_kernel.checkpoint._hub import fetch
from kt_kernel.checkpoint.gguf._file import is_gguf
from kt_kernel.config import load_keywords
from kt_kernel.data._chat import Template
from kt_kernel.data._examples import plain_prompt
from kt_kernel.data._reply import Marks, Printer, Reader
from kt_kernel.data._stops import Stops
from kt_kernel.data._tokens import Encoder
from kt_kernel.data._turns import turn
from kt_kernel.export._base import Base
from kt_kernel.models._quiet import bars_on_terminals_only, errors_only
from kt_kernel.models._small_files import load_tokenizer
from kt_kernel.models._stop_tokens import token_ids
from kt_kernel.train._adapters import locate

_CLEAR = "/clear"
# transformers has renamed it, and warns of the old name.
_CACHE = "cache" if "cache" in {field.name for field in fields(GenerateDecoderOnlyOutput)} else "past_key_values"


def _note(text: str, end: str = "\n") -> None:
    print(text, end=end, file=sys.stderr, flush=True)


class _Conversation:
    def __init__(self, model: Any, tokenizer: Any, options: Namespace) -> None:
        self.model, self.tokenizer, self.options = model, tokenizer, options
        self.encoder, self.template = Encoder(tokenizer), Template(tokenizer, date.today())
        self.context = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", sys.maxsize)
        self.ends = token_ids(model.generation_config.eos_token_id, tokenizer.eos_token_id)
        self.marks = None if options.raw else Marks(None, ())
        if tokenizer.chat_template and not options.raw:  # Not every model or adapter lists its template's stops.
            stops = Stops(self.template, tokenizer)
            self.ends, self.marks = token_ids(self.ends, stops.ids), Marks(self.template, stops.tags)
        self.clear()

    def clear(self) -> None:
        self.turns = [turn("system", self.options.system)] if self.options.system else []
        self.cached: list[int] = []
        self.cache = None

    def _prompt(self, said: str) -> list[int]:
        """As `train` makes it."""
        turns = [*self.turns, turn("user", said)]
        if self.tokenizer.chat_template and not self.options.raw:
            return self.encoder.first(self.template.render(turns, is_prompt=True), self.context)
        return self.encoder.lead + self.encoder.first(said if self.options.raw else plain_prompt(turns), self.context)

    def _sampling(self) -> dict[str, Any]:
        """Nothing leaves it to the model's generation config."""
        temperature = self.options.temperature
        if temperature is None:
            return {}
        return {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}

    def answer(self, said: str) -> None:
        ids = self._prompt(said)
        if len(ids) >= self.context:
            raise ValueError(f"the conversation fills the model's context of {self.context:,} tokens")
        # A template may rewrite earlier turns, and some layers' caches cannot be cut back.
        cache = self.cache if len(self.cached) < len(ids) and ids[: len(self.cached)] == self.cached else None
        self.cache, limit = None, min(self.options.max_tokens, self.context - len(ids))
        reader = Reader(self.tokenizer, self.marks, self.ends, len(ids))
        result = self.model.generate(
            input_ids=torch.tensor([ids]),
            attention_mask=torch.ones(1, len(ids), dtype=torch.long),
            max_new_tokens=limit,
            eos_token_id=self.ends or None,
            pad_token_id=min(self.ends, default=0),
            streamer=(printer := Printer(reader)),
            stopping_criteria=StoppingCriteriaList([reader]),
            use_cache=True,
            return_dict_in_generate=True,
            **{_CACHE: cache},
            **self._sampling(),
        )
        reply = printer.finish(tokens := result.sequences[0].tolist())
        self.cached, self.cache = tokens[:-1], getattr(result, _CACHE)
        self.turns += [turn("user", said), turn("assistant", reply.answer)]
        if not reply.is_ended:
            _note(f"[cut off after {limit:,} tokens]")


def _sources(options: Namespace) -> tuple[Base, str | None]:
    """The model, and its adapter if it has one."""
    model, adapter = options.model, options.adapter
    if adapter is None and not is_gguf(model) and fetch(model, "config.json", {}) is None:
        model, adapter = None, model
    if adapter is None:
        return Base(model), None
    adapter, revision = locate(adapter, model)
    return Base.of(adapter, model, revision), adapter


def _load(options: Namespace) -> _Conversation:
    base, adapter = _sources(options)
    has_own = adapter and fetch(adapter, "tokenizer_config.json", {})  # Training may have given it a template.
    tokenizer = load_tokenizer(base.name, base.revision, adapter if has_own else None, options.trust_remote_code)
    if options.threads:
        torch.set_num_threads(options.threads)
    dtype = choose_dtype(options.dtype, options.dense_kernels)[0]
    model = kt_kernel.from_pretrained(
        base.name, revision=base.revision, dtype=dtype, trust_remote_code=False, **load_keywords(options)
    )
    return _Conversation(kt_kernel.load_adapter(model, adapter) if adapter else model, tokenizer, options)


def _lines() -> Iterator[str]:
    if is_typed := sys.stdin.isatty():
        _note(f"{_CLEAR} forgets the conversation, Ctrl-C stops an answer, and Ctrl-D ends.")
    while True:
        _note("> " * is_typed, end="")
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")


@bars_on_terminals_only()
@errors_only()
def run(options: Namespace) -> int:
    if options.raw and options.system:
        raise ValueError("--system needs the chat template, and does not go with --raw")
    conversation = _load(options)
    if options.seed is not None:
        set_seed(options.seed)
    if options.prompt is not None:
        conversation.answer(options.prompt)
        return 0
    for line in _lines():
        try:
            conversation.clear() if line.strip() == _CLEAR else conversation.answer(line)
        except (KeyboardInterrupt, ValueError) as error:
            if not sys.stdin.isatty():
                raise
            _note(f"\n[{str(error) or 'stopped'}; that turn is forgotten]")
    return 0
