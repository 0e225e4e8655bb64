"""What a checkpoint's tensors are called in the model. transformers has the rules."""

from collections.abc import Iterable, Sequence

from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key, revert_weight_conversion


class ModelNames:
    def __init__(self, model: PreTrainedModel, key_mapping: dict[str, str] | None = None) -> None:
        self._model, self.config = model, model.config
        self._rules = rules = get_model_conversion_mapping(model, key_mapping)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._prefix = type(model).base_model_prefix  # what the checkpoints have: we correct Llama-4's on the model
        self._known = {name.replace(".base_layer", ""): True for name in model.state_dict()}

    def rules_for(self, checkpoint_names: Iterable[str]) -> Sequence[object]:
        """The rules that these names need. Undoing just those gives the checkpoint's names again."""
        for name in checkpoint_names:
            self(name)
        return [rule for rule in self._rules if rule.was_used()]

    def shapes(self, published: bool) -> dict[str, tuple[int, ...]]:
        """Of the model's untied tensors, under its own names or those of its family's checkpoints."""
        tied = self._model.all_tied_weights_keys
        own = {name: tensor for name, tensor in self._model.state_dict().items() if name not in tied}
        tensors = revert_weight_conversion(self._model, own) if published else own
        return {name: (*tensor.shape,) for name, tensor in tensors.items()}

    def __call__(self, checkpoint_name: str) -> list[str]:
        """The model's tensors that this one goes into: none, one, or several where transformers splits it."""
        name, pattern = rename_source_key(checkpoint_name, self._renamings, self._converters, self._prefix, self._known)
        if name not in self._known:
            name, pattern = rename_source_key(checkpoint_name, [], [], self._prefix, self._known)
        if name not in self._known:
            return []
        for converter in self._converters:
            if pattern in converter.source_patterns:
                return [name.replace(converter.target_patterns[0], target) for target in converter.target_patterns]
        return [name]
