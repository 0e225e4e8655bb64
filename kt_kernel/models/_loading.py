"""Loads a checkpoint: transformers loads everything but the routed experts, which stream into packed memory.

`load` makes a new model, and `restore` reads a save back into one that exists.
"""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.logging import tqdm
from transformers.utils.quantization_config import QuantizationConfigMixin

from kt_kernel.base._private import set_checkpoint_conversions
from kt_kernel.checkpoint._checkpoint import Checkpoint
from kt_kernel.checkpoint._open import open_local
from kt_kernel.checkpoint._quantised import decoded
from kt_kernel.checkpoint._rows import joined
from kt_kernel.checkpoint._shards import StoredTensor
from kt_kernel.models._configs import blaming_config, read_generation_config, unquantised
from kt_kernel.models._dense_weights import DenseWeights, is_all_on_cpu
from kt_kernel.models._experts import PackedLinearExperts, offloaded_modules
from kt_kernel.models._names import ModelNames
from kt_kernel.models._offload import install, prepare_dense_layers
from kt_kernel.models._options import Options
from kt_kernel.models._origins import origin_of_stored
from kt_kernel.models._quiet import bars_on_terminals_only, errors_only
from kt_kernel.models._recognition import offloadable
from kt_kernel.models._saving import skeleton_of, stock_state
from kt_kernel.models.dense import interleave_weights
from kt_kernel.models.dense._streaming import device_too_small, move_and_stream
from kt_kernel.ops._layout import Layout
from kt_kernel.weights._cache import weight_cache
from kt_kernel.weights._residence import SLOTS


@register_quantization_config("kt_moe")
class _SwapConfig(QuantizationConfigMixin):
    def __init__(self, layouts: dict[str, Layout], options: Options) -> None:
        vars(self).update(quant_method="kt_moe", layouts=layouts, options=options)

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method}


@register_quantizer("kt_moe")
class _Swap(HfQuantizer):
    """Quantises nothing: this is transformers' hook between building a model on `meta` and filling it."""

    quantization_config: Any

    def preprocess_model(self, model: PreTrainedModel, dtype: object = None, **kwargs: object) -> None:
        layouts = self.quantization_config.layouts
        for name, layout in layouts.items():
            install(
                model, name, PackedLinearExperts(model.get_submodule(name), layout, self.quantization_config.options)
            )
        # The experts have no parameters yet that transformers could tie.
        tied = model.all_tied_weights_keys
        self.tied = {key: tied.pop(key) for key in list(tied) if key.rpartition(".")[0] in layouts}

    def postprocess_model(self, model: PreTrainedModel, **kwargs: object) -> None:
        model.all_tied_weights_keys |= self.tied
        self.remove_quantization_config(model)

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True


def dense_dtype(
    asked: str | torch.dtype | None, config: PreTrainedConfig, tensors: Iterable[StoredTensor] = ()
) -> torch.dtype:
    """By default the checkpoint's, but BF16 for float16, for which neither we nor most CPUs have kernels."""
    if asked in (None, "auto"):
        stored = (t.dtype for t in tensors if t.dtype_code in ("BF16", "F16", "F32") and "scale" not in t.name)
        found = dense_dtype(config.dtype or next(stored, torch.bfloat16), config)
        return torch.bfloat16 if found == torch.float16 else found
    dtype = getattr(torch, asked, None) if isinstance(asked, str) else asked
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"dtype must be 'auto', a torch dtype or the name of one, not {asked!r}")
    return dtype


def _load_dense(skeleton: Any, tensors: dict[str, StoredTensor], swap: _SwapConfig, /, **kwargs: Any) -> Any:
    """A model whose experts are still empty, and transformers' report."""
    # A kernel from the Hub would replace a whole MoE block, and unpack the experts at every step.
    kwargs.setdefault("use_kernels", False)
    return type(skeleton).from_pretrained(
        None, config=skeleton.config, state_dict=tensors, quantization_config=swap, output_loading_info=True, **kwargs
    )


def _require_complete(report: dict[str, Any], origin: str, names: ModelNames, tensors: dict[str, StoredTensor]) -> None:
    """transformers would carry on with random weights."""
    for name, found, expected in sorted(report["mismatched_keys"]):
        source = next((tensor for tensor in tensors.values() if name in names(tensor.name)), f"{name} in {origin}")
        raise ValueError(f"{source} has the shape {list(found)}, not {list(expected)}")
    if missing := sorted(report["missing_keys"]):
        more = f" and {len(missing) - 1} more tensors" if len(missing) > 1 else ""
        raise ValueError(f"{origin} lacks {missing[0]}{more}")


def _require_no_further_layers(unused: Iterable[str], layouts: dict[str, Layout], config: PreTrainedConfig) -> None:
    """transformers would run the first layers alone. Those that predict further tokens may follow the last."""
    text, stems = config.get_text_config(decoder=True), {re.split(r"\d+", module)[0] for module in layouts}
    count = getattr(text, "num_hidden_layers", 0)
    for name in sorted(unused):
        match = re.match(r"(\D*)(\d+)\.", name)
        if match and match[1] in stems and int(match[2]) >= count + (getattr(text, "num_nextn_predict_layers", 0) or 0):
            advice = f"To load only the first layers, pass num_hidden_layers={count} to from_pretrained"
            raise ValueError(f"num_hidden_layers is {count}, but the weights go on with {name}. {advice}")


def _require_enough_experts(config: PreTrainedConfig, layouts: dict[str, Layout]) -> None:
    chosen = getattr(config.get_text_config(decoder=True), "num_experts_per_tok", None)
    if isinstance(chosen, int) and not 0 < chosen <= (most := max(each.num_experts for each in layouts.values())):
        raise ValueError(f"num_experts_per_tok is {chosen}, and a layer has {most} experts")


@bars_on_terminals_only()
def load(
    checkpoint: Checkpoint,
    config: PreTrainedConfig,
    build: Callable[[PreTrainedConfig], PreTrainedModel],
    options: Options,
    hf_kwargs: dict[str, Any],
    complete: bool,
    cuts_layers: bool = True,
) -> Any:
    """`build(config)` gives the model on `meta`. Unless `complete`, transformers may make up weights, as a head's.

    With `cuts_layers`, the config may have fewer layers than the checkpoint.
    """
    asked_dtype = hf_kwargs.pop("dtype", hf_kwargs.pop("torch_dtype", None))
    wants_report = hf_kwargs.pop("output_loading_info", False)
    if hf_kwargs.get("device_map") == "auto" and not torch.accelerator.is_available() and "max_memory" not in hf_kwargs:
        hf_kwargs["device_map"] = "cpu"  # Otherwise transformers would move what does not fit to the disk.
    name, shelf = checkpoint.name, weight_cache.new_shelf(options.memory)
    with blaming_config(name), errors_only():
        config, quantisation = unquantised(config)
        skeleton = build(config)
        layers = offloadable(skeleton)
        layouts = {finding.name: layout for finding, layout in layers}
        _require_enough_experts(config, layouts)
    generation = None if "generation_config" in hf_kwargs else read_generation_config(checkpoint)
    owners = {finding.name: finding.tied_to or finding.name for finding, _ in layers}
    names = ModelNames(skeleton, hf_kwargs.get("key_mapping"))
    stored = checkpoint.stored(names, layouts, quantisation)
    sources, others = stored.experts(names, layouts, owners, options.own_experts)
    formats = {module: layer.weight_format(must_agree=options.weights == "auto") for module, layer in sources.items()}
    layouts = {module: replace(layout, stored_format=formats[owners[module]]) for module, layout in layouts.items()}
    dtype = dense_dtype(asked_dtype, config, others.values())
    others = joined(decoded(others, stored.scheme, dtype, is_used=names), names)

    dense_bytes = dtype.itemsize * (skeleton.num_parameters() - sum(layouts[one].num_weights for one in sources))
    small_device = options.gpu_experts == "auto" and device_too_small(hf_kwargs.get("device_map"), dense_bytes, dtype)
    is_on_cpu = is_all_on_cpu(hf_kwargs.get("device_map"))
    dense = DenseWeights(others if is_on_cpu else {}, skeleton, names, options, dtype)
    if small_device:
        hf_kwargs["device_map"] = None
    else:
        dense_bytes = sum(dense.sizes(layouts).values()) if is_on_cpu else 0
    sizes = sorted(options.packed_bytes(layouts[module]) for module in sources)
    fixed_bytes = dense_bytes - (cached := dense.in_cache).total
    shelf.require(fixed_bytes + cached.slots + sum(sizes[-SLOTS:]), name)
    options = options.within(shelf, [layouts[module] for module in sources], dense_bytes)
    options.reserve_cache((origin_of_stored(name, layer), layouts[module]) for module, layer in sources.items())
    others |= dense.attach(shelf, model_fits=shelf.has_room_for(sum(sizes) + cached.total, fixed_bytes, False))

    hf_kwargs |= {"ignore_mismatched_sizes": True} if complete else {}
    with errors_only() if complete else nullcontext():  # We then judge transformers' report ourselves.
        model, report = _load_dense(skeleton, others, _SwapConfig(layouts, options), dtype=dtype, **hf_kwargs)
    if complete:
        _require_complete(report, name, names, others)
    if not cuts_layers:
        with blaming_config(name):
            _require_no_further_layers(report["unexpected_keys"], layouts, config)
    set_checkpoint_conversions(model, names.rules_for(stored.tensors))
    # transformers does this by itself when it is given a name and not tensors.
    model.name_or_path = model.config.name_or_path = name
    if generation and model.can_generate():
        model.generation_config = generation

    for module, owner in tqdm(owners.items(), "Packing experts", unit="layer", disable=not options.cache_folder):
        experts = model.get_submodule(module)
        if owner == module:
            beside = next(model.get_submodule(module.rpartition(".")[0]).parameters(), None)
            device = model.device if beside is None else beside.device
            experts.load(sources[module], partial(origin_of_stored, name, sources[module]), device, shelf)
        else:
            experts.tie_to(model.get_submodule(owner))
    shelf.start()
    vars(model)["_kt_moe_checkpoint"] = stored
    if small_device:
        move_and_stream(model, small_device)
    prepare_dense_layers(model, options)
    interleave_weights(model)
    return (model, report) if wants_report else model


@bars_on_terminals_only()
def restore(model: PreTrainedModel, folder: str | os.PathLike[str]) -> None:
    """The trained experts, a matrix at a time, and all that is not a routed expert. `model` may have adapters.

    `load_state_dict` would not do: the checkpoint has the published names, and Trainer passes over them in silence.
    """
    modules, skeleton, stored = offloaded_modules(model), skeleton_of(model), open_local(folder)
    layouts, options = {name: each.layout for name, each in modules.items()}, next(iter(modules.values())).options
    first_of = {each.stacks: name for name, each in reversed(modules.items())}
    owners, names = {name: first_of[each.stacks] for name, each in modules.items()}, ModelNames(skeleton)
    layers, others = stored.experts(names, layouts, owners, options.own_experts)

    # Only transformers knows all of a family's renamings and splits, so it loads a twin that has no experts.
    swap = _SwapConfig(layouts, options)
    twin, report = _load_dense(skeleton, others, swap, dtype=model.dtype, ignore_mismatched_sizes=True)
    _require_complete(report, stored.origin, names, others)
    ours = stock_state(model)
    with torch.no_grad():
        for name, tensor in twin.state_dict().items():
            ours[name].copy_(tensor)
    for name, layer in layers.items():
        if trained := modules[name].stacks.trained:
            target: Any = trained
            layer.only(trained.slots).fill(target)
