"""What a `LoraConfig` means for a model whose experts are stacked parameters.

Recipes name the experts as if each matrix were a module (`gate_proj`, `w1`, "all-linear"). `resolve` finds what is
meant, and `as_config` says it again in terms that stock PEFT reads the same way for every family.
"""

import copy
import math
import re
import warnings
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from peft import LoraConfig
from peft.tuners.tuners_utils import BaseTunerLayer, check_target_module_exists
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
from peft.utils.constants import SEQ_CLS_HEAD_NAMES
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from kt_kernel import _core
from kt_kernel.adapters._linear_layers import is_inside_router, unlearnable
from kt_kernel.adapters._lora_layer import Extras, attach, extras_of
from kt_kernel.models._experts import PackedLinearExperts, offloaded_modules
from kt_kernel.models.dense._modules import stock_class
from kt_kernel.ops._packed import Projection

Value = TypeVar("Value")

_LEAVES: dict[Projection, tuple[str, str]] = {
    "gate": ("gate_proj", "w1"),
    "up": ("up_proj", "w3"),
    "down": ("down_proj", "w2"),
}
_GRANITE_NAMES = {"gate_up_proj": "input_linear", "up_proj": "input_linear", "down_proj": "output_linear"}
_LINEAR_ONLY_OPTIONS = ("use_dora", "lora_bias", "fan_in_fan_out", "layer_replication", "alora_invocation_tokens")


class Size(NamedTuple):
    rank: int
    alpha: float

    def scale(self, rslora: bool) -> float:
        return self.alpha / (math.sqrt(self.rank) if rslora else self.rank)

    def at_rank(self, rank: int, rslora: bool) -> "Size":
        """The same scale at another rank."""
        alpha = self.alpha * (math.sqrt(rank / self.rank) if rslora else rank / self.rank)
        return Size(rank, int(alpha) if alpha == int(alpha) else alpha)


@dataclass
class Targets:
    """By full name. `halves` has the fused parameters of which only the gate or only the up projection is adapted."""

    modules: dict[str, Size] = field(default_factory=dict)
    parameters: dict[str, Size] = field(default_factory=dict)
    halves: dict[str, Projection] = field(default_factory=dict)
    unequal_scales: set[str] = field(default_factory=set)  # of gate and up; a loaded B can absorb that, a new one not


def stock_modules(model: nn.Module) -> dict[str, nn.Module]:
    """The model as it is without adapters."""
    modules: dict[str, nn.Module] = {}
    wrapper = None
    for name, module in model.named_modules():
        if name and not (wrapper and name.startswith(wrapper)):
            wrapper = f"{name}." if isinstance(module, BaseTunerLayer) else None
            modules[name] = module.get_base_layer() if isinstance(module, BaseTunerLayer) else module
    return modules


def _linear_names(model: nn.Module, config: LoraConfig, modules: dict[str, nn.Module]) -> list[str]:
    """What PEFT means by "all-linear", less the routers that it cannot adapt as modules."""
    head = model.get_output_embeddings() if isinstance(model, PreTrainedModel) else None
    if isinstance(head, BaseTunerLayer):
        head = head.get_base_layer()
    classifiers = SEQ_CLS_HEAD_NAMES if head is None and config.task_type == "SEQ_CLS" else ()
    linear = [name for name, module in modules.items() if isinstance(module, nn.Linear | Conv1D) and module is not head]
    return [name for name in linear if name not in classifiers and not _is_router(name, modules)]


def _parameter_names(modules: dict[str, nn.Module]) -> list[str]:
    return [f"{name}.{key}" for name, module in modules.items() for key, _ in module.named_parameters(recurse=False)]


def _is_router(name: str, modules: dict[str, nn.Module]) -> bool:
    """A router that does more than `nn.Linear` can be adapted only through its weight."""
    module, experts = modules[name], modules.get(f"{name.rpartition('.')[0]}.experts")
    is_matrix = getattr(getattr(module, "weight", None), "ndim", 0) == 2
    return (
        isinstance(experts, PackedLinearExperts) and is_matrix and stock_class(module).forward is not nn.Linear.forward
    )


def _aliases(module: str, expert: int, projection: Projection) -> list[str]:
    """What one matrix has been called as a module."""
    usual, numbered = _LEAVES[projection]
    mixtral = module.replace(".mlp.", ".block_sparse_moe.")
    return [f"{module}.{expert}.{usual}", f"{module}.{usual}", f"{mixtral}.{expert}.{numbered}"]


def target_names(model: nn.Module) -> list[str]:
    """Whatever a list of modules can name: the modules, the experts' stacks, and the first expert's matrices."""
    names = [*stock_modules(model)]
    for module, experts in offloaded_modules(model).items():
        for parameter, projections in experts.layout.parameters.items():
            names += [f"{module}.{parameter}", f"{module.rpartition('.')[0]}.{_GRANITE_NAMES[parameter]}"]
            names += [alias for projection in projections for alias in _aliases(module, 0, projection)]
    return names


class Patterns:
    """A config's rank and alpha for something that may go by several names."""

    def __init__(self, config: LoraConfig) -> None:
        self.config = config
        self.unused = {*(config.rank_pattern or ()), *(config.alpha_pattern or ())}

    def _find(self, patterns: Mapping[str, int] | None, names: list[str], default: int) -> int:
        patterns = patterns or {}
        keys = [key for name in names for key in patterns if re.match(rf"(.*\.)?({key})$", name)]
        self.unused.difference_update(keys)
        return patterns[keys[0]] if keys else default

    def mention(self, names: list[str]) -> bool:
        return any(self._find(p, names, 0) for p in (self.config.rank_pattern, self.config.alpha_pattern))

    def size(self, names: list[str]) -> Size:
        config = self.config
        return Size(
            self._find(config.rank_pattern, names, config.r), self._find(config.alpha_pattern, names, config.lora_alpha)
        )


def _excluded(config: LoraConfig, name: str) -> bool:
    """PEFT answers False or None for a name that it does not want, and a falsy marker for an excluded one."""
    result = check_target_module_exists(config, name)
    return not result and result not in (False, None)


def _selects(config: LoraConfig, names: list[str]) -> bool:
    wanted = any(check_target_module_exists(config, name) for name in names)
    return wanted and not any(_excluded(config, name) for name in names)


def _matrix_size(
    config: LoraConfig, patterns: Patterns, module: str, count: int, projection: Projection
) -> Size | None:
    """None if that projection is not targeted. One tensor holds all experts' adapters, so they must agree."""
    aliases = (_aliases(module, expert, projection) for expert in range(count))
    sizes = {patterns.size(names) if _selects(config, names) else None for names in aliases}
    if len(sizes) > 1:
        raise ValueError(f"the LoraConfig treats the experts of {module} differently; they share one adapter tensor")
    return sizes.pop()


def _reach_experts(
    config: LoraConfig, patterns: Patterns, module: str, experts: PackedLinearExperts, targets: Targets
) -> None:
    for parameter, projections in experts.layout.parameters.items():
        name = f"{module}.{parameter}"
        if name in targets.parameters or _excluded(config, module) or _excluded(config, name):
            continue
        found = {part: _matrix_size(config, patterns, module, experts.num_experts, part) for part in projections}
        sizes = {part: size for part, size in found.items() if size is not None}
        if not sizes:
            fused_names = [name, f"{module.rpartition('.')[0]}.{_GRANITE_NAMES[parameter]}"]
            is_excluded = all(_excluded(config, _aliases(module, 0, part)[0]) for part in projections)
            if _selects(config, [module, *fused_names]) and not is_excluded:
                targets.parameters[name] = patterns.size(fused_names)
            continue
        if len(sizes) < len(projections):
            (targets.halves[name],) = sizes
        if patterns.mention([name]) and not any(patterns.mention(_aliases(module, 0, part)) for part in sizes):
            targets.parameters[name] = patterns.size([name])
            continue
        # Separate gate and up adapters are one of the summed rank.
        first, *others = sizes.values()
        if any(not math.isclose(size.scale(config.use_rslora), first.scale(config.use_rslora)) for size in others):
            targets.unequal_scales.add(name)
        targets.parameters[name] = first.at_rank(sum(size.rank for size in sizes.values()), config.use_rslora)


def resolve(model: Any, config: Any, *, modules_reach_experts: bool = True, kept: Container[str] = ()) -> Targets:
    """Unless they are `kept`, "all-linear" leaves out the layers in routers and those that cannot learn from text."""
    modules, patterns, targets = stock_modules(model), Patterns(config), Targets()
    for entry in config.target_parameters or ():
        names = [name for name in _parameter_names(modules) if f".{name}".endswith(f".{entry}")]
        if not names:
            raise ValueError(f"target_parameters has {entry!r}, and the model has no such parameter to adapt")
        targets.parameters.update({name: patterns.size([name]) for name in names})

    config = copy.copy(config)
    candidates: Iterable[str] = modules
    if config.target_modules is None:
        model_type = getattr(getattr(model, "config", None), "model_type", "")
        default = TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(model_type, ())
        config.target_modules = set(() if config.target_parameters else default)
    elif isinstance(config.target_modules, str) and config.target_modules.lower() == "all-linear":
        candidates = _linear_names(model, config, modules)
        config.target_modules = {name.rpartition(".")[2] for name in candidates} | {n for n, _ in _LEAVES.values()}
        left_out = {*unlearnable(model, modules), *(name for name in candidates if is_inside_router(name, modules))}
        candidates = [name for name in candidates if name in kept or name not in left_out]
    for name in candidates:
        if not isinstance(modules[name], PackedLinearExperts) and _selects(config, [name]):
            if _is_router(name, modules):
                targets.parameters.setdefault(f"{name}.weight", patterns.size([name, f"{name}.weight"]))
            else:
                targets.modules[name] = patterns.size([name])
    if modules_reach_experts:
        for name, experts in offloaded_modules(model).items():
            if experts.options.adapt_experts:
                _reach_experts(config, patterns, name, experts, targets)
        if patterns.unused:
            warnings.warn(f"these rank or alpha patterns match no target: {sorted(patterns.unused)}", stacklevel=3)
    return targets


def names_some_stacks(model: nn.Module, config: LoraConfig) -> bool:
    """Whether its `target_parameters` has some of the experts' stacks, and not all."""
    named = tuple(f".{entry}" for entry in config.target_parameters or ())
    stacks = [f".{name}.{key}" for name, each in offloaded_modules(model).items() for key in each.layout.parameters]
    return len({stack.endswith(named) for stack in stacks}) == 2


def scales_of(model: nn.Module, config: LoraConfig) -> dict[str, float]:
    """For each target of a config that `as_config` made."""
    targets = resolve(model, config, modules_reach_experts=False)
    return {name: size.scale(config.use_rslora) for name, size in (targets.modules | targets.parameters).items()}


def shortest_suffixes(values: Mapping[str, Value], wanted: Iterable[str], parts: int = 1) -> dict[str, Value]:
    """For each wanted name, its shortest dotted suffix that no name with another value has."""
    seen: dict[str, set[Value]] = {}

    def suffixes(name: str) -> list[str]:
        path = name.split(".")
        return [".".join(path[-length:]) for length in range(parts, len(path))] + [name]

    for name, value in values.items():
        for suffix in suffixes(name):
            seen.setdefault(suffix, set()).add(value)
    return {next((s for s in suffixes(name) if len(seen[s]) == 1), name): values[name] for name in wanted}


def _check(config: LoraConfig, targets: Targets, experts: dict[str, PackedLinearExperts]) -> None:
    """Before PEFT changes the model."""
    if not targets.modules and not targets.parameters:
        raise ValueError(f"the LoraConfig targets nothing in this model: target_modules={config.target_modules}")
    holders = {name.rsplit(".", up)[0] for name in experts for up in range(name.count(".") + 1)}
    for entry in config.modules_to_save or ():
        if any(name.endswith(entry) for name in holders):
            raise ValueError(f"modules_to_save has {entry!r}, which holds routed experts: use train_experts for those")
    for name in sorted(targets.unequal_scales):
        raise ValueError(f"gate and up share one adapter in {name}, so their alpha / rank must be equal")
    for name, size in targets.parameters.items():
        if name.rpartition(".")[0] not in experts:
            if config.lora_dropout:
                raise ValueError(f"PEFT cannot apply lora_dropout to {name}: set it to 0, or leave that target out")
            continue
        if not 1 <= size.rank <= _core.MAX_RANK:
            raise ValueError(f"the rank of {name} must be from 1 to {_core.MAX_RANK}, not {size.rank}")
        if not 0 <= config.lora_dropout < 1:
            raise ValueError(f"lora_dropout must be at least 0 and below 1, not {config.lora_dropout}")
        if config.init_lora_weights not in (True, False, "gaussian"):
            raise ValueError(f"init_lora_weights={config.init_lora_weights!r} is not supported on routed experts")
        for option in _LINEAR_ONLY_OPTIONS:
            if getattr(config, option, None):
                raise ValueError(f"{option} is not supported on routed experts")


def as_config(model: nn.Module, config: LoraConfig, targets: Targets, extras: Extras | None = None) -> LoraConfig:
    """A copy of `config` that names exactly `targets`, for stock PEFT too."""
    _check(config, targets, offloaded_modules(model))
    result = _naming(model, config, targets)
    extras = extras or extras_of(config)
    # A half qualifies an entry of target_parameters, and goes with it when a copied config is edited.
    named = tuple(f".{entry}" for entry in config.target_parameters or ())
    halves = {name: half for name, half in extras.halves.items() if f".{name}".endswith(named)}
    attach(result, Extras(extras.skip_lora, halves | targets.halves))
    return result


def without_experts(model: nn.Module, config: LoraConfig) -> Any:
    """A copy of a config that `as_config` made, with only its other targets."""
    experts, targets = offloaded_modules(model), resolve(model, config, modules_reach_experts=False)
    targets.parameters = {key: one for key, one in targets.parameters.items() if key.rpartition(".")[0] not in experts}
    return _naming(model, config, targets)


def _naming(model: nn.Module, config: LoraConfig, targets: Targets) -> LoraConfig:
    modules, experts = stock_modules(model), offloaded_modules(model)
    # Stock PEFT takes a bare "gate_proj" to mean the experts too, in some families, and then changes their rank.
    aliases = [alias for name in experts for projection in _LEAVES for alias in _aliases(name, 0, projection)]
    aliases += [f"{name.rpartition('.')[0]}.{leaf}" for name in experts for leaf in _GRANITE_NAMES.values()]
    is_module_target = {name: name in targets.modules for name in [*modules, *aliases]}
    is_parameter_target = {name: name in targets.parameters for name in _parameter_names(modules)}
    sizes = targets.modules | targets.parameters
    ranks = {name: size.rank for name, size in sizes.items()}
    alphas = {name: size.alpha for name, size in sizes.items()}

    result: Any = copy.deepcopy(config)
    result.target_modules = set(shortest_suffixes(is_module_target, targets.modules))
    result.target_parameters = sorted(shortest_suffixes(is_parameter_target, targets.parameters, parts=2)) or None
    result.rank_pattern = shortest_suffixes(ranks, [name for name in sizes if ranks[name] != config.r])
    result.alpha_pattern = shortest_suffixes(alphas, [name for name in sizes if alphas[name] != config.lora_alpha])
    result.exclude_modules = result.layers_to_transform = result.layers_pattern = None
    return result
