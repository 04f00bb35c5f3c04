"""nn.DataParallel, fixed: replicas that have parameters, short batches, and a loss whose mean is right."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from safetrain.library_internals import fix_replica
from safetrain.models.calling import tensors_of

_STOCK: dict[str, Any] = {name: getattr(nn.DataParallel, name) for name in ("replicate", "scatter", "parallel_apply")}
_CLASS_LOSSES = (F.cross_entropy, F.nll_loss)
_ELEMENT_LOSSES = (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.binary_cross_entropy, F.binary_cross_entropy_with_logits)


def replicate(module: nn.Module, devices: Sequence[int | torch.device]) -> list[nn.Module]:
    """torch's replicas, in which `parameters()`, and so `dtype` and `device`, work."""
    replicas = nn.parallel.replicate(module, devices, detach=not torch.is_grad_enabled())
    for replica in replicas:
        for original, copy in zip(module.modules(), replica.modules(), strict=True):
            fix_replica(original, copy)
    return replicas


def _replicate(self: Any, module: nn.Module, device_ids: Sequence[int | torch.device]) -> list[nn.Module]:
    return replicate(module, device_ids)


def _scatter(self: Any, inputs: Any, kwargs: Any, device_ids: Sequence[int | torch.device]) -> Any:
    """With fewer rows than devices, torch gives the spare replicas the flags and none of the tensors."""
    inputs, kwargs = _STOCK["scatter"](self, inputs, kwargs, device_ids)
    fed = sum(bool(tensors_of(part)) for part in zip(inputs, kwargs, strict=True))
    return inputs[: fed or None], kwargs[: fed or None]


def _parallel_apply(self: Any, replicas: Sequence[nn.Module], inputs: Any, kwargs: Any) -> list[Any]:
    counters = [_CountTargets() for _ in replicas]
    dtype = torch.get_autocast_dtype(self.src_device_obj.type)

    def run(replica: nn.Module, counter: _CountTargets, *args: Any, **named: Any) -> Any:
        # torch tells its threads that autocast is on but not to which type, so bf16 would become fp16.
        torch.set_autocast_dtype(self.src_device_obj.type, dtype)
        with counter:
            return replica(*args, **named)

    calls = [partial(run, replica, counter) for replica, counter in zip(replicas, counters, strict=True)]
    outputs: list[Any] = _STOCK["parallel_apply"](self, calls, inputs, kwargs)
    counts = [counter.single_count() for counter in counters]
    known = [count for count in counts if count is not None]
    if len(known) < len(counts) or not sum(known):
        return outputs
    return [_rescaled(output, len(known) * count / sum(known)) for output, count in zip(outputs, known, strict=True)]


class _CountTargets(TorchFunctionMode):
    """Sees what each mean loss of a forward pass divides by."""

    def __init__(self) -> None:
        super().__init__()
        self._counts: set[float | None] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _CLASS_LOSSES or func in _ELEMENT_LOSSES:
            self._counts.add(_divisor(func, args[1], kwargs) if kwargs.get("reduction", "mean") == "mean" else None)
        return func(*args, **kwargs)

    def single_count(self) -> float | None:
        """None unless every loss was a mean over equally many things: only then does one factor put it right."""
        return next(iter(self._counts)) if len(self._counts) == 1 else None


def _divisor(loss: Callable[..., Any], target: Tensor, options: Mapping[str, Any]) -> float:
    if loss in _ELEMENT_LOSSES or target.is_floating_point():
        return target.numel()
    counted = target[target != options.get("ignore_index", -100)]
    weights = options.get("weight")
    return counted.numel() if weights is None else float(weights[counted].sum())


def _rescaled(output: Any, factor: float) -> Any:
    """The output, with its loss multiplied: that is the output itself, its `loss` or its first item."""
    if isinstance(output, Tensor) and output.dim() == 0 and output.is_floating_point():
        # With no targets the mean is NaN. Its gradient is zero, and `where` keeps the value out of the sum.
        return output * factor if factor else torch.where(output.isnan(), 0, output * 0)
    if isinstance(output, MutableMapping) and "loss" in output:
        output["loss"] = _rescaled(output["loss"], factor)
    elif type(output) in (tuple, list) and output:
        return type(output)([_rescaled(output[0], factor), *output[1:]])
    return output


_FIXED: dict[str, Any] = {"replicate": _replicate, "scatter": _scatter, "parallel_apply": _parallel_apply}


class DataParallel(nn.DataParallel):  # type: ignore[type-arg]
    """nn.DataParallel whose replicas have parameters.

    As with the stock class, a loss comes back as one value for each replica. Where it is a mean taken by one of torch's
    loss functions, the values are weighted so that their `.mean()` is the loss of the whole batch.
    """

    replicate = _replicate
    scatter = _scatter
    parallel_apply = _parallel_apply


@contextmanager
def patch_data_parallel() -> Iterator[None]:
    """Inside this block every nn.DataParallel behaves as `DataParallel`, for when a library does the wrapping."""
    before = {name: getattr(nn.DataParallel, name) for name in _FIXED}
    for name, method in _FIXED.items():
        setattr(nn.DataParallel, name, method)
    try:
        yield
    finally:
        for name, method in before.items():
            setattr(nn.DataParallel, name, method)


def is_stock_data_parallel(model: nn.Module) -> bool:
    return isinstance(model, nn.DataParallel) and type(model).replicate is _STOCK["replicate"]
