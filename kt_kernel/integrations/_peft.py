"""Makes stock PEFT work on packed experts. A model without them is left to PEFT."""

import copy
import inspect
import os
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import peft
from packaging.version import Version
from peft import LoraConfig, LoraModel, PeftConfig, PeftModel
from peft.tuners.tuners_utils import cast_adapter_dtype
from peft.utils.constants import DUMMY_TARGET_MODULES
from torch import nn

from kt_kernel.adapters._files import ADAPTER_FILES, SavedAdapter, finish_save, holds_lora, require_undamaged
from kt_kernel.adapters._lora_layer import ParamWrapper
from kt_kernel.adapters._own_adapter import drop_own_adapter
from kt_kernel.adapters._targets import Targets, as_config, names_some_stacks, resolve, without_experts
from kt_kernel.base._files import staged_folder
from kt_kernel.checkpoint._hub import HUB_OPTIONS
from kt_kernel.checkpoint._open import open_checkpoint
from kt_kernel.checkpoint._shards import INDEX_FILE
from kt_kernel.integrations._notice import announce_adapter
from kt_kernel.integrations._patches import Stock
from kt_kernel.models._configs import read_config
from kt_kernel.models._experts import has_trained_experts, offloaded_modules
from kt_kernel.models._loading import restore
from kt_kernel.models._saving import name_as_base, save_checkpoint
from kt_kernel.models.dense._linear import LoraLinear, threads_of
from kt_kernel.models.dense._modules import convert

_TARGETING = ("target_modules", "target_parameters", "rank_pattern", "alpha_pattern")
_MOOT = {"torch_device", "device_map", "max_memory", "offload_folder", "offload_dir", "ephemeral_gpu_offload"}
_MOOT |= {"low_cpu_mem_usage", "strict_adapter_check"}
# Scripts pass these, which are meant for a base model. PEFT ignores them too.
_MOOT |= {"dtype", "torch_dtype", "trust_remote_code", "use_safetensors", "weights_only"}


def _takes_lora(model: nn.Module, config: PeftConfig | PeftModel) -> bool:
    return config.peft_type == peft.PeftType.LORA and bool(offloaded_modules(model))


def _convert_as_peft(model: nn.Module, config: LoraConfig) -> LoraConfig:
    """A copy in which PEFT, from 0.19 on, has turned some families' old names of modules into those of parameters."""
    config = copy.deepcopy(config)
    if Version(peft.__version__).release >= (0, 19) and hasattr(getattr(model, "config", None), "model_type"):
        from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers

        convert_peft_config_for_transformers(config, model, None)
    return config


@contextmanager
def _family_hidden(model: Any) -> Iterator[None]:
    """Meanwhile PEFT converts no config. Ours fit the model already, and a second adapter would lose targets."""
    with ExitStack() as restoring:
        # The conversion leaves a set there in the families that it applies to. Others keep PEFT's checks by family.
        if _convert_as_peft(model, LoraConfig(target_modules=["q_proj"])).target_parameters is not None:
            restoring.callback(setattr, model, "config", model.config)
            model.config = copy.copy(model.config)
            model.config.model_type = ""
        yield


@contextmanager
def _experts_hidden(model: nn.Module, configs: list[LoraConfig]) -> Iterator[None]:
    """Meanwhile the configs name only what PEFT adapts by itself."""
    whole = [{name: getattr(config, name) for name in _TARGETING} for config in configs]
    for config in configs:
        rest = without_experts(model, config)
        rest.target_modules = rest.target_modules or (set() if rest.target_parameters else DUMMY_TARGET_MODULES)
        vars(config).update({name: getattr(rest, name) for name in _TARGETING})
    try:
        yield
    finally:
        for config, fields in zip(configs, whole, strict=True):
            vars(config).update(fields)


def _wrapper_of(model: nn.Module, module: str, parameter: str) -> ParamWrapper:
    """PEFT nests one wrapper for each parameter, the last outermost."""
    wrapper = model.get_submodule(module)
    while isinstance(wrapper, ParamWrapper):
        if wrapper.parameter_name == parameter:
            return wrapper
        wrapper = wrapper.base_layer
    wrapper = ParamWrapper(model.get_submodule(module), parameter, f"{module}.{parameter}")
    model.set_submodule(module, wrapper)
    return wrapper


def _require_same_stacks(model: nn.Module, targets: Targets) -> None:
    """As in stock PEFT. An adapter's file names a stack by its depth among the wrappers, which all adapters share."""
    for module in offloaded_modules(model):
        wrappers = model.get_submodule(module).modules()
        present = sorted(wrapper.target_name for wrapper in wrappers if isinstance(wrapper, ParamWrapper))
        wanted = sorted(name for name in targets.parameters if name.rpartition(".")[0] == module)
        if present and wanted and present != wanted:
            raise ValueError(f"adapters must target the same stacks of a layer: one has {present}, and this {wanted}")


def _resolve(model: nn.Module, config: LoraConfig) -> Targets:
    """Whoever names some of the experts' stacks beside "all-linear" knows them, and gets what PEFT makes of that."""
    if config.target_modules != "all-linear" or not names_some_stacks(model, config):
        return resolve(model, config)
    config = _convert_as_peft(model, config)
    if config.lora_dropout:  # PEFT has now added the routers' weights, on which it refuses dropout
        config.target_parameters = [name for name in config.target_parameters or () if not name.endswith(".weight")]
    return resolve(model, config, modules_reach_experts=False)


def inject_adapter(
    stock: Stock, tuner: LoraModel, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any
) -> None:
    inject = partial(stock, tuner, model, adapter_name, *args, **kwargs)
    if _takes_lora(model, tuner.peft_config[adapter_name]):
        _inject_on_experts(inject, tuner, model, adapter_name)
    else:
        inject()
    if threads := threads_of(model):
        convert(model, [LoraLinear], threads)


def _inject_on_experts(inject_on_others: Callable[[], None], tuner: Any, model: nn.Module, adapter_name: str) -> None:
    config = tuner.peft_config[adapter_name]
    targets = _resolve(model, config)
    _require_same_stacks(model, targets)
    config = tuner.peft_config[adapter_name] = as_config(model, config, targets)
    with _experts_hidden(model, list(tuner.peft_config.values())), _family_hidden(model):
        inject_on_others()
    for module, experts in offloaded_modules(model).items():
        for parameter in experts.layout.parameters:
            if (size := targets.parameters.get(name := f"{module}.{parameter}")) is None:
                continue
            wrapper = _wrapper_of(model, module, parameter)
            if not wrapper.lora_A:
                wrapper.set_adapter(tuner.active_adapters)
            wrapper.add(adapter_name, *size, size.scale(config.use_rslora), config)
            wrapper.set_requires_grad(adapter_name, adapter_name in tuner.active_adapters and not config.inference_mode)
            tuner.targeted_parameter_names.append(name)
    announce_adapter(model, adapter_name)


def open_adapter(model: nn.Module, saved: SavedAdapter, adapter_name: str = "default", **options: Any) -> PeftModel:
    saved.config.base_model_name_or_path = None
    wrapped: Any = peft.get_peft_model(model, saved.config, adapter_name, **options)
    try:
        saved.load_into(wrapped, adapter_name)
    except ValueError:
        wrapped.unload()
        vars(model).pop("peft_config", None)  # PEFT 0.18 leaves it
        raise
    return wrapped.eval() if saved.config.inference_mode else wrapped


def _hub_options(options: dict[str, Any]) -> dict[str, Any]:
    """Less those that say where tensors wait while they load, or how strict to be: we read to the host, strictly."""
    return {name: value for name, value in options.items() if value and name not in _MOOT}


def open_saved(
    model: nn.Module,
    model_id: str | os.PathLike[str],
    adapter_name: str = "default",
    is_trainable: bool = False,
    config: LoraConfig | None = None,
    autocast_adapter_dtype: bool = True,
    **options: Any,
) -> PeftModel:
    """`PeftModel.from_pretrained` for packed experts. The adapter takes the place of one that came with the base."""
    key_mapping = options.pop("key_mapping", None)
    saved = SavedAdapter(model, model_id, is_trainable, _hub_options(options), copy.deepcopy(config), key_mapping)
    drop_own_adapter(model)
    return open_adapter(model, saved, adapter_name, autocast_adapter_dtype=autocast_adapter_dtype)


def from_pretrained(stock: Stock, cls: type, model: nn.Module, model_id: str, *args: Any, **kwargs: Any) -> PeftModel:
    if offloaded_modules(model) and holds_lora(model_id, {name: kwargs.get(name) for name in HUB_OPTIONS}):
        return open_saved(model, model_id, *args, **kwargs)
    return stock(cls, model, model_id, *args, **kwargs)


def load_adapter(stock: Stock, model: Any, *args: Any, **kwargs: Any) -> Any:
    def ours(
        model_id: str | os.PathLike[str],
        adapter_name: str,
        is_trainable: bool = False,
        torch_device: str | None = None,
        autocast_adapter_dtype: bool = True,
        **options: Any,
    ) -> object:
        key_mapping = options.pop("key_mapping", None)
        saved = SavedAdapter(model.get_base_model(), model_id, is_trainable, _hub_options(options), None, key_mapping)
        if is_new := adapter_name not in model.peft_config:
            casts = "autocast_adapter_dtype" in inspect.signature(model.add_adapter).parameters  # not in PEFT 0.18
            model.add_adapter(adapter_name, saved.config, **({"autocast_adapter_dtype": False} if casts else {}))
            cast_adapter_dtype(model, adapter_name, autocast_adapter_dtype)
        try:
            result = saved.load_into(model, adapter_name)
        except ValueError:
            if is_new:
                model.delete_adapter(adapter_name)
            raise
        if has_trained_experts(model) and Path(model_id, INDEX_FILE).is_file():
            restore(model.get_base_model(), model_id)
        if is_new and is_trainable:
            model.set_requires_grad(adapter_name)
        if not is_trainable:
            model.eval()
        return result

    return ours(*args, **kwargs) if _takes_lora(model, model) else stock(*args, **kwargs)


def load_through_transformers(stock: Stock, model: Any, peft_model_id: Any = None, *args: Any, **kwargs: Any) -> Any:
    if peft_model_id is not None and offloaded_modules(model):
        options = kwargs | (kwargs.get("adapter_kwargs") or {})
        require_undamaged(os.fspath(peft_model_id), {name: options.get(name) for name in HUB_OPTIONS})
    return stock(peft_model_id, *args, **kwargs)


@contextmanager
def _gguf_vocabulary_checked(model: PeftModel, options: dict[str, Any]) -> Iterator[None]:
    """PEFT saves embeddings that were resized. To tell, it wants the base's config.json, and warns without one."""
    base = getattr(model, "name_or_path", "")
    with warnings.catch_warnings():
        if os.path.isfile(base) and options.get("save_embedding_layers", "auto") == "auto":
            warnings.filterwarnings("ignore", "Could not find a config file")
            if model.config.vocab_size != read_config(open_checkpoint(base))[0].vocab_size:
                options["save_embedding_layers"] = True
        yield


def save_pretrained(stock: Stock, model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> None:
    if has_trained_experts(model):  # the adapter is of no use without the base that it was trained with
        save_checkpoint(model.get_base_model(), save_directory, kwargs.get("is_main_process", True))
    if not _takes_lora(model, model) or not kwargs.get("is_main_process", True):
        return stock(save_directory, *args, **kwargs)
    with staged_folder(save_directory, ADAPTER_FILES) as stage:
        if (card := Path(save_directory, "README.md")).is_file():
            shutil.copy(card, stage)  # PEFT updates it
        with _gguf_vocabulary_checked(model, kwargs):
            stock(str(stage), *args, **kwargs)
        for name, config in model.peft_config.items():
            finish_save(stage if name == "default" else stage / name, config)
        if has_trained_experts(model):
            name_as_base(stage, save_directory)
