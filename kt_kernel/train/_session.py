"""From checked records to a saved adapter or model."""

import math
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase, TrainerState

import kt_kernel
from kt_kernel.base._files import UNFINISHED, staged_folder
from kt_kernel.base._printing import say
from kt_kernel.base._ranks import from_every_rank, from_first_rank, is_first_rank, on_any_rank, rank_and_world_size
from kt_kernel.data._processor import save_processor
from kt_kernel.data._sources import Records
from kt_kernel.data._store import Examples, PackedRows
from kt_kernel.data._text import read_chunks
from kt_kernel.models._loading import restore
from kt_kernel.models._residents import splits_of, use_splits
from kt_kernel.models._small_files import load_tokenizer
from kt_kernel.models._stop_tokens import add_stop_tokens, save_generation_config
from kt_kernel.train import _dry_run
from kt_kernel.train._base_files import BaseFiles, BeforeFirstUpdate
from kt_kernel.train._card import model_card
from kt_kernel.train._checkpoints import STATE, Saver, best_saved, explaining_failure, last_whole
from kt_kernel.train._data import make_examples
from kt_kernel.train._dpo import PreferenceTrainer
from kt_kernel.train._evaluation import NOT_FINITE, Evaluator, default_eval_steps, evaluate, is_out_of_patience
from kt_kernel.train._folder import Run
from kt_kernel.train._footprint import Sizes
from kt_kernel.train._losses import HELD_OUT, Entry, lowest, write_losses
from kt_kernel.train._model import load_model
from kt_kernel.train._next_steps import next_commands, say_next_commands
from kt_kernel.train._passes import PlannedTrainer
from kt_kernel.train._progress import Progress
from kt_kernel.train._run_plan import RunPlan
from kt_kernel.train._starting_adapter import identify_adapter, require_same_base
from kt_kernel.train._trainers import Trainer, trackers

_CARD = "README.md"


def train(run: Run, name: str, records: list[Records], device: torch.device, is_dry: bool, until: ExitStack) -> int:
    settings, is_resumed = run.settings, run.digest is not None
    trackers(settings)
    template = "".join(read_chunks(Path(settings.chat_template))) if settings.chat_template else None
    adapter = identify_adapter(run, settings.adapter) if settings.adapter else None
    # Training may have given the adapter's tokenizer a template or an end token.
    own_tokenizer = str(adapter) if adapter and (adapter / "tokenizer_config.json").is_file() else None
    tokenizer = load_tokenizer(name, run.revision, own_tokenizer, settings.trust_remote_code, settings.rules, template)
    training, held_out, stops = make_examples(run, name, records, tokenizer, until)
    rows = PackedRows(training, settings.max_length, settings.seed) if settings.packing else training
    scored = PackedRows(held_out, settings.max_length, settings.seed) if settings.packing and held_out else held_out
    if held_out and settings.rules >= 3 and not settings.eval_steps:
        run.settings = replace(run.settings, eval_steps=default_eval_steps(settings, rows, scored))
    if settings.packing:
        say("packing", f"{len(rows):,} rows, {rows.lengths.mean() / settings.max_length:.0%} full")
    if is_dry:
        _dry_run.show_examples(training, tokenizer)
    planned = RunPlan(run, Sizes(name, run.revision, adapter), rows, scored, is_new=not is_resumed)
    model = load_model(name, run, device, training)
    base = BaseFiles(name, run)
    if planned.awaits_experts:
        planned.choose()
    trainer = (PreferenceTrainer if settings.dpo else PlannedTrainer)(run, model, tokenizer, rows)
    trainer.follow(planned)
    add_stop_tokens(model, tokenizer, stops)  # The trainer has now chosen its padding, which may be the end token.
    if settings.gpu_experts:
        _split_experts(run, trainer, training)
    if settings.packing:
        trainer.require_packed_examples_apart()
    if settings.trains_weights:
        trainer.create_optimizer()  # It refuses what cannot fit, now that the experts are known.
    if is_dry:
        if adapter:
            trainer.add_callback(BeforeFirstUpdate(partial(require_same_base, run, adapter, base)))
        _dry_run.measure(trainer, planned.demand.footprint)
        return 0

    if held_out and not run.model_files:
        _score_base(run, trainer, scored)
    identification = BeforeFirstUpdate(partial(_identify_base, run, base, None if run.model_files else adapter))
    trainer.add_callback(identification)
    step, checkpoint = from_first_rank(lambda: last_whole(run))
    if step > trainer.total_steps:
        raise ValueError(f"{run.folder} is at step {step}, beyond the {trainer.total_steps} steps asked for")
    if base.are_read():
        identification.run()
    if is_resumed:
        where = f"after step {step}, from {checkpoint}" if checkpoint else "from the start: it has no whole checkpoint"
        say("resuming", where)
    if held_out:
        say("held-out loss", f"{run.loss_before:.4f} before training")
    from_first_rank(run.save)
    if not _take_steps(run, trainer, scored, checkpoint):
        on_any_rank(False)  # torchrun ends every rank once one has left.
        say("stopped", f"after step {trainer.state.global_step}; continue with: {run.resume_command}")
        return 130
    identification.run()  # A resumed run may have had no step left.
    _finish(run, trainer, tokenizer, scored, (len(training), len(held_out)))
    return 0


def _split_experts(run: Run, trainer: Trainer, examples: Examples) -> None:
    """A resumed run takes its stored split: new timings could give another, which would round differently."""
    if run.splits is None:
        trainer.choose_gpu_experts(examples)
        run.splits = from_every_rank(splits_of(trainer.model))
    use_splits(trainer.model, splits := run.splits[rank_and_world_size()[0]])
    resident, streamed = (sum(len(split[kind]) for split in splits.values()) for kind in ("resident", "streamed"))
    say("GPU experts", f"{resident:,} resident and {streamed:,} streamed, in {len(splits)} layers")


def _identify_base(run: Run, base: BaseFiles, unchecked_adapter: Path | None) -> None:
    """The checksums are saved only once the adapter has been found to belong to them."""
    base.identify()
    if unchecked_adapter:
        require_same_base(run, unchecked_adapter, base)
    from_first_rank(run.save)


def _score_base(run: Run, trainer: Trainer, held_out: Examples | PackedRows) -> None:
    """New adapters change nothing. A run of version 1 has no checksums, and only this loss can vouch for its base."""
    loss = trainer.held_out_scores(held_out)["loss"]
    if run.loss_before is None:
        run.loss_before = loss
    elif not math.isclose(loss, run.loss_before, rel_tol=0.01):
        cause = f"its held-out loss was {run.loss_before:.4f} and is {loss:.4f}"
        raise ValueError(f"the base model has changed since {run.folder} began: {cause}")


def _load_weights(run: Run, trainer: Trainer, checkpoint: Path) -> None:
    if run.settings.has_adapters:
        trainer.model.load_adapter(str(checkpoint), trainer.model.active_adapter)
    else:
        restore(trainer.model, checkpoint)


def _take_steps(run: Run, trainer: Trainer, held_out: Examples | PackedRows, checkpoint: Path | None) -> bool:
    """False if a signal stopped them."""
    total = trainer.total_steps

    def is_over(state: TrainerState) -> bool:
        return state.global_step == total or is_out_of_patience(run.settings, state.log_history)

    if checkpoint and is_over(state := TrainerState.load_from_json(str(checkpoint / STATE))):
        _load_weights(run, trainer, checkpoint)  # The trainer would take one step more.
        trainer.state = state
        return True

    def check() -> None:
        if on_any_rank(not trainer.is_finite()):
            raise RuntimeError(NOT_FINITE.format(trainer.state.global_step))

    trainer.add_callback(progress := Progress())
    if run.settings.eval_steps:  # This comes after the progress, whose clock must have stopped.
        trainer.add_callback(Evaluator(run, trainer, held_out, run.settings.eval_steps))
    trainer.add_callback(saver := Saver(run, check))
    with progress.watching(), saver.watching():
        trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
    say("speed", f"{progress.speed} on the {kt_kernel.isa()} tier, over {progress.seconds:,.1f} s")
    return is_over(trainer.state)


def _choose_step(run: Run, trainer: Trainer, held_out: Examples | PackedRows) -> Entry:
    """Gives the model the weights of the best step, and returns that step's entry in the history."""
    history = trainer.state.log_history
    last = next(entry for entry in reversed(history) if "loss" in entry)
    if held_out and HELD_OUT not in last:  # A run of version 1 or 2, or one that was shortened as it was resumed.
        last |= evaluate(trainer, held_out)
    best = from_first_rank(lambda: best_saved(run, history)) or last
    if best["step"] != last["step"]:
        if trainer.optimizer:
            trainer.optimizer.state.clear()  # This makes room for what is read.
        _load_weights(run, trainer, run.checkpoints / f"checkpoint-{best['step']}")
    return best


def _save_adapter(run: Run, model: Any, tokenizer: PreTrainedTokenizerBase, card: str) -> None:
    def save() -> None:
        with staged_folder(run.result) as draft, explaining_failure(run, draft):
            model.save_pretrained(str(draft))
            save_generation_config(model.generation_config, draft)
            tokenizer.save_pretrained(draft)
            (draft / _CARD).write_text(card)
            if run.has_pictures:
                save_processor(model.name_or_path, run.revision, draft)

    from_first_rank(save)


def _save_model(run: Run, model: Any, tokenizer: PreTrainedTokenizerBase, card: str) -> None:
    """The weights stage themselves, since they must see those that they replace."""

    def save() -> None:
        with explaining_failure(run, run.result / UNFINISHED):
            model.save_pretrained(run.result)
            with staged_folder(run.result) as draft:
                tokenizer.save_pretrained(draft)
                (draft / _CARD).write_text(card)

    if not is_first_rank():  # Under expert parallel, this sends the rank's experts.
        model.save_pretrained(run.result, is_main_process=False)
    from_first_rank(save)


def _say_scores(run: Run, trainer: Trainer, saved: Entry) -> None:
    steps, history, loss = trainer.state.global_step, trainer.state.log_history, saved[HELD_OUT]
    if steps < trainer.total_steps:
        cause = f"the held-out loss has not fallen within --patience {run.settings.patience}"
        say("ended early", f"after step {steps:,} of {trainer.total_steps:,}, as {cause}")
    if run.settings.eval_steps:
        say("best step", f"{saved['step']:,} of {steps:,}, which is the one that is saved")
    if (best := lowest(history)) and best[HELD_OUT] < loss:
        say("warning", f"step {best['step']:,} had a held-out loss of {best[HELD_OUT]:.4f}, but its checkpoint is lost")
    say("held-out loss", f"{run.loss_before:.4f} before, {loss:.4f} after")
    if "eval_margin" in saved:
        won = f"it rose in {saved['eval_won']:.0%} of the held-out pairs"
        say("margin", f"0 before, {saved['eval_margin']:.4f} after; {won}")
    if run.loss_before is not None and loss >= run.loss_before:
        start = run.settings.adapter or "the base model"
        say("warning", f"the result is no better than {start} on the held-out data: lower the rate, or add data")


def _finish(
    run: Run,
    trainer: Trainer,
    tokenizer: PreTrainedTokenizerBase,
    held_out: Examples | PackedRows,
    counts: tuple[int, int],
) -> None:
    settings, saved = run.settings, _choose_step(run, trainer, held_out)
    model = trainer.model.merge_and_unload() if settings.has_adapters and settings.trains_weights else trainer.model
    commands = [*next_commands(".", model, settings).values()]
    card = model_card(run, saved, trainer.state.global_step, counts, commands)
    (_save_model if settings.trains_weights else _save_adapter)(run, model, tokenizer, card)
    from_first_rank(lambda: write_losses(run, trainer.state.log_history))
    if held_out:
        _say_scores(run, trainer, saved)
    say("losses", f"{run.folder / 'loss.csv'}, {run.folder / 'loss.png'}")
    say(run.result.name, str(run.result))
    say_next_commands(run.result, model, settings)
