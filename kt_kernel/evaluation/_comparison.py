"""From the command's options to the scores of a tuned model and of its base."""

import gc
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from peft import PeftModel

import kt_kernel
from kt_kernel.base._arguments import declared, flag
from kt_kernel.base._files import staged_file
from kt_kernel.base._machine import choose_dtype
from kt_kernel.base._printing import say
from kt_kernel.chat._conversation import load_model
from kt_kernel.config import load_keywords
from kt_kernel.data._processor import Processor
from kt_kernel.data._questions import QuestionLayouts
from kt_kernel.data._records import Record
from kt_kernel.data._settings import DataSettings
from kt_kernel.data._sources import Split, read_records, require_pictures_for_options
from kt_kernel.evaluation._cases import Case, make_cases
from kt_kernel.evaluation._report import Results, answer_lines, show_answers, show_scores
from kt_kernel.evaluation._scoring import score
from kt_kernel.models._quiet import bars_on_terminals_only, errors_only
from kt_kernel.train._folder import Run, result_of, run_of

# A run's values of these are the defaults, so that its held-out data gives the loss that it printed.
_OF_THE_RUN = ("max_length", "assistant_only", "date", "max_pixels")
_OF_ITS_BASE = ("weights", "dense_weights", "products")


def _data_settings(options: Namespace, run: Run | None) -> DataSettings:
    known = declared(DataSettings)
    given = {name: value for name, value in vars(options).items() if name in known}
    for name in given:
        if (needed := known[name].needs) and needed not in given:
            raise ValueError(f"{flag(name)} needs {flag(needed)}")
    settings = replace(DataSettings(), **{name: getattr(run.settings, name) for name in _OF_THE_RUN if run} | given)
    if settings.has_demo_data:
        raise ValueError("give the records to evaluate on, with --data or --dataset")
    return settings


def _read(settings: DataSettings) -> Iterator[Record]:
    sources: list[Path | Split] = [*map(Path, settings.data), *[Split(settings.split)] * bool(settings.dataset)]
    for source in sources:
        yield from read_records(source, settings, QuestionLayouts)


def _require_writable(output: Path, settings: DataSettings, scored: Path) -> None:
    if output.exists() and not output.is_file():
        raise ValueError(f"--output {output} is not a plain file")
    if output.exists() and any(Path(name).exists() and output.samefile(name) for name in settings.data):
        raise ValueError(f"--output {output} would overwrite the data")
    if output.exists() and output.suffix != ".jsonl" and output.resolve().is_relative_to(scored.resolve()):
        raise ValueError(f"--output {output} would overwrite a file of {scored}: give a name that ends in .jsonl")


def _score(
    options: Namespace, tuned: str, run: Run | None, records: list[Record], settings: DataSettings
) -> tuple[list[Case], Results]:
    has_own_weights = run is not None and run.settings.trains_weights
    keywords = {name: getattr(run.settings, name) for name in _OF_ITS_BASE if run and not options.model}
    keywords |= load_keywords(options)
    dtype = choose_dtype(options.dtype, keywords.get("dense_kernels", True))[0]
    keywords["with_vision"] = has_pictures = any(record.pictures for record in records)
    name, adapter = (options.model, tuned) if options.model and not has_own_weights else (tuned, None)
    model, tokenizer = load_model(name, adapter, dtype, options.trust_remote_code, keywords)
    context = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", sys.maxsize)
    revision = run.revision if run and not options.model else None
    processor = Processor(model.name_or_path, revision, tokenizer) if has_pictures else None
    cases = make_cases(records, tokenizer, settings, context, processor)
    sizes = options.batch_size, options.max_tokens
    if run is None and not isinstance(model, PeftModel):
        return cases, {"model": score(model, tokenizer, processor, cases, "model", *sizes)}
    results = score(model, tokenizer, processor, cases, "tuned", *sizes)
    if run is not None and has_own_weights:  # The two models share no weights, so they take turns in memory.
        del model
        gc.collect()
        base = options.model or run.base
        model = kt_kernel.from_pretrained(base, revision=revision, dtype=dtype, trust_remote_code=False, **keywords)
    with nullcontext() if has_own_weights else model.disable_adapter():
        return cases, {"base": score(model, tokenizer, processor, cases, "base", *sizes), "tuned": results}


@bars_on_terminals_only()
@errors_only()
def compare(options: Namespace) -> None:
    """Bad records and an output that cannot be written are refused before the model is loaded."""
    tuned = result_of(options.tuned)
    settings = _data_settings(options, run := run_of(Path(tuned)))
    if options.output:
        _require_writable(Path(options.output), settings, run.folder if run else Path(tuned))
    records = list(_read(settings))
    if "max_pixels" in options:
        require_pictures_for_options(settings, any(record.pictures for record in records))
    with staged_file(options.output) if options.output else nullcontext() as draft:
        cases, results = _score(options, tuned, run, records, settings)
        show_answers(cases, results)
        show_scores(results)
        if draft:
            with draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(answer_lines(cases, results))
    if options.output:
        say("answers", f"{len(cases):,} lines in {options.output}")
