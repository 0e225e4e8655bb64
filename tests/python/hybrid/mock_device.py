"""A second torch device, whose tensors wrap host tensors. As on a GPU, an op that mixes devices fails, a tensor has no
NumPy view, and autograd runs its backward on another thread. Importing this registers it for the whole process.
"""

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
_setup_privateuseone_for_python_backend("mock")
torch.mock.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]  # checkpointing asks
DEVICE = torch.device("mock", 0)
_CROSS_DEVICES = (aten.copy_.default, aten._to_copy.default)


class MockTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=DEVICE
        )
        tensor.values_ = values
        return tensor

    def __repr__(self):
        return f"MockTensor({self.values_})"

    def tolist(self):
        return self.values_.tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        return _run(op, *args, **kwargs or {})


def _run(op, *args, **kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    if op not in _CROSS_DEVICES and any(tensor.is_cpu and tensor.dim() for tensor in tensors):
        raise RuntimeError(f"{op} got tensors on two devices")
    stays = (kwargs.get("device") or DEVICE).type == DEVICE.type
    wrapper_of = {id(tensor.values_): tensor for tensor in tensors if isinstance(tensor, MockTensor)}

    def unwrap(value):
        if isinstance(value, MockTensor):
            return value.values_
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def wrap(value):
        return MockTensor(value) if isinstance(value, torch.Tensor) else value

    op = aten._conj_physical.default if op is aten._conj.default else op  # a wrapper would lose the lazy flag
    result = op(*tree_map(unwrap, args), **tree_map(unwrap, kwargs))
    if op._schema.is_mutable and isinstance(result, torch.Tensor):
        return wrapper_of.get(id(result), result)
    return tree_map(wrap, result) if stays else result


_library = torch.library.Library("aten", "IMPL")
for _op in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.start_step):
    _library.impl(_op, lambda *args, op=_op, **kwargs: _run(op, *args, **kwargs), "PrivateUse1")
_library.impl(
    "_copy_from", lambda source, target, non_blocking=False: _run(aten.copy_.default, target, source), "PrivateUse1"
)
_every_op = torch.library.Library("_", "IMPL")
_every_op.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")  # autocast can be on, and casts nothing
