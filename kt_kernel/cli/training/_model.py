"""The model of a run, with what it trains, and the proof that a resumed run has the same base."""

import json
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from transformers import set_seed
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

import kt_kernel
from kt_kernel.cli._machine import choose_dtype, count_threads_and_pools
from kt_kernel.cli._report import say
from kt_kernel.cli._settings import Settings
from kt_kernel.cli.data._store import Examples
from kt_kernel.cli.training._folder import Run
from kt_kernel.cli.training._integrity import checksums
from kt_kernel.cli.training._ranks import count_ranks
from kt_kernel.cli.training._weights import train_chosen_experts
from kt_kernel.formats.gguf._file import is_gguf, part_names
from kt_kernel.hf._experts import offloaded_modules


def dense_dtype(settings: Settings) -> tuple[torch.dtype, str]:
    if settings.device == "cuda" and settings.dtype == "auto":
        return torch.bfloat16, "bfloat16, on the GPU"
    return choose_dtype(settings.dtype, not settings.no_dense_kernels)


def load_model(name: str, run: Run, device: torch.device, examples: Examples) -> Any:
    settings = run.settings
    threads, pools = count_threads_and_pools(settings.threads, settings.pools)
    if settings.threads or count_ranks() > 1:  # torchrun would leave PyTorch one thread.
        torch.set_num_threads(threads)
    dtype, reason = dense_dtype(settings)
    say("tier", f"{kt_kernel.isa()} (threads: {threads}, pools: {pools})")
    say("dense layers", reason)
    model = kt_kernel.from_pretrained(
        name,
        revision=run.revision,
        weights=settings.weights,
        products=settings.products,
        threads=threads,
        pools=pools,
        gpu_experts=settings.gpu_experts,
        expert_parallel=settings.expert_parallel,
        packed_cache=settings.packed_cache or (False if settings.trains_every_expert else None),
        dense_kernels=not settings.no_dense_kernels,
        dense_weights=settings.dense_weights,
        keep_experts=settings.keep_experts,
        dtype=dtype,
        device_map=None if device.type == "cpu" else {"": device},
    )
    if model.base_model is model and hasattr(model, "model"):
        model.base_model_prefix = "model"  # Llama-4's text model misnames its backbone, which TRL calls directly.
    set_seed(settings.seed)
    if settings.has_adapters:
        model = _add_adapters(model, settings)
    elif settings.method == "experts":
        model.requires_grad_(False)
    if settings.trains_weights:
        train_chosen_experts(model, run, examples)
        say("trained", f"{count_trained(model):,} parameters" + " on this rank" * settings.expert_parallel)
    return model


def _add_adapters(model: Any, settings: Settings) -> Any:
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.rank,
        lora_alpha=settings.alpha or 2 * settings.rank,  # type: ignore[arg-type]
        lora_dropout=settings.dropout,
        use_rslora=settings.rslora,
        target_modules="all-linear" if settings.target_modules == ["all-linear"] else settings.target_modules,
        exclude_modules=list(offloaded_modules(model)) if settings.trains_weights else None,
    )
    model = kt_kernel.get_peft_model(model, config, skip_lora=settings.skip_lora)
    if not (trained := count_trained(model)):
        raise ValueError("nothing is left to train: --skip-lora freezes every adapter that --target-modules selects")
    say("adapters", f"rank {settings.rank}, {trained:,} trainable parameters")
    return model


def count_trained(model: Any) -> int:
    return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)


def _base_files(name: str, revision: str | None) -> tuple[Path, set[str]]:
    if is_gguf(name):
        return Path(name).parent, set(part_names(Path(name).name))
    folder = Path(str(cached_file(name, CONFIG_NAME, revision=revision))).parent
    names = {file for file in (CONFIG_NAME, SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME) if (folder / file).is_file()}
    if SAFE_WEIGHTS_INDEX_NAME in names and SAFE_WEIGHTS_NAME not in names:
        names.update(json.loads((folder / SAFE_WEIGHTS_INDEX_NAME).read_bytes())["weight_map"].values())
    return folder, names


def identify_base(name: str, run: Run) -> tuple[dict[str, str], str | None]:
    """The checksums of its files, which are read whole, and its commit if it is from the Hub."""
    folder, names = _base_files(name, run.revision)
    found = checksums(folder, names)
    if run.model_files and (changed := sorted(found.items() ^ run.model_files.items())):
        cause = f"{folder / changed[0][0]} has changed since {run.folder} began"
        raise ValueError(f"{cause}: put the base model back as it was, or start a new run")
    return found, None if Path(name).exists() else folder.name
