"""The second half of `kt-moe bench`: a whole training step, and where its time goes.

Without a model it times a random stand-in: a published one's first layers, with their share of its head.
"""

import gc
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import torch
from accelerate import init_empty_weights
from peft import LoraConfig
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

import kt_kernel
from kt_kernel.base._machine import choose_dtype
from kt_kernel.base._printing import say
from kt_kernel.benchmark._layer import Sweep
from kt_kernel.benchmark._shapes import Shape
from kt_kernel.benchmark._stopwatch import Stopwatch

_WARM_UP_STEPS = 2  # The optimizer allocates in the first, and buffers settle in the second.


class _Published(NamedTuple):
    model_type: str
    layers: int
    vocabulary: int
    heads: int
    key_value_heads: int
    others: dict[str, Any]
    period: int = 1  # of the kinds of layer


_WIDE_HEADS = {"head_dim": 128}
_PUBLISHED = {
    "granite-1b": _Published("granitemoe", 24, 49152, 16, 8, {}),
    "olmoe-7b": _Published("olmoe", 16, 50304, 16, 16, {}),
    "deepseek-v2-lite": _Published("deepseek_v2", 27, 102400, 16, 16, {"q_lora_rank": None, "n_shared_experts": 2}),
    "qwen3-30b": _Published("qwen3_moe", 48, 151936, 32, 4, _WIDE_HEADS),
    "qwen3.5-35b": _Published("qwen3_5_moe_text", 40, 248320, 16, 2, {}, period=4),
    "mixtral-8x7b": _Published("mixtral", 32, 32000, 32, 8, {}),
    "glm-4.5-air": _Published("glm4_moe", 46, 151552, 96, 8, _WIDE_HEADS),
    "qwen3-235b": _Published("qwen3_moe", 94, 151936, 64, 4, _WIDE_HEADS),
    "deepseek-v3": _Published("deepseek_v3", 61, 129280, 128, 128, {}),
    "kimi-k2": _Published("deepseek_v3", 61, 163840, 64, 64, {"n_group": 1, "topk_group": 1}),
}


def config_of(shape: Shape) -> PreTrainedConfig:
    groups = max(1, shape.hidden // 512)  # A custom shape gets Qwen3-30B's proportions.
    model = _PUBLISHED.get(shape.name, _PUBLISHED["qwen3-30b"]._replace(heads=8 * groups, key_value_heads=groups))
    config_class: Any = CONFIG_MAPPING[model.model_type]
    # Each family knows only some of these names.
    sizes = dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), shape.experts) | {
        "num_experts_per_tok": shape.top_k,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.intermediate,
        "moe_intermediate_size": shape.intermediate,
        "first_k_dense_replace": 0,
        "num_hidden_layers": model.period,
        "vocab_size": model.vocabulary * model.period // model.layers,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.key_value_heads,
        "pad_token_id": None,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    known = {field.name for field in fields(config_class)}
    return config_class(**{name: value for name, value in sizes.items() if name in known} | model.others)


def stand_in(shape: Shape, dtype: torch.dtype) -> PreTrainedModel:
    """A stock model. Each stack repeats one expert, so only the packed copy will fill memory."""
    with init_empty_weights(include_buffers=False):
        model = AutoModelForCausalLM.from_config(config_of(shape), dtype=dtype)
    source = torch.Generator().manual_seed(0)

    def values(name: str, size: torch.Size) -> torch.Tensor:
        if len(size) == 1:
            return torch.ones(size, dtype=dtype)
        # Large embeddings keep the tokens distinct, and so the routing even.
        scale = 1 if "embed" in name else 0.02
        return torch.randn(size[-2:], generator=source).mul_(scale).to(dtype).expand(size)

    state = {name: values(name, parameter.shape) for name, parameter in model.named_parameters()}
    model.load_state_dict({n: t if ".experts." in n else t.contiguous() for n, t in state.items()}, False, assign=True)
    return model


@dataclass
class StepResult:
    model: str
    layers: int
    vocabulary: int
    tokens: int
    threads: int
    pools: int
    seconds: float
    shares: dict[str, float]


def _measure(name: str, model: Any, sweep: Sweep, threads: int, pools: int) -> Iterator[StepResult]:
    config, backbone = model.config.get_text_config(), model.get_decoder()
    lora = LoraConfig(r=sweep.rank, lora_alpha=2 * sweep.rank, target_modules="all-linear")
    model = kt_kernel.get_peft_model(model, lora).train()
    # The first layer then passes a gradient on, as the many that it stands for do.
    model.get_input_embeddings().register_forward_hook(lambda _, __, output: output.requires_grad_())
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5, fused=True)
    watch, source = Stopwatch(backbone), torch.Generator().manual_seed(0)

    def step(tokens: int) -> dict[str, float]:
        ids = torch.randint(config.vocab_size, (1, tokens), generator=source)
        watch.reset()
        with watch.timing("head and loss"):  # which is all that a model does outside its backbone
            watch.claim(loss := model(input_ids=ids, labels=ids, use_cache=False).loss)
        loss.backward()
        with watch.timing("optimizer"):
            optimizer.step()
            optimizer.zero_grad()
        return watch.seconds

    for tokens in sweep.tokens:
        rounds = [step(tokens) for _ in range(_WARM_UP_STEPS + sweep.rounds)][_WARM_UP_STEPS:]
        median = sorted(rounds, key=lambda parts: sum(parts.values()))[len(rounds) // 2]
        seconds = sum(median.values())
        shares = {part: spent / seconds for part, spent in median.items()}
        yield StepResult(name, config.num_hidden_layers, config.vocab_size, tokens, threads, pools, seconds, shares)


def measure_steps(sweep: Sweep, name: str | None, shapes: list[Shape]) -> Iterator[StepResult]:
    """Of the model `name`, or else of a stand-in for each shape, on the most threads and pools."""
    threads, pools = max(sweep.threads), max(sweep.pools)
    torch.set_num_threads(threads)
    dtype, placement = choose_dtype(sweep.dtype)[0], (sweep.weights, threads, pools)
    gc.collect()
    if name:
        loaded = kt_kernel.from_pretrained(name, *placement, products=sweep.products, dtype=dtype)
        yield from _measure(name, loaded, sweep, threads, pools)
        return
    for shape in shapes:
        try:
            model = kt_kernel.offload_experts(stand_in(shape, dtype), *placement, products=sweep.products)
        except (MemoryError, ValueError) as error:  # The layer's figures stand without it.
            say("whole step", f"not timed for {shape.name}: {error}")
            continue
        yield from _measure(shape.name, model, sweep, threads, pools)
        del model
        gc.collect()
