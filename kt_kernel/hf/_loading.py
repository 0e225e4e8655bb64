"""`from_pretrained`: transformers loads everything but the routed experts, which stream into packed memory."""

import contextlib
import copy
import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.logging import tqdm
from transformers.utils.quantization_config import QuantizationConfigMixin

from kt_kernel.base._private import set_checkpoint_conversions
from kt_kernel.formats._checkpoint import Block, Plan, find_blocks, plan, stored_format, stream
from kt_kernel.formats._quantised import Scheme, decoded
from kt_kernel.formats._shards import Shards, StoredTensor
from kt_kernel.formats.gguf._file import is_gguf
from kt_kernel.hf._checkpoints import open_checkpoint
from kt_kernel.hf._configs import as_native, read_config
from kt_kernel.hf._experts import PackedLinearExperts
from kt_kernel.hf._names import HUB_OPTIONS, ModelNames, fetch
from kt_kernel.hf._offload import install, take_over_dense_layers
from kt_kernel.hf._options import Options
from kt_kernel.hf._origins import origin_of_plan
from kt_kernel.hf._survey import meta_model, takeable
from kt_kernel.hf.gguf._model import locate
from kt_kernel.ops._layout import Layout
from kt_kernel.ops._memory import require_memory

ADAPTER_CONFIG = "adapter_config.json"
_REFUSED_OPTIONS = ("quantization_config", "state_dict", "variant", "ignore_mismatched_sizes")


@register_quantization_config("kt_moe")
class SwapConfig(QuantizationConfigMixin):
    def __init__(self, layouts: dict[str, Layout], options: Options) -> None:
        vars(self).update(quant_method="kt_moe", layouts=layouts, options=options)

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method}


@register_quantizer("kt_moe")
class _Swap(HfQuantizer):
    """Quantises nothing: this is transformers' hook between building a model on `meta` and filling it."""

    quantization_config: Any

    def preprocess_model(self, model: Any, dtype: Any = None, **kwargs: Any) -> None:
        layouts = self.quantization_config.layouts
        for name, layout in layouts.items():
            install(
                model, name, PackedLinearExperts(model.get_submodule(name), layout, self.quantization_config.options)
            )
        # The experts have no parameters yet that transformers could tie.
        tied = model.all_tied_weights_keys
        self.tied = {key: tied.pop(key) for key in list(tied) if key.rpartition(".")[0] in layouts}

    def postprocess_model(self, model: Any, **kwargs: Any) -> None:
        model.all_tied_weights_keys |= self.tied
        self.remove_quantization_config(model)

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True


def plan_experts(
    shards: Shards,
    names: ModelNames,
    layouts: dict[str, Layout],
    owners: dict[str, str],
    options: Options,
    scheme: Scheme,
) -> tuple[dict[str, Plan], dict[str, StoredTensor]]:
    """What to read for each module that owns its weights, and the checkpoint's other tensors."""
    plans: dict[str, Plan] = {}
    others = dict(shards.tensors)
    for block in find_blocks(shards):
        modules = [module for module in _modules_of(block, names) if module in layouts]
        # ERNIE-VL keeps the experts of two modules in one list.
        first = 0
        for module in modules:
            count = layouts[module].num_experts
            own = [first + expert for expert in options.own_experts(layouts[module])]
            plans[owners[module]] = plan(block, layouts[module], own, scheme)
            first += count
        if modules:
            if block.num_experts != first:
                raise ValueError(f"{block.name} in {shards.origin} has {block.num_experts} experts, not {first}")
            for name in block.tensor_names:
                del others[name]
    for module in layouts:
        if owners[module] not in plans:
            raise ValueError(f"{shards.origin} lacks the tensors of {module}")
    return plans, others


def _modules_of(block: Block, names: ModelNames) -> list[str]:
    return [name.rpartition(".")[0] for name in names(next(iter(block.stored.values())).name)]


def _dtype(asked: Any, config: Any, tensors: dict[str, StoredTensor]) -> torch.dtype:
    if asked in (None, "auto"):
        stored = (
            tensor.dtype
            for tensor in tensors.values()
            if tensor.dtype_code in ("BF16", "F16", "F32") and "scale" not in tensor.name
        )
        asked = config.dtype or next(stored, torch.bfloat16)
    dtype = getattr(torch, asked, None) if isinstance(asked, str) else asked
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"dtype must be 'auto', a torch dtype or the name of one, not {asked!r}")
    return dtype


def require_complete(report: dict[str, Any], origin: str, names: ModelNames, tensors: dict[str, StoredTensor]) -> None:
    """transformers would carry on with random weights."""
    for name, found, expected in sorted(report["mismatched_keys"]):
        source = next((tensor for tensor in tensors.values() if name in names(tensor.name)), f"{name} in {origin}")
        raise ValueError(f"{source} has the shape {list(found)}, not {list(expected)}")
    if missing := sorted(report["missing_keys"]):
        more = f" and {len(missing) - 1} more tensors" if len(missing) > 1 else ""
        raise ValueError(f"{origin} lacks {missing[0]}{more}")


def _restore_origin(model: Any, name: str, hub: dict[str, Any], has_generation_config: bool) -> None:
    """What transformers does by itself when it is given a name and not tensors."""
    model.name_or_path = model.config.name_or_path = name
    if model.can_generate() and not has_generation_config and not is_gguf(name):
        with contextlib.suppress(OSError):  # the file is optional
            model.generation_config = GenerationConfig.from_pretrained(name, **hub)


def _load_experts(experts: PackedLinearExperts, steps: Plan, device: torch.device, progress: Any) -> None:
    streamed = []

    def fill(packed: Any) -> None:
        stream(steps, packed, progress.update)
        streamed.extend(steps)

    experts.load(fill, partial(origin_of_plan, steps), device)
    experts.plan = steps
    progress.update(len(steps) - len(streamed))  # what the packed cache had


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    weights: str = "auto",
    threads: int | None = None,
    pools: int | None = None,
    gpu_experts: int = 0,
    *,
    expert_parallel: bool = False,
    packed_cache: str | os.PathLike[str] | bool | None = None,
    dense_kernels: bool = True,
    dense_weights: str = "auto",
    keep_experts: bool = False,
    products: str = "auto",
    **hf_kwargs: Any,
) -> Any:
    """Loads a transformers MoE model whose routed experts go straight from the files into packed host memory.

    `weights` is the experts' format in memory. `threads` and `pools` default to every core and NUMA node that the
    process may use. docs/distributed.md describes `gpu_experts`, `expert_parallel` and `packed_cache`. With
    `dense_kernels=False` every other layer stays in PyTorch. With `keep_experts`, gradient checkpointing keeps the
    experts' results and does not compute them again. `products="int8"` multiplies integer weights in 8 bits: see
    docs/int8.md. Other keywords, such as `dtype`, `revision` and `gguf_file`, mean what they mean to transformers. The
    name may also be the path of a GGUF file.
    """
    switches: dict[str, Any] = {
        "dense_kernels": dense_kernels,
        "dense_weights": dense_weights,
        "keep_experts": keep_experts,
        "products": products,
    }
    options = Options(weights, threads, pools, gpu_experts, expert_parallel, packed_cache, **switches)
    name = os.fspath(name_or_folder)
    for option in _REFUSED_OPTIONS:
        if hf_kwargs.pop(option, None):
            raise ValueError(f"kt_kernel.from_pretrained does not take {option}")
    hub = {option: hf_kwargs.pop(option) for option in HUB_OPTIONS if option in hf_kwargs}
    name = locate(name, hf_kwargs.pop("gguf_file", None), hub)
    if not is_gguf(name) and fetch(name, ADAPTER_CONFIG, hub) is not None:
        advice = "kt_kernel.from_pretrained loads a base model, and kt_kernel.load_adapter adds an adapter to it"
        if fetch(name, "config.json", hub) is None and not hf_kwargs.get("config"):
            raise ValueError(f"{name} holds only an adapter: {advice}")
        warnings.warn(f"the adapter in {name} is not loaded: {advice}", stacklevel=2)
    trust = hf_kwargs.pop("trust_remote_code", None)
    config = hf_kwargs.pop("config", None)
    if isinstance(config, PreTrainedConfig):
        config = as_native(config, trust)
    else:
        config, hf_kwargs = read_config(AutoConfig, config or name, hub | {"trust_remote_code": trust}, hf_kwargs)
    return load(name, config, partial(meta_model, trust_remote_code=trust), options, hub, hf_kwargs, complete=True)


def load(
    name: str,
    config: Any,
    build: Callable[[Any], Any],
    options: Options,
    hub: dict[str, Any],
    hf_kwargs: dict[str, Any],
    complete: bool,
) -> Any:
    """`build(config)` gives the model on `meta`. Unless `complete`, transformers may make up weights, as a head's."""
    asked_dtype = hf_kwargs.pop("dtype", hf_kwargs.pop("torch_dtype", None))
    wants_report = hf_kwargs.pop("output_loading_info", False)
    config = copy.deepcopy(config)
    # transformers must not see this: the model that it builds is not quantised.
    found = [vars(part).pop("quantization_config", None) for part in (config, config.get_text_config(decoder=True))]

    skeleton = build(config)
    layers = takeable(skeleton)
    layouts = {finding.name: layout for finding, layout in layers}
    owners = {finding.name: finding.tied_to or finding.name for finding, _ in layers}
    shards, scheme = open_checkpoint(name, hub, found[0] or found[1], skeleton, layouts)
    names = ModelNames(skeleton, hf_kwargs.get("key_mapping"))
    plans, others = plan_experts(shards, names, layouts, owners, options, scheme)
    formats = {module: stored_format(steps, must_agree=options.weights == "auto") for module, steps in plans.items()}
    layouts = {module: replace(layout, stored_format=formats[owners[module]]) for module, layout in layouts.items()}
    dtype = _dtype(asked_dtype, config, others)
    others = decoded(others, scheme, dtype, is_used=names)

    needed = sum(options.packed_bytes(layouts[module]) for module in plans)
    if hf_kwargs.get("device_map") in (None, "cpu"):
        num_others = skeleton.num_parameters() - sum(layouts[module].num_weights for module in plans)
        needed += num_others * dtype.itemsize
    require_memory(needed, name)

    # A kernel from the Hub would replace a whole MoE block, and unpack the experts at every step.
    hf_kwargs.setdefault("use_kernels", False)
    model, report = type(skeleton).from_pretrained(
        None,
        config=skeleton.config,
        state_dict=others,
        dtype=dtype,
        quantization_config=SwapConfig(layouts, options),
        output_loading_info=True,
        **hf_kwargs | ({"ignore_mismatched_sizes": True} if complete else {}),
    )
    if complete:
        require_complete(report, name, names, others)
    for tensor in shards.tensors:
        names(tensor)
    set_checkpoint_conversions(model, names.used_rules)
    _restore_origin(model, name, hub, "generation_config" in hf_kwargs)

    with tqdm(total=sum(map(len, plans.values())), desc="Packing experts", unit="matrix") as progress:
        for module, owner in owners.items():
            experts = model.get_submodule(module)
            if owner == module:
                beside = next(model.get_submodule(module.rpartition(".")[0]).parameters(), None)
                _load_experts(experts, plans[module], model.device if beside is None else beside.device, progress)
            else:
                experts.tie_to(model.get_submodule(owner))
    take_over_dense_layers(model, options)
    return (model, report) if wants_report else model
