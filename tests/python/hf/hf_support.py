"""Shared by the tests of the Hugging Face layer. Stock transformers and PEFT in FP32 are the reference."""

import json
import subprocess
import sys
import weakref

import peft
import torch
from safetensors.torch import load_file, save_file
from tiny_models import tiny_model
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import kt_kernel

BF16_ERROR = 0.012
EXPERT_PARAMETERS = ["experts.gate_up_proj", "experts.down_proj"]
PROJECTIONS = ["gate_proj", "up_proj", "down_proj"]
TOKENS = torch.randint(3, 259, (2, 24), generator=torch.Generator().manual_seed(1))


def relative_error(actual, expected):
    return float((actual.detach().double() - expected.detach().double()).norm() / expected.detach().double().norm())


def unpacked(experts):
    return {name: getattr(experts, name).unpack() for name in experts.layout.shapes}


class _Choices(TorchFunctionMode):
    """For each of TOKENS, the sets of experts that routers pick for it."""

    def __init__(self):
        super().__init__()
        self.of_token = [set() for _ in TOKENS.flatten()]

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function in (torch.topk, torch.Tensor.topk) and result[1].shape[:-1].numel() == TOKENS.numel():
            for choices, ids in zip(self.of_token, result[1].flatten(0, -2).tolist(), strict=True):
                choices.add(tuple(sorted(ids)))
        return result


def logits(model):
    with torch.no_grad(), _Choices() as choices:
        result = model.eval()(input_ids=TOKENS, use_cache=False).logits.float()
    result.choices = choices.of_token
    return result


def token_errors(actual, expected):
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).flatten()


def assert_same_logits(actual, expected, worst=2 * BF16_ERROR):
    """Every token, unless rounding tipped a later router's near tie and it went to other experts. Few may."""
    same_route = torch.tensor([one == other for one, other in zip(actual.choices, expected.choices, strict=True)])
    errors = token_errors(actual, expected)[same_route]
    assert (~same_route).sum() <= 2
    assert errors.quantile(0.9) < BF16_ERROR
    assert errors.max() < worst


def assert_other_logits(actual, expected):
    assert token_errors(actual, expected).median() > 3 * BF16_ERROR


def randomise_adapters(model, seed=0, only=""):
    """Large enough that a lost or misplaced term fails."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in sorted(model.named_parameters()):
            if ".lora_" in name and only in name:
                parameter.copy_(0.15 * torch.randn(parameter.shape, generator=generator))
    return model


def offloaded(family="qwen3_moe", **options):
    return kt_kernel.offload_experts(tiny_model(family, **options), threads=1)


def lora_config(**settings):
    if "target_modules" not in settings:
        settings = {"target_modules": ["q_proj"], "target_parameters": EXPERT_PARAMETERS} | settings
    return peft.LoraConfig(**{"r": 3, "lora_alpha": 6, "task_type": "CAUSAL_LM"} | settings)


def adapted(family="qwen3_moe", *, model_options=None, skip_lora=False, **settings):
    model = kt_kernel.get_peft_model(offloaded(family, **model_options or {}), lora_config(**settings), skip_lora)
    return randomise_adapters(model)


def in_stock_peft(model, folder, family="qwen3_moe", **options):
    """`model`'s adapter, saved and then loaded with no code of ours."""
    model.save_pretrained(folder)
    stock = tiny_model(family, **options)
    return peft.PeftModel.from_pretrained(stock, folder, is_trainable=True, strict_adapter_check="error")


def gradients(model):
    model.zero_grad()
    model.train()(input_ids=TOKENS, labels=TOKENS, use_cache=False).loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


def edit_tensors(file, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    edit(tensors)
    save_file(tensors, file, metadata={"format": "pt"})


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def run_python(code, *arguments):
    command = [sys.executable, "-c", f"import sys; sys.path[:0] = {sys.path!r}\n{code}", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)


class DenseStacks(TorchDispatchMode):
    """Counts the plain tensors that ops allocate in the shape of a stack of `model`'s experts, either way round."""

    def __init__(self, model):
        super().__init__()
        stacks = [parameter.shape for parameter in model.parameters() if parameter.dim() == 3]
        self.shapes = {*stacks, *((experts, columns, rows) for experts, rows, columns in stacks)}
        self.count, self.most_alive, self.alive = 0, 0, weakref.WeakValueDictionary()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        is_new = type(result) is torch.Tensor and not result.is_meta and not op.is_view and id(result) not in self.alive
        if is_new and result.shape in self.shapes:
            self.count += 1
            self.alive[id(result)] = result
            self.most_alive = max(self.most_alive, len(self.alive))
        return result
