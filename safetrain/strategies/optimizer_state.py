"""Any optimizer's state as tensors and JSON, since a checkpoint holds no pickle."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

_NUMBERS = {"int": int, "float": float, "bool": bool}
# safetrain's own settings decide these.
_NOT_STATE = ("lr", "weight_decay", "lr_scale")


def as_tensors(state: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """Yields one parameter's state. A Python number has its type in its key, as in `step:int`."""
    for key, value in state.items():
        if isinstance(value, Tensor):
            yield key, value
        elif value is None:
            yield f"{key}:none", torch.zeros(())
        elif type(value).__name__ in _NUMBERS:
            yield f"{key}:{type(value).__name__}", torch.tensor(value, dtype=torch.float64)


def is_scalar(key: str, tensor: Tensor, parameter_dims: int) -> bool:
    """Whether an entry belongs to the parameter as a whole, as its count of steps does, and so is never sharded."""
    return key == "step" or ":" in key or (tensor.dim() == 0 and parameter_dims > 0)


def scalar_entry(key: str, tensor: Tensor, device: torch.device) -> tuple[str, Any]:
    """Undoes `as_tensors` for a scalar."""
    name, _, kind = key.partition(":")
    if not kind:
        return name, tensor.to(device, copy=True)
    return name, None if kind == "none" else _NUMBERS[kind](tensor.item())


def group_numbers(optimizer: torch.optim.Optimizer) -> list[dict[str, float]]:
    """Some optimizers keep a count or a step size in their parameter groups."""
    return [
        {key: value for key, value in group.items() if type(value) in (int, float) and key not in _NOT_STATE}
        for group in optimizer.param_groups
    ]


def restore_group_numbers(optimizer: torch.optim.Optimizer, saved: Sequence[Mapping[str, float]]) -> None:
    for group, numbers in zip(optimizer.param_groups, saved, strict=False):
        group.update(numbers)
