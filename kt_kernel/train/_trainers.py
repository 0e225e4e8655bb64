"""TRL's SFTTrainer on examples that lie on disk."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from datasets import Dataset, disable_progress_bars
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase, PrinterCallback
from transformers.integrations import get_available_reporting_integrations
from trl import SFTConfig, SFTTrainer

import kt_kernel
from kt_kernel.data._collator import with_pictures
from kt_kernel.data._examples import IGNORED, Example, apart, joined
from kt_kernel.data._store import Examples, PackedRows
from kt_kernel.models._packing import takes_one_packed_row
from kt_kernel.ops._memory import in_memory_order
from kt_kernel.train._folder import Run
from kt_kernel.train._model import dense_dtype
from kt_kernel.train._schedule import PositiveRates
from kt_kernel.train._settings import Settings

Batch = dict[str, Any]

_TOKENS = "tokens"


def trackers(settings: Settings) -> list[str]:
    names = [name for name in settings.report_to if name != "none"]
    installed = get_available_reporting_integrations() if names else []
    if missing := [name for name in names if name not in installed]:
        found = ", ".join(installed) or "none"
        raise ValueError(f"--report-to {missing[0]}: no such tracker is installed (transformers finds {found})")
    return names


class _Config(SFTConfig):
    @property
    def n_gpu(self) -> int:
        """With more, the trainer would use DataParallel, which refuses host adapters."""
        return min(super().n_gpu, 1)

    def get_warmup_steps(self, num_training_steps: int) -> int:
        """A warm-up begins at the rate 0, so a run of one step would learn nothing."""
        return super().get_warmup_steps(num_training_steps) if num_training_steps > 1 else 0


def _config(run: Run) -> SFTConfig:
    settings = run.settings
    return _Config(
        output_dir=str(run.folder),
        run_name=run.folder.resolve().name,
        num_train_epochs=settings.epochs,
        max_steps=settings.steps or -1,
        per_device_train_batch_size=settings.batch_size,
        gradient_accumulation_steps=settings.accumulation,
        learning_rate=settings.learning_rate,
        lr_scheduler_type="constant_with_warmup" if settings.schedule == "constant" else settings.schedule,
        warmup_steps=settings.warmup,
        weight_decay=settings.weight_decay,
        max_grad_norm=settings.max_grad_norm,
        activation_checkpointing=bool(settings.gradient_checkpointing),
        seed=settings.seed,
        save_steps=settings.save_steps,
        max_length=None,
        pad_to_multiple_of=None,
        dataset_kwargs={"skip_prepare_dataset": True},
        remove_unused_columns=False,
        use_cpu=settings.device == "cpu",
        bf16=dense_dtype(settings)[0] == torch.bfloat16,
        logging_steps=1,
        logging_nan_inf_filter=False,
        disable_tqdm=True,
        report_to=trackers(settings),
    )


def log_probs(model: nn.Module, batch: Batch) -> Tensor:
    """Of each token but a row's first, and 0 where it is not learned. TRL's head never holds all the logits."""
    return model(**batch, use_cache=False, fused_lm_head=True).log_probs


class Trainer(SFTTrainer):
    model: Any
    train_dataset: Any

    def __init__(self, run: Run, model: Any, tokenizer: PreTrainedTokenizerBase, rows: Examples | PackedRows) -> None:
        disable_progress_bars()
        self.settings = settings = run.settings
        options = {"seed": settings.seed, "in_backward": settings.update_in_backward, "threads": settings.threads}
        lean_adamw: Any = kt_kernel.AdamW, {"lr": settings.learning_rate, **options}
        # TRL insists on a `Dataset`, of which it reads one row here.
        super().__init__(
            model,
            _config(run),
            train_dataset=Dataset.from_list([{name: rows[0][name] for name in ("input_ids", "labels")}]),
            processing_class=tokenizer,
            optimizer_cls_and_kwargs=lean_adamw if settings.trains_weights else None,  # Its own suits FP32 adapters.
        )
        self.remove_callback(PrinterCallback)
        if settings.rules >= 3:  # An older run keeps its schedule and its loss.
            self.add_callback(PositiveRates(self, settings.schedule))
            # Vision-language models say no, and would get a mean of their batches' means, which merging would change.
            # TRL computes the loss itself, so it can always be the mean over the step's tokens.
            self.model_accepts_loss_kwargs = True
        self.unlogged: dict[str, float] = {}  # Scores that join the step's own entry in the history.
        self.train_dataset, self._joins_rows = rows, settings.packing and takes_one_packed_row(model)
        self._pad, self.data_collator = with_pictures(self.data_collator, rows.processor), self._collate_counted

    @property
    def total_steps(self) -> int:
        return self.set_initial_training_values(self.args, self.get_train_dataloader())[-1]

    def _collate(self, rows: list[Example]) -> Batch:
        if self._joins_rows:
            rows = [joined([example for row in rows for example in apart(row)])]
        return self._pad(rows)

    def _collate_counted(self, rows: list[Example]) -> Batch:
        """A packed batch has no mask that would tell its tokens from its padding."""
        return self._collate(rows) | {_TOKENS: torch.tensor(sum(len(row["input_ids"]) for row in rows))}

    def batch(self, rows: list[Example]) -> Batch:
        items = self._collate(rows).items()
        return {name: item.to(self.args.device) if torch.is_tensor(item) else item for name, item in items}

    def batches(self, examples: Examples | PackedRows) -> Iterator[Batch]:
        size = self.settings.batch_size
        for start in tqdm(range(0, len(examples), size), desc="evaluating", leave=False, delay=2, disable=None):
            yield self.batch([examples[i] for i in range(start, min(start + size, len(examples)))])

    def training_step(self, model: nn.Module, inputs: Batch, num_items_in_batch: Tensor | int | None = None) -> Tensor:
        self.state.num_input_tokens_seen += int(self.accelerator.reduce(inputs.pop(_TOKENS), "sum"))
        self._last_batch = dict(inputs)
        return super().training_step(model, inputs, num_items_in_batch)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self.settings.update_in_backward:
            logs.pop("grad_norm", None)  # There is none.
        scores, self.unlogged = self.unlogged, {}
        super().log(logs | scores | {"num_input_tokens_seen": self.state.num_input_tokens_seen}, start_time)

    @torch.no_grad()
    def is_finite(self) -> bool:
        """A step's loss is from before its update, and finite weights can still be too large to use."""
        trained = (in_memory_order(one) for one in self.model.parameters() if one.requires_grad and one.numel())
        outputs = log_probs(self.model.eval(), self._last_batch)
        return all(tensor.isfinite().all() for tensor in (outputs, *(torch.stack(one.aminmax()) for one in trained)))

    def _without_adapters(self) -> AbstractContextManager[object]:
        return self.model.eval().disable_adapter() if self.settings.has_adapters else nullcontext(self.model.eval())

    @torch.no_grad()
    def held_out_scores(self, examples: Examples | PackedRows) -> dict[str, float]:
        self.model.eval()
        with self.accelerator.autocast():  # The model does this itself only once it has been trained.
            return self._scores(examples)

    def _scores(self, examples: Examples | PackedRows) -> dict[str, float]:
        """The mean over tokens. `evaluate` would average over batches and add the routers' balancing loss."""
        total, count = 0.0, 0
        for batch in self.batches(examples):
            total -= float(log_probs(self.model, batch).double().sum())
            count += int((batch["labels"][:, 1:] != IGNORED).sum())
        return {"loss": total / count}

    @torch.no_grad()
    def choose_gpu_experts(self, examples: Examples) -> None:
        """By the routing of a few batches spread over the data."""
        with self._without_adapters():
            for batch in self.batches(examples.sample(4 * self.settings.batch_size)):
                log_probs(self.model, batch)
        kt_kernel.choose_gpu_experts(self.model)

    def require_packed_examples_apart(self) -> None:
        """The loss of a row's second example must have no gradient at all towards the first."""
        ids = list(range(3, 153))  # DeepSeek-V4 pools windows of 128 tokens.
        row = joined([{"input_ids": ids, "labels": [IGNORED] * len(ids)}, {"input_ids": ids, "labels": ids}])
        nudge = torch.zeros(2 * len(ids), 1, device=self.args.device, requires_grad=True)
        hook = self.model.get_input_embeddings().register_forward_hook(lambda _, __, out: out * (1 + nudge.to(out)))
        refusal = f"--packing cannot be used with {self.model.config.model_type}"
        batch = self.batch([row] * (1 if self._joins_rows else min(2, self.settings.batch_size)))
        try:
            with hook, self._without_adapters():
                (gradient,) = torch.autograd.grad(log_probs(self.model, batch).sum(), nudge)
        except Exception as error:  # Some layers know that they cannot, and each says so in its own way.
            raise ValueError(f"{refusal}: {error}") from error
        if gradient[: len(ids)].any():
            raise ValueError(f"{refusal}: its layers let an example see the one before it")
