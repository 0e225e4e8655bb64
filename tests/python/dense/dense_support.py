"""Shared by the tests of the dense layers. An op's reference is PyTorch's autograd in float64."""

import peft
import torch
from hf_support import randomise_adapters
from tiny_models import EXPERTS, SCANNED, tiny_config, tiny_model

import kt_kernel
from kt_kernel.models.dense._modules import stock_class
from kt_kernel.ops.dense._linear import Layer

BF16 = torch.bfloat16
TOKENS = torch.randint(3, 259, (2, 90), generator=torch.Generator().manual_seed(1))
_PLACES = torch.arange(90)


def _masked(mask):
    """A token carries loss if it and the one before are there."""
    labels = TOKENS.masked_fill(~(mask & mask.roll(1, 1)), -100)
    return {"input_ids": TOKENS, "attention_mask": mask.long(), "labels": labels}


BATCHES = {
    "plain": {"input_ids": TOKENS, "labels": TOKENS},
    "padded": _masked(torch.stack([_PLACES >= 21, _PLACES < 75])),
    "holes": _masked(torch.stack([_PLACES % 20 < 15, _PLACES % 7 != 3])),
    "packed": {"input_ids": TOKENS, "labels": TOKENS, "position_ids": torch.stack([_PLACES % 70, _PLACES % 11])},
    "custom": {
        "input_ids": TOKENS,
        "labels": TOKENS,
        "attention_mask": (_PLACES[:, None] // 30 != _PLACES // 30).expand(2, 1, -1, -1) * torch.finfo(BF16).min,
    },
}


def normal(*shape, std=1.0, dtype=BF16):
    return (std * torch.randn(shape)).to(dtype)


def differentiate(function, inputs, trained=None, dtype=None):
    """The result of `function(**inputs)`, and the gradients of a seeded projection of it."""
    leaves = {name: t if t is None else t.detach().to(dtype or t.dtype) for name, t in inputs.items()}
    names = [name for name in trained or leaves if leaves[name] is not None]
    for name in names:
        leaves[name].requires_grad_()
    result = function(**leaves)
    result.backward(torch.randn(result.shape, generator=torch.Generator().manual_seed(5)).to(BF16).to(result.dtype))
    return {"result": result.detach()} | {name: leaves[name].grad for name in names}


def linear_inputs(rows, features, outputs, rank, has_bias=False):
    """The adapter's term is about as large as the weight's."""
    return {
        "x": normal(rows, features),
        "weight": normal(outputs, features, std=features**-0.5),
        "bias": normal(outputs) if has_bias else None,
        "a": normal(rank, features, std=features**-0.5, dtype=torch.float32) if rank else None,
        "b": normal(outputs, rank, std=rank**-0.5, dtype=torch.float32) if rank else None,
    }


def layer_of(weight, bias, a, b, threads=1, dropout=0.0, seed=None, dtype=BF16):
    return Layer(weight, bias, a, b, seed, 1.5, dropout, dtype, [threads, 0])


def linear_reference(x, weight, bias, a, b, kept=1):
    y = torch.nn.functional.linear(x, weight, bias)
    return y if a is None else y + 1.5 * (x * kept) @ a.T @ b.T


def model_of(family, dtype=BF16, kernels=True, **options):
    """Each token goes to all its experts. With `kernels` None the model is stock, experts and all."""
    config, options = tiny_config(family), SCANNED.get(family, {}) | options
    if getattr(config, "n_group", 1) == 1:
        names = "num_experts_per_tok", "num_experts_per_token", "top_k_experts"
        options = {name: EXPERTS for name in names if name in vars(config)} | options
    model = tiny_model(family, dtype=dtype, **options)
    for name, parameter in model.named_parameters():
        if family.startswith("gemma") and "q_norm" in name:  # its scores have no scale, and would amplify every error
            parameter.data /= 4
    return model if kernels is None else kt_kernel.offload_experts(model, threads=1, dense_kernels=kernels)


def adapted(model, **settings):
    """LoRA on the linear layers of attention, and on Mamba's input."""
    linear = [name for name, module in model.named_modules() if stock_class(module) is torch.nn.Linear]
    linear = [name for name in linear if "attn." in name or name.endswith(("mixer.q_proj", ".in_proj"))]
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 3, "target_modules": linear} | settings)
    return randomise_adapters(peft.get_peft_model(model, config), only=".weight")


def _step(model, batch):
    torch.manual_seed(0)
    model.zero_grad()
    if (mask := batch.get("attention_mask")) is not None and mask.is_floating_point():
        batch = batch | {"attention_mask": mask.to(model.dtype)}
    output = model.train()(**batch, use_cache=False)
    output.loss.backward()
    return output


def outcome(model, batch):
    output = _step(model, batch)
    grads = [parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None]
    logits = output.logits[:, :-1][batch["labels"][:, 1:] >= 0]
    return {"loss": output.loss, "logits": logits, "gradients": torch.cat(grads)}


def stages_of(model, batch):
    with kt_kernel.profile() as profile:
        _step(model, batch)
    return set(profile.stages)
