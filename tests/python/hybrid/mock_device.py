"""A second torch device, whose tensors wrap host tensors. As on a GPU, an op that mixes devices fails, a tensor has no
NumPy view, and autograd runs its backward on another thread. Importing this registers it for the whole process.

Work on the default stream is done at once. A copy on any other stream is done as late as is allowed, when something
waits for an event after it, so a missing wait gives wrong values. `log` has what crossed, and `memory` what is held.
"""

import contextlib
import threading
import types
import weakref

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
_setup_privateuseone_for_python_backend("mock")
torch.mock.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]  # checkpointing asks
DEVICE = torch.device("mock", 0)
_CROSS_DEVICES = (aten.copy_.default, aten._to_copy.default)
log = []  # ("up" or "down", shape, dtype, whether it went on a stream of its own)
memory = types.SimpleNamespace(capacity=1 << 40, held=0, peak=0)
_storages, _lock, _current = set(), threading.RLock(), threading.local()


class Stream:
    def __init__(self, device=None):
        self.pending, self.queued, self.done = [], 0, 0
        self.follows = 0  # It waits for this many of the default stream's ops.

    def run_until(self, count):
        with _lock:
            while self.done < count:
                self.pending.pop(0)()
                self.done += 1


_default = Stream()
_last_use = {}  # by storage, the default stream's count of ops


class Event:
    stream = None

    def record(self, stream):
        self.stream, self.count = stream, stream.queued

    def synchronize(self):
        if self.stream not in (None, _default):
            self.stream.run_until(self.count)

    def wait(self, stream):
        if self.stream is _default:
            stream.follows = max(stream.follows, self.count)
        self.synchronize()


@contextlib.contextmanager
def _on_stream(stream):
    _current.stream = stream
    yield
    _current.stream = _default


def _current_stream(device=None):
    return getattr(_current, "stream", _default)


vars(torch.mock).update(
    Stream=Stream,
    Event=Event,
    stream=_on_stream,
    current_stream=_current_stream,
    set_device=lambda device: None,
    synchronize=lambda device: None,
    get_device_name=lambda device: "mock",
    mem_get_info=lambda device: (memory.capacity - memory.held, memory.capacity),
)


def _count(storage):
    def release(key, size):
        with _lock:
            _storages.remove(key)
            memory.held -= size

    with _lock:
        if id(storage) not in _storages:
            _storages.add(id(storage))
            _last_use.pop(id(storage), None)
            weakref.finalize(storage, release, id(storage), storage.nbytes())
            memory.held += storage.nbytes()
            memory.peak = max(memory.peak, memory.held)


def _queue_copy(stream, target, source):
    if _last_use.get(id(target.values_.untyped_storage()), 0) > stream.follows:
        raise RuntimeError("this copy could overwrite memory that the default stream is still using")
    values = target.values_
    with _lock:
        stream.pending.append(lambda: values.copy_(source))
        stream.queued += 1
    return target


class MockTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=DEVICE
        )
        tensor.values_ = values
        _count(values.untyped_storage())
        return tensor

    def __repr__(self):
        return f"MockTensor({self.values_})"

    def record_stream(self, stream):
        pass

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
    if op is aten.copy_.default and args[0].is_cpu != args[1].is_cpu:
        host = args[0] if args[0].is_cpu else args[1]
        log.append(("down" if args[0].is_cpu else "up", host.shape, host.dtype, _current_stream() is not _default))
        if _current_stream() is not _default:
            return _queue_copy(_current_stream(), *args[:2])
    elif op is aten._to_copy.default and args[0].is_cpu == stays:
        log.append(("up" if stays else "down", args[0].shape, args[0].dtype, False))
    if not op.is_view:
        _default.queued += 1
        _last_use.update({id(t.values_.untyped_storage()): _default.queued for t in tensors if not t.is_cpu})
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
