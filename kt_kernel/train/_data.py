"""The examples of a run. A resumed run must arrive at those that it began with."""

from contextlib import ExitStack
from dataclasses import replace
from datetime import date, timedelta
from pathlib import Path

from tqdm.auto import tqdm

from kt_kernel.base._printing import say
from kt_kernel.base._ranks import is_first_rank
from kt_kernel.data._examples import ExampleMaker
from kt_kernel.data._sources import Records, Split
from kt_kernel.data._store import Examples, digest_of
from kt_kernel.data._tokens import Tokenizer
from kt_kernel.train._folder import Run, scratch_file

DEMO_TEXT = "demo-text.jsonl"


def read_data(run: Run, until: ExitStack) -> list[Records]:
    """Those to train on, and then the held-out ones if they are given."""
    settings, split = run.settings, run.settings.eval_split
    training: list[Path | Split] = [*map(Path, settings.data), *[Split(settings.split)] * bool(settings.dataset)]
    held_out: list[Path | Split] = [Split(split)] if split else [*map(Path, settings.eval_data)]
    parts = (training or [run.folder / DEMO_TEXT], held_out)
    return [Records(sources, settings, scratch_file(run, until)) for sources in parts if sources]


def _possible_days(run: Run, tokenizer: Tokenizer) -> list[date]:
    """Version 1 did not keep the date. It wrote run.json soon after it had read the data, perhaps in another zone."""
    if run.settings.date:
        return [date.fromisoformat(run.settings.date)]
    written = date.fromtimestamp((run.folder / "run.json").stat().st_mtime)
    shifts = (0, -1, 1, -2, 2) if "strftime_now" in str(tokenizer.chat_template) else (0,)
    return [written + timedelta(days) for days in shifts]


def _tokenise(run: Run, parts: list[Records], maker: ExampleMaker, until: ExitStack) -> tuple[Examples, Examples]:
    made = []
    for records in parts:
        hidden = None if is_first_rank() else True  # With None, a bar needs a terminal.
        shown = tqdm(records, desc="tokenising", unit="record", leave=False, delay=2, disable=hidden)
        made.append(Examples.write(maker.examples(shown), scratch_file(run, until)))
        if not made[-1]:
            maker.tally.print()
            which = "held-out record" if len(made) > 1 else "record"
            raise ValueError(f"no {which} has anything to learn within --max-length {run.settings.max_length}")
    return (made[0], made[1]) if len(made) > 1 else made[0].hold_out(run.settings.eval_fraction, run.settings.seed)


def make_examples(
    run: Run, parts: list[Records], tokenizer: Tokenizer, until: ExitStack
) -> tuple[Examples, Examples, list[int]]:
    """(training, held out, the tokens that end their chats' turns). Sets the run's digest and date."""
    days = _possible_days(run, tokenizer)
    for day in days:
        with ExitStack() as files:
            training, held_out = _tokenise(run, parts, maker := ExampleMaker(tokenizer, run.settings, day), files)
            if run.digest in (None, digest := digest_of(training, held_out)):
                until.push(files.pop_all())
                break
    else:
        advice = "; if neither has, give the day on which it began, as --date YYYY-MM-DD" if len(days) > 1 else ""
        cause = f"the data or the tokenizer has changed since {run.folder} began"
        raise ValueError(f"{cause}, so it cannot be resumed{advice}")
    run.digest, run.settings = digest, replace(run.settings, date=day.isoformat())
    tokens = training.lengths.sum()
    say("examples", f"{len(training):,} to train on ({tokens:,} tokens), {len(held_out):,} held out")
    maker.tally.print()
    return training, held_out, maker.stop_tokens
