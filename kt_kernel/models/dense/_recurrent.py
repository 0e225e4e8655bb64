"""What the recurrent layers share: the cache, padding and packed rows. Their projections stay the modules they were."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kt_kernel.models._positions import selection_for
from kt_kernel.models.dense._hooks import has_hooks
from kt_kernel.models.dense._modules import KernelModule, stock_class
from kt_kernel.ops._selection import Selection
from kt_kernel.ops._tensors import CORE_DTYPES
from kt_kernel.ops.dense._scan import scan


class Tokens(NamedTuple):
    """The arguments of `scan` that have a row for each token."""

    mixed: Tensor
    gate: Tensor | None
    log_decay: Tensor
    beta: Tensor


def calls(layer: nn.Module, *functions: str) -> bool:
    """Whether its stock `forward` calls all these functions of transformers."""
    code = getattr(inspect.unwrap(stock_class(layer).forward), "__code__", None)
    return code is not None and set(functions) <= set(code.co_names)


def parts_of(module: nn.Module) -> set[str]:
    """The names of its children and its own tensors. A layer with an unknown part computes something else."""
    own = *module.named_children(), *module.named_parameters(recurse=False), *module.named_buffers(recurse=False)
    return {name for name, _ in own}


def is_stock_part(layer: nn.Module, part: nn.Module) -> bool:
    """As opposed to a wrapper of PEFT's."""
    return stock_class(part).__module__ == stock_class(layer).__module__


def is_hooked(module: nn.Module) -> bool:
    return not torch.compiler.is_compiling() and has_hooks(module)


def example_lengths(hidden_states: Tensor, named: dict[str, Any]) -> list[int] | None:
    """Through all rows in turn. None unless the call marks packed examples."""
    if (examples := named.get("seq_idx")) is not None:
        rows = examples.expand(hidden_states.shape[:2])
        return [length for row in rows for length in row.unique_consecutive(return_counts=True)[1].tolist()]
    if (offsets := named.get("cu_seq_lens_q")) is not None:
        return [length for length in offsets.diff().tolist() if length]
    return None


def on_each_example(run: Callable[..., Tensor], lengths: list[int], *tensors: Tensor | None) -> Tensor:
    """`run` gets each example's part of `tensors`, which are [batch, length, ...], as a batch of one."""
    parts = [[None] * len(lengths) if one is None else one.flatten(0, 1)[None].split(lengths, 1) for one in tensors]
    outputs = torch.cat([run(*example) for example in zip(*parts, strict=True)], 1)
    return outputs[0].unflatten(0, next(one.shape[:2] for one in tensors if one is not None))


def _without_padding(run: Callable[..., Tensor], needed: Tensor, *tensors: Tensor | None) -> Tensor:
    """`run` gets each row from its first needed position to its last. Padding before that leaves the state empty."""
    inside = (needed.cumsum(1) > 0) & (needed.flip(1).cumsum(1).flip(1) > 0)
    selection, lengths = Selection(inside), [length for length in inside.sum(1).tolist() if length]
    rows = (None if one is None else selection.gather(one.flatten(0, 1))[None] for one in tensors)
    return selection.spread(on_each_example(run, lengths, *rows)[0]).unflatten(0, needed.shape)


class Recurrent(KernelModule):
    """A subclass says what its layer computes before the scan and after it."""

    norm_name: ClassVar[str] = "norm"

    @classmethod
    def has_our_form(cls, layer: Any) -> bool:
        """PEFT may wrap the convolution or the norm later, so each call asks again."""
        return (
            type(layer.conv1d) is nn.Conv1d
            and layer.activation in ("silu", "swish")
            and is_stock_part(layer, getattr(layer, cls.norm_name))
        )

    def before_scan(self, hidden_states: Tensor, mask: Tensor | None, cache: Any) -> tuple[Tokens, dict[str, Any]]:
        """The second result has the named arguments of `scan` that differ between layers."""
        raise NotImplementedError

    def after_scan(self, output: Tensor, mask: Tensor | None) -> Tensor:
        raise NotImplementedError

    def convolution_inputs(self, tokens: Tokens) -> Tensor:
        return tokens.mixed

    def inner_modules(self) -> list[nn.Module]:
        """Those whose weights go to the kernels, in place of a call."""
        return [self.get_submodule(name) for name in ("conv1d", self.norm_name)]

    def passes_padding_on(self) -> bool:
        """Whether a token may depend on the padding before it, although the layer sets its input to zero there."""
        return False

    def zero_padding(self, tensor: Tensor, mask: Tensor | None) -> Tensor:
        return sys.modules[self.stock_class.__module__].apply_mask_to_padding_states(tensor, mask)

    def _covers(self: Any, hidden_states: Tensor, cache: Any) -> bool:
        if not (hidden_states.is_cpu and hidden_states.dtype in CORE_DTYPES and hidden_states.numel() > 0):
            return False
        inner = self.conv1d, getattr(self, self.norm_name)
        if not (self.has_our_form(self) and all(part.weight.is_cpu and not is_hooked(part) for part in inner)):
            return False
        # Older caches have another protocol in each release. Assisted decoding wants the state after every token.
        return cache is None or (
            hasattr(cache, "get_recurrent_states_to_keep") and not cache.is_recording_past(self.layer_idx)
        )

    def _continue(self: Any, run: Callable[..., tuple[Tensor, Tensor | None]], tokens: Tokens, cache: Any) -> Tensor:
        """Starts from the cache's state and its inputs of the convolution, and leaves the new ones there."""
        state = cache.get_recurrent_state(self.layer_idx)
        if state is not None and torch.is_grad_enabled():
            state = state.clone()  # backward reads it after the cache has overwritten it
        inputs, taps = self.convolution_inputs(tokens), self.conv1d.kernel_size[0]
        earlier = cache.update_conv_state(inputs.mT, self.layer_idx, conv_kernel_size=taps)[..., : -inputs.shape[1]]
        history = F.pad(earlier, (taps - 1 - earlier.shape[-1], 0)).mT
        output, state = run(*tokens, history=history, state=state, returns_state=True)
        cache.update_recurrent_state(state, self.layer_idx)
        return output

    def forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        named = dict(zip(("cache", "attention_mask"), args, strict=False)) | kwargs
        cache, mask = named.get("cache", named.get("cache_params")), named.get("attention_mask")
        lengths, is_covered = example_lengths(hidden_states, named), self._covers(hidden_states, cache)
        if not (is_covered if lengths is None else hidden_states.is_cpu and cache is None):
            return self.stock_class.forward(self, hidden_states, *args, **kwargs)

        hidden_states = self.zero_padding(hidden_states, mask)
        if lengths is not None and not is_covered:
            return on_each_example(partial(self.stock_class.forward, self), lengths, hidden_states)
        tokens, arguments = self.before_scan(hidden_states, mask, cache)
        taps = self.conv1d.weight.squeeze(1).T.to(torch.float32, memory_format=torch.contiguous_format)
        run = partial(scan, taps=taps, bias=self.conv1d.bias, threads=self.kernel_threads, **arguments)
        if cache is not None:
            output = self._continue(run, tokens, cache)
        elif lengths is not None:
            output = on_each_example(lambda *example: run(*example)[0], lengths, *tokens)
        elif selection := selection_for(self, hidden_states.shape[:2]):
            output = _without_padding(lambda *example: run(*example)[0], ~selection.skipped, *tokens)
        else:
            output, _ = run(*tokens)
        return self.after_scan(output, mask)
