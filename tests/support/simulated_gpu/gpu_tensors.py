"""CPU tensors that claim to be on a GPU. The tag is on the storage, so views, `.data` and Parameters share it."""

import os
import sys
import threading
from collections import Counter
from contextlib import contextmanager
from functools import cache, wraps

import torch
from torch import Tensor
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode

# A place is a GPU's index or one of these. torch's C++ makes scratch tensors "on the input's device", which it sees
# as the CPU: those are ANYWHERE until something with a place is written into them.
CPU, ANYWHERE = -1, None

COPIES = {"copy_", "_foreach_copy_", "set_", "_has_compatible_shallow_copy_type", "is_same_size", "is_set_to"}
TAKE_CPU_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_", "_pack_padded_sequence"}
TAKE_SIZES = {"arange", "linspace", "logspace", "zeros", "ones", "empty", "full", "eye", "rand", "randn", "randint"}
WAIT_FOR_THE_GPU = {"_local_scalar_dense", "item", "is_nonzero", "equal", "nonzero", "masked_select", "_unique2"}
# From the list in the documentation of torch.use_deterministic_algorithms.
NOT_DETERMINISTIC = {
    "nll_loss2d_forward",
    "_ctc_loss_backward",
    "avg_pool3d_backward",
    "_adaptive_avg_pool2d_backward",
    "adaptive_max_pool2d_backward",
    "grid_sampler_2d_backward",
    "put_",
}

operations, syncs = Counter(), Counter()
collective_checks = []
_REAL = torch._C.TensorBase
_drawing = threading.RLock()


class _ThreadState(threading.local):
    gpu = 0  # As in CUDA, a new thread starts on the first device.
    making = ANYWHERE  # The place that the running factory was asked for.


state = _ThreadState()


def count_sync(kind):
    """Counts one wait of the host for a GPU, under the line of the program that caused it."""
    frame = sys._getframe()
    while frame.f_back and any(part in frame.f_code.co_filename for part in ("/simulated_gpu/", "/torch/")):
        frame = frame.f_back
    syncs[f"{kind} at {frame.f_code.co_filename}:{frame.f_lineno}"] += 1


def gpu_count():
    count, visible = int(os.environ["SIMULATED_GPUS"]), os.environ.get("CUDA_VISIBLE_DEVICES")
    return (
        count if visible is None else sum(each.strip().isdigit() and int(each) < count for each in visible.split(","))
    )


def place_for(device):
    if not isinstance(device, int):
        device = torch.device(device)
        if device.type != "cuda":
            return CPU
        device = state.gpu if device.index is None else device.index
    if not 0 <= device < gpu_count():
        raise RuntimeError(f"CUDA error: invalid device ordinal {device}")
    return device


def _storage(tensor):
    with torch._C.DisableTorchFunction():  # The program's own modes must not see these questions.
        while hasattr(tensor, "__tensor_flatten__"):  # A DTensor is where its shard is.
            tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
        if tensor.layout == torch.sparse_coo:
            with torch._C._DisableTorchDispatch():
                tensor = tensor._values()
        return tensor.untyped_storage() if torch._C._has_storage(tensor) and not tensor.is_meta else None


def place_of(tensor):
    return getattr(_storage(tensor), "place", CPU)


def on_gpu(tensor):
    return place_of(tensor) not in (CPU, ANYWHERE)


def tag(tensor, place):
    if (storage := _storage(tensor)) is not None:
        storage.place = place
    return tensor


def tensors_in(value):
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in tensors_in(each)]
    return [value] if isinstance(value, Tensor) else []


def _name(place):
    return "cpu" if place == CPU else f"cuda:{place}"


def _common_place(name, inputs, written):
    """Where an operation runs. Raises where CUDA would."""
    if name in COPIES:
        return next((place for place in map(place_of, inputs) if place is not ANYWHERE), ANYWHERE)
    found, scalars = [], False
    for at, tensor in enumerate(inputs):
        place = place_of(tensor)
        if place == CPU and tensor.dim() == 0 and name != "stack" and not any(tensor is each for each in written):
            scalars = True
        elif place == CPU and at and name in TAKE_CPU_INDICES and not tensor.is_floating_point():
            continue
        elif place is not ANYWHERE and place not in found:
            found.append(place)
    if len(found) > 1:
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{_name(found[0])} and {_name(found[1])}! (in {name}, on simulated GPUs)"
        )
    return found[0] if found else CPU if scalars and ANYWHERE not in map(place_of, inputs) else ANYWHERE


@cache
def _written_arguments(op):
    arguments = enumerate(op._schema.arguments)
    return [(at, each.name) for at, each in arguments if each.alias_info and each.alias_info.is_write]


def _independent_parts(name, args, kwargs):
    """The inputs of one operation; or, for a `_foreach_`, of each position, since its lists may span devices."""
    values = [*args, *kwargs.values()]
    if not name.startswith("_foreach_"):
        return [tensors_in(values)]
    return [tensors_in([each[at] for each in values if isinstance(each, list)]) for at in range(len(args[0]))]


@contextmanager
def _generator_of(gpu):
    """Each GPU has its own random stream, so code that restores only the CPU's is found out."""
    own, host = torch.cuda.default_generators[gpu], torch.default_generator
    with _drawing:
        kept = host.get_state()
        host.set_state(own.get_state())
        try:
            yield
        finally:
            own.set_state(host.get_state())
            host.set_state(kept)


class Placement(TorchDispatchMode):
    """Sees every operation, those of the backward pass too."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Or the first operation would import dynamo.

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(hasattr(each, "__tensor_flatten__") for each in types):
            return NotImplemented  # The subclass unwraps itself, and comes back with plain tensors.
        with torch._C.DisableTorchFunction():
            return self._run(op, args, dict(kwargs or {}))

    def _run(self, op, args, kwargs):
        if op.namespace in ("c10d", "_c10d_functional"):
            for check in collective_checks:
                check(args)
        name = op._schema.name.partition("::")[2]
        written = tensors_in([args[at] if at < len(args) else kwargs.get(key) for at, key in _written_arguments(op)])
        parts = _independent_parts(name, args, kwargs)
        places = [_common_place(name, part, written) for part in parts]
        if getattr(kwargs.get("device"), "type", None) == "cuda":
            places, kwargs["device"] = [place_for(kwargs["device"])], torch.device("cpu")
        elif state.making is not ANYWHERE:
            places = [state.making]
        gpu = places[0] if places and places[0] != CPU else None
        if gpu is not None:
            operations[_name(gpu)] += 1
            if name in WAIT_FOR_THE_GPU or (name == "index" and _has_mask(args[1])):
                count_sync("item" if name == "_local_scalar_dense" else name)
            if name in NOT_DETERMINISTIC and torch.are_deterministic_algorithms_enabled():
                raise RuntimeError(f"{name} does not have a deterministic implementation on CUDA")
        if gpu is not None and torch.Tag.nondeterministic_seeded in op.tags:
            with _generator_of(gpu):
                result = op(*args, **kwargs)
        else:
            result = op(*args, **kwargs)
        if name != "set_":
            _tag_outputs(result, written, parts, places)
        return result


def _has_mask(indices):
    """The size of the result then depends on values that are on the GPU."""
    return any(each.dtype == torch.bool and on_gpu(each) for each in tensors_in(indices))


def _tag_outputs(result, written, parts, places):
    """A new storage gets the operation's place. One that an input already had keeps its own, if it has one."""
    known = {id(_storage(tensor)) for part in parts for tensor in part}
    for at, tensor in enumerate(tensors_in(result)):
        if id(_storage(tensor)) not in known:
            tag(tensor, places[at % len(places)])
    for at, tensor in enumerate(written):
        if place_of(tensor) is ANYWHERE:
            tag(tensor, places[at % len(places)])


@contextmanager
def _making(place):
    before, state.making = state.making, place
    try:
        yield
    finally:
        state.making = before


class _Move(torch.autograd.Function):
    """A copy to another place, whose gradient travels back."""

    @staticmethod
    def forward(ctx, tensor, place):
        ctx.origin = place_of(tensor)
        if on_gpu(tensor) and place == CPU:
            count_sync("cpu")
        with _making(place):
            return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        return _Move.apply(gradient, ctx.origin), None


def _to(self, *args, **kwargs):
    device = kwargs.pop("device", None)
    if args and isinstance(args[0], Tensor):
        device, args = args[0].device, (args[0].dtype, *args[1:])
    elif args and not isinstance(args[0], torch.dtype):
        device, args = args[0], args[1:]
    if device is None:
        return _REAL.to(self, None, *args, **kwargs) if args[:1] == (None,) else _REAL.to(self, *args, **kwargs)
    place = place_for(device)
    result = _REAL.to(self, device if place == CPU else "cpu", *args, **kwargs)
    stays = result.is_meta or place == (place_of(result) if on_gpu(result) else CPU)
    if stays:
        return result
    if place_of(result) == CPU and not (kwargs.get("non_blocking") or any(each is True for each in args)):
        count_sync("blocking copy")  # torch synchronises the stream after it.
    return _Move.apply(result, place)


def _factory(make):
    """`device="cuda"` becomes the CPU and a tag. With no device, `zeros_like` and its kin follow their tensor."""

    @wraps(make)
    def wrapper(*args, **kwargs):
        device, like = kwargs.get("device"), next((each for each in args[:1] if isinstance(each, Tensor)), None)
        if make.__name__ in TAKE_SIZES:
            like = None  # For these a tensor is only a number.
        if device is None and like is None:
            device = torch.utils._device.CURRENT_DEVICE
        place = place_for(device) if device is not None else CPU if like is None else place_of(like)
        if device is not None and place != CPU:
            kwargs["device"] = "cpu"
        pinned = kwargs.pop("pin_memory", False)
        if make.__name__ in ("tensor", "as_tensor", "asarray", "new_tensor"):  # These may share memory with the data.
            result = make(*args, **kwargs)
            if place not in (ANYWHERE, place_of(result)) and not result.is_meta:
                moved = _to(result, _name(place))
                result = moved.detach().requires_grad_() if kwargs.get("requires_grad") else moved
        else:
            with _making(place):
                result = make(*args, **kwargs)
        return _pin_memory(result) if pinned else result

    return wrapper


def _pin_memory(self, device=None):
    if on_gpu(self):
        raise RuntimeError(f"cannot pin a tensor on {self.device}: only dense CPU tensors can be pinned")
    pinned = self if self.is_pinned() else self.clone()
    _storage(pinned).pinned = True
    return pinned


def _numpy(self, *, force=False):
    if on_gpu(self) and not force:
        raise TypeError(
            f"can't convert {self.device} device type tensor to numpy. "
            "Use Tensor.cpu() to copy the tensor to host memory first."
        )
    return _REAL.numpy(self.cpu(), force=force)


def _tolist(self):
    if on_gpu(self):
        count_sync("tolist")
    return _REAL.tolist(self)


def _device(self):
    return torch.device("cuda", place_of(self)) if on_gpu(self) else _REAL.device.__get__(self)


def _patch_factories():
    constructors = {each.__name__ for each in _device_constructors()}  # torch caches the real ones on this first call.
    for name in dir(torch):
        if name in constructors or name.endswith(("_like", "_window")) or name == "normal":
            setattr(torch, name, _factory(getattr(torch, name)))
    for name in ("new", "new_empty", "new_empty_strided", "new_full", "new_ones", "new_tensor", "new_zeros"):
        setattr(Tensor, name, _factory(getattr(_REAL, name)))


def _patch_methods():
    Tensor.device, Tensor.is_cuda = property(_device), property(on_gpu)
    Tensor.is_cpu = property(lambda self: self.device.type == "cpu")
    Tensor.get_device = lambda self: place_of(self) if on_gpu(self) else CPU
    Tensor.to, Tensor.numpy, Tensor.tolist, Tensor.pin_memory = _to, _numpy, _tolist, _pin_memory
    Tensor.cpu = lambda self, **options: _to(self, "cpu", **options)
    Tensor.cuda = lambda self, device=None, **options: _to(self, "cuda" if device is None else device, **options)
    Tensor.type_as = lambda self, other: _to(self, other)
    Tensor.is_pinned = lambda self, device=None: hasattr(_storage(self), "pinned")
    Tensor.record_stream = lambda self, stream: None
    deepcopy, wrap = Tensor.__deepcopy__, Tensor._make_wrapper_subclass
    Tensor.__deepcopy__ = lambda self, memo: tag(deepcopy(self, memo), place_of(self))
    # A wrapper such as DTensor is told its inner tensor's device, which C++ must never hear is CUDA.
    Tensor._make_wrapper_subclass = staticmethod(
        lambda *args, device="cpu", **kwargs: wrap(
            *args, device=device if place_for(device) == CPU else "cpu", **kwargs
        )
    )


def _patch_saving():
    """`torch.save` and pickle record the device, and loading puts the tensor back on it."""

    def saved_from(storage):
        return None if getattr(storage, "place", CPU) in (CPU, ANYWHERE) else _name(storage.place)

    def loaded_to(storage, location):
        if location.startswith("cuda"):
            storage.place = place_for(location)
            return storage
        return None

    torch.serialization.register_package(0, saved_from, loaded_to)


def _watch_every_thread():
    """A mode belongs to one thread, and DataParallel and data loaders start their own."""
    start_thread = threading.Thread._bootstrap_inner

    def start_with_mode(thread):
        torch._C._push_on_torch_dispatch_stack(Placement())
        try:
            start_thread(thread)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    threading.Thread._bootstrap_inner = start_with_mode
    torch._C._push_on_torch_dispatch_stack(Placement())


def install():
    _patch_factories()
    _patch_methods()
    _patch_saving()
    _watch_every_thread()
