"""A CUDA device made of host memory.

- A tensor knows whether it is on the device, and an operation that mixes the two places fails.
- Work on the device comes after the collectives that the stream waits for.
- An index that is out of range breaks the context for the rest of the process.
- Device memory is counted, and `set_sync_debug_mode` refuses reads by the host.
- A copy to pageable memory that waits for a collective blocks the other threads' calls. If it is
  Lockstep's own, it fails.
- An event belongs to the current device unless it is given a stream. Waiting for one of another
  device than the stream's fails.

torch.compile and DTensor cannot see through all that, so a process that uses either keeps no track
of places.
"""

import contextlib
import functools
import os
import sys
import threading
import time
import weakref
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

GPU, HOST, PINNED = "gpu", "host", "pinned"
_REAL = torch._C.TensorBase
_FACTORIES = (
    "empty zeros ones full rand randn randint arange tensor as_tensor frombuffer from_numpy"
)
_MAY_MIX = ("index", "index_put", "index_put_", "_index_put_impl_", "copy_", "_foreach_copy_")

state = SimpleNamespace(tracking=True, broken=False, refuses_reads=False, used=0, peak=0, index=0)
state.is_compiled = False
stream = []
"""The collectives that later work on the device must wait for."""
_stream_lock, _driver_lock, _thread = threading.RLock(), threading.RLock(), threading.local()


def place_of(tensor):
    """None for a temporary of torch's own, which may meet tensors of either place."""
    has_storage = state.tracking and tensor.layout == torch.strided and not tensor.is_meta
    return getattr(tensor.untyped_storage(), "place", None) if has_storage else None


def _put(tensor, place):
    if not state.tracking or tensor.is_meta or tensor.layout != torch.strided:
        return tensor
    storage = tensor.untyped_storage()
    if getattr(storage, "place", None) == GPU != place:
        storage.free()
    if getattr(storage, "place", None) != GPU == place:
        _count(storage.nbytes())
        storage.free = weakref.finalize(storage, _count, -storage.nbytes())
    storage.place = place
    return tensor


def adopt(tensors):
    """Those that C++ has made beside the parameters, which it takes to be on the host."""
    for tensor in tensors:
        if place_of(tensor) is None:
            _put(tensor, GPU)


def _count(size):
    state.used += size
    state.peak = max(state.peak, state.used)


def run_stream(*_):
    if not getattr(_thread, "is_on_side_stream", False):
        with _stream_lock:
            while stream:
                stream.pop(0).finish()
    with _driver_lock:
        pass
    if state.broken:
        raise torch.AcceleratorError("CUDA error: device-side assert triggered")


def _read_by_host(*_):
    if state.refuses_reads:
        raise RuntimeError("called a synchronizing CUDA operation")
    run_stream()


def _read_to_pageable(caller):
    if getattr(_thread, "is_on_side_stream", False) or not stream:
        _read_by_host()
        return
    assert not caller.f_globals["__name__"].startswith("lockstep."), "synchronize before this copy"
    with _driver_lock:
        _read_by_host()


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class _Places(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        name, inputs = operation.overloadpacket.__name__, _tensors((arguments, options))
        places = [place_of(tensor) for tensor in inputs]
        if GPU in places and not operation.is_view:
            _before_kernel(name, arguments, inputs, places)
        try:
            result = operation(*arguments, **options or {})
        except IndexError:
            state.broken |= GPU in places
            run_stream()
            raise
        if any(places):
            for output in _tensors(result):
                if place_of(output) is None:
                    _put(output, GPU if GPU in places else HOST)
        return result


def _before_kernel(name, arguments, inputs, places):
    on_host = [t for t, place in zip(inputs, places, strict=True) if place in (HOST, PINNED)]
    if name not in _MAY_MIX and any(tensor.dim() for tensor in on_host):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
    downloads = name == "copy_" and places[0] in (HOST, PINNED)
    is_async = downloads and places[0] == PINNED and arguments[2:] == (True,)
    if name in ("_local_scalar_dense", "nonzero") or (downloads and not is_async):
        _read_by_host()
    run_stream()


def _placing(make):
    @functools.wraps(make)
    def made(*arguments, device=None, pin_memory=False, **options):
        like = arguments[0] if arguments and isinstance(arguments[0], Tensor) else None
        device = torch.device(device or (like.device if like is not None else "cpu"))
        if device.type == "meta" or (like is not None and like.is_meta):
            options["device"] = device if device.type == "meta" else "cpu"
        if device.type == "cuda":
            run_stream()
        place = GPU if device.type == "cuda" else PINNED if pin_memory else HOST
        return _put(make(*arguments, **options), place)

    return made


def _to(self, *arguments, copy=False, **options):
    if arguments and isinstance(arguments[0], Tensor):
        arguments = arguments[0].device, arguments[0].dtype
    device, dtype, _, layout = torch._C._nn._parse_to(*arguments, **options)
    device, layout = device or self.device, layout or torch.preserve_format
    # The optimizers group their tensors by the real device.
    is_optimizer = sys._getframe(1).f_globals["__name__"] in ("torch.optim.adam", "torch.optim.sgd")
    moves = (device.type == "cuda") != self.is_cuda and device.type != "meta" and not is_optimizer
    if moves:
        caller = sys._getframe(2 if sys._getframe(1).f_globals is globals() else 1)
        _read_to_pageable(caller) if self.is_cuda else run_stream()
        state.index = state.index if device.index is None else device.index
    real = device if device.type == "meta" else "cpu"
    result = _REAL.to(self, real, dtype or self.dtype, copy=copy or moves, memory_format=layout)
    return _put(result, GPU if device.type == "cuda" else HOST) if moves else result


def _tolist(self):
    if self.is_cuda:
        _read_to_pageable(sys._getframe(1))
    return _REAL.tolist(self)


def _numpy(self, **options):
    if self.is_cuda:
        raise TypeError("can't convert cuda:0 device type tensor to numpy")
    return _REAL.numpy(self, **options)


class _Event:
    def __init__(self, enable_timing=False):
        self.synchronize, self.query = run_stream, lambda: True

    def record(self, stream=None):
        self.index = (stream or _stream()).index
        self.at = time.perf_counter()

    def elapsed_time(self, end):
        return 1000 * (end.at - self.at)


def _stream(device=None):
    index = getattr(_thread, "index", 0) if device is None else torch.device(device).index

    def wait_event(event):
        assert getattr(event, "index", index) == index, "the event is of another device"

    return SimpleNamespace(
        index=index, synchronize=_read_by_host, wait_stream=lambda _: None, wait_event=wait_event
    )


@contextlib.contextmanager
def _on_side_stream(stream):
    _thread.is_on_side_stream = True
    try:
        yield
    finally:
        _thread.is_on_side_stream = False


def _patch_tensors():
    def is_cuda(self):
        return place_of(self) == GPU

    def device(self):
        return torch.device("cuda", state.index) if is_cuda(self) else _REAL.device.__get__(self)

    Tensor.device, Tensor.is_cuda = property(device), property(is_cuda)
    Tensor.is_cpu = property(lambda self: self.device.type == "cpu")
    Tensor.to, Tensor.tolist, Tensor.numpy = _to, _tolist, _numpy
    Tensor.cpu = lambda self, **options: self.to("cpu", **options)
    Tensor.is_pinned = lambda self: place_of(self) == PINNED
    Tensor.pin_memory = lambda self: self if self.is_pinned() else _put(self.clone(), PINNED)
    Tensor.record_stream = lambda self, stream: None
    for name in _FACTORIES.split():
        setattr(torch, name, _placing(getattr(torch, name)))
    for name in ("empty", "zeros", "ones", "full"):
        setattr(torch, f"{name}_like", _placing(getattr(torch, f"{name}_like")))
        setattr(Tensor, f"new_{name}", _placing(getattr(Tensor, f"new_{name}")))


def _patch_cuda():
    def set_device(device):
        state.index = _thread.index = device.index

    torch.backends.cuda.is_built = lambda: True
    torch.cuda.nccl.version = lambda: (0, 0, 0)
    vars(torch.cuda).update(
        init=lambda: None,
        device_count=lambda: len(os.environ["CUDA_VISIBLE_DEVICES"].split(",")),
        set_device=set_device,
        device=lambda device: contextlib.nullcontext(),
        stream=_on_side_stream,
        Stream=_stream,
        current_stream=_stream,
        Event=_Event,
        synchronize=_read_by_host,
        set_sync_debug_mode=lambda mode: setattr(state, "refuses_reads", mode == "error"),
        get_device_name=lambda device: "stand-in",
        get_device_properties=lambda device: SimpleNamespace(total_memory=0, major=9, minor=0),
        memory_allocated=lambda: state.used,
        max_memory_allocated=lambda: state.peak,
        reset_peak_memory_stats=lambda: setattr(state, "peak", state.used),
    )


def install():
    _patch_tensors()
    _patch_cuda()
    places, compile, autocast = _Places().__enter__(), torch.compile, torch.autocast.__init__

    def stop_tracking():
        if state.tracking:
            run_stream()
            places.__exit__(None, None, None)
            state.tracking = False
            del Tensor.device, Tensor.is_cuda, Tensor.is_cpu

    def compile_untracked(*arguments, **options):
        stop_tracking()
        state.is_compiled = True
        return compile(*arguments, **options)

    def mesh_on_cpu(self, device_type, *arguments, **options):
        stop_tracking()
        new_mesh(self, "cpu", *arguments, **options)

    new_mesh, DeviceMesh.__init__ = DeviceMesh.__init__, mesh_on_cpu

    def autocast_on_cpu(self, device_type, *arguments, **options):
        autocast(self, "cpu", *arguments, **options)

    torch.compile, torch.autocast.__init__ = compile_untracked, autocast_on_cpu
