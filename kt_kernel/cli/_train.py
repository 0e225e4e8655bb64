"""`kt-moe train`: TRL's SFTTrainer on a model whose experts we run."""

import hashlib
import json
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset, disable_progress_bars
from peft import LoraConfig
from tqdm.auto import tqdm
from transformers import PrinterCallback, set_seed
from trl import SFTConfig, SFTTrainer

import kt_kernel
from kt_kernel.base._files import staged_folder
from kt_kernel.cli import _demo
from kt_kernel.cli._examples import IGNORED, Example, hold_out, read_examples
from kt_kernel.cli._files import read_text
from kt_kernel.cli._machine import choose_dtype, count_threads_and_pools
from kt_kernel.cli._models import load_tokenizer
from kt_kernel.cli._progress import Progress
from kt_kernel.cli._ranks import count_ranks, first_rank_first, is_first_rank, join_ranks, on_any_rank
from kt_kernel.cli._report import say
from kt_kernel.cli._settings import Run, Settings, open_run


def _model_name(job: Run) -> str:
    if job.settings.model:
        return job.settings.model
    folder = job.folder.absolute() / "demo-model"
    if not folder.exists():
        _demo.write_model(folder)
    return str(folder)


def _data_files(job: Run) -> list[Path]:
    if job.settings.data:
        return [Path(name) for name in job.settings.data]
    path = job.folder / "demo-text.jsonl"
    _demo.write_text(path)
    return [path]


def _prepare_examples(job: Run, tokenizer: Any) -> tuple[list[Example], list[Example]]:
    settings = job.settings
    training = read_examples(_data_files(job), tokenizer, settings)
    if settings.eval_data:
        held_out = read_examples([Path(name) for name in settings.eval_data], tokenizer, settings)
    else:
        training, held_out = hold_out(training, settings.eval_fraction, settings.seed)
    digest = hashlib.sha256()
    for example in (*training, None, *held_out):
        digest.update(json.dumps(example).encode())
    if job.digest not in (None, digest.hexdigest()):
        raise ValueError(f"the data or the tokenizer has changed since {job.folder} began, so it cannot be resumed")
    job.digest = digest.hexdigest()
    tokens = sum(len(example["input_ids"]) for example in training)
    say("examples", f"{len(training):,} to train on ({tokens:,} tokens), {len(held_out):,} held out")
    return training, held_out


def _dense_dtype(settings: Settings) -> tuple[torch.dtype, str]:
    if settings.device == "cuda" and settings.dtype == "auto":
        return torch.bfloat16, "bfloat16, on the GPU"
    return choose_dtype(settings.dtype)


def _load_model(name: str, settings: Settings, device: torch.device) -> Any:
    threads, pools = count_threads_and_pools(settings.threads, settings.pools)
    if settings.threads or count_ranks() > 1:  # torchrun would leave PyTorch one thread.
        torch.set_num_threads(threads)
    dtype, reason = _dense_dtype(settings)
    say("tier", f"{kt_kernel.isa()} (threads: {threads}, pools: {pools})")
    say("dense layers", reason)
    model = kt_kernel.from_pretrained(
        name,
        weights=settings.weights,
        threads=threads,
        pools=pools,
        gpu_experts=settings.gpu_experts,
        expert_parallel=settings.expert_parallel,
        packed_cache=settings.packed_cache,
        dtype=dtype,
        device_map=None if device.type == "cpu" else {"": device},
    )
    if model.base_model is model and hasattr(model, "model"):
        model.base_model_prefix = "model"  # Llama-4's text model misnames its backbone, which TRL calls directly.
    set_seed(settings.seed)
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.rank,
        lora_alpha=settings.alpha or 2 * settings.rank,  # type: ignore[arg-type]
        lora_dropout=settings.dropout,
        use_rslora=settings.rslora,
        target_modules="all-linear" if settings.target_modules == ["all-linear"] else settings.target_modules,
    )
    model = kt_kernel.get_peft_model(model, config, skip_lora=settings.skip_lora)
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    if not trained:
        raise ValueError("nothing is left to train: --skip-lora freezes every adapter that --target-modules selects")
    say("adapters", f"rank {settings.rank}, {trained:,} trainable parameters")
    return model


def _trainer(job: Run, model: Any, tokenizer: Any, examples: list[Example]) -> Any:
    settings = job.settings
    config = SFTConfig(
        output_dir=str(job.checkpoints),
        num_train_epochs=settings.epochs,
        max_steps=settings.steps or -1,
        per_device_train_batch_size=settings.batch_size,
        gradient_accumulation_steps=settings.accumulation,
        learning_rate=settings.learning_rate,
        lr_scheduler_type="constant_with_warmup" if settings.schedule == "constant" else settings.schedule,
        warmup_steps=settings.warmup,
        weight_decay=settings.weight_decay,
        max_grad_norm=settings.max_grad_norm,
        activation_checkpointing=settings.gradient_checkpointing,
        seed=settings.seed,
        save_steps=settings.save_steps,
        save_total_limit=2,
        max_length=None,
        pad_to_multiple_of=None,
        use_cpu=settings.device == "cpu",
        bf16=_dense_dtype(settings)[0] == torch.bfloat16,
        logging_steps=1,
        logging_nan_inf_filter=False,
        include_num_input_tokens_seen="non_padding",
        disable_tqdm=True,
        report_to="none",
    )
    config._n_gpu = min(config.n_gpu, 1)  # With more, the trainer would use DataParallel, which refuses host adapters.
    disable_progress_bars()
    trainer = SFTTrainer(model, config, train_dataset=Dataset.from_list(examples), processing_class=tokenizer)
    trainer.remove_callback(PrinterCallback)
    return trainer


def _batch(trainer: Any, examples: list[Example]) -> dict[str, torch.Tensor]:
    return {name: tensor.to(trainer.args.device) for name, tensor in trainer.data_collator(examples).items()}


@torch.no_grad()
def _choose_gpu_experts(trainer: Any, examples: list[Example]) -> None:
    """By the routing of a few batches spread over the data. Without adapters, so that a resumed run chooses alike."""
    step = trainer.args.per_device_train_batch_size
    sample = examples[:: max(1, len(examples) // (4 * step))][: 4 * step]
    with trainer.model.eval().disable_adapter():
        for start in range(0, len(sample), step):
            trainer.model(**_batch(trainer, sample[start : start + step]), use_cache=False)
    kt_kernel.choose_gpu_experts(trainer.model)


@torch.no_grad()
def _held_out_loss(trainer: Any, examples: list[Example]) -> float:
    """The mean over tokens. `Trainer.evaluate` would average over batches and add the routers' balancing loss."""
    total, count, step = 0.0, 0, trainer.args.per_device_train_batch_size
    trainer.model.eval()
    for start in tqdm(range(0, len(examples), step), desc="evaluating", leave=False, delay=2):
        batch = _batch(trainer, examples[start : start + step])
        targets = batch.pop("labels")[:, 1:]
        logits = trainer.model(**batch, use_cache=False).logits[:, :-1]
        for row, target in zip(logits, targets, strict=True):
            total += float(torch.nn.functional.cross_entropy(row.float(), target, reduction="sum"))
        count += int((targets != IGNORED).sum())
    return total / count


def _open(options: Namespace) -> Run:
    job, ranks = open_run(vars(options)), count_ranks()
    if job.digest is not None and job.ranks != ranks:
        raise ValueError(f"{job.folder} began with {job.ranks} processes, and {ranks} would take other batches")
    if job.settings.gpu_experts and job.settings.device == "cpu":
        raise ValueError("--gpu-experts needs --device cuda")
    if job.settings.expert_parallel and ranks == 1:
        raise ValueError("--expert-parallel needs several processes: start them with torchrun")
    job.ranks = ranks
    return job


def run(options: Namespace) -> int:
    job = _open(options)
    settings = job.settings
    device = join_ranks(settings.device)
    with first_rank_first():
        name = _model_name(job)
    say("model", name if settings.model else f"{name} (a small Qwen3-MoE with random weights)")
    tokenizer = load_tokenizer(name)
    if settings.chat_template:
        tokenizer.chat_template = read_text(Path(settings.chat_template))
    training, held_out = _prepare_examples(job, tokenizer)
    job.folder.mkdir(parents=True, exist_ok=True)
    trainer = _trainer(job, _load_model(name, settings, device), tokenizer, training)
    if settings.gpu_experts:
        _choose_gpu_experts(trainer, training)

    step, checkpoint = job.last_checkpoint() or (0, None)
    total = trainer.set_initial_training_values(trainer.args, trainer.get_train_dataloader())[-1]
    if step > total:
        raise ValueError(f"{job.folder} is at step {step}, beyond the {total} steps asked for")
    if checkpoint:
        say("resuming", f"after step {step}, from {checkpoint}")
    elif held_out:
        job.loss_before = _held_out_loss(trainer, held_out)
    if held_out:
        say("held-out loss", f"{job.loss_before:.4f} before training")
    if is_first_rank():
        job.save()

    progress = Progress()
    trainer.add_callback(progress)
    if step == total:  # The trainer would take one step more.
        trainer.model.load_adapter(str(checkpoint), trainer.model.active_adapter)
    else:
        with progress.watching():
            step = trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint)).global_step
    if step < total:
        on_any_rank(False)  # torchrun ends every rank once one has left, and the first may still be saving.
        say("stopped", f"after step {step}; continue with: kt-moe train --resume {job.folder}")
        return 130
    if is_first_rank():
        with staged_folder(job.folder / "adapter") as draft:
            trainer.model.save_pretrained(str(draft))
            tokenizer.save_pretrained(draft)
    if progress.tokens:
        say("speed", f"{progress.speed} on the {kt_kernel.isa()} tier, over {progress.seconds:,.1f} s")
    if held_out:
        say("held-out loss", f"{job.loss_before:.4f} before, {_held_out_loss(trainer, held_out):.4f} after")
    say("adapter", str(job.folder / "adapter"))
    return 0
