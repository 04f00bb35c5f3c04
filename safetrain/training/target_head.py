"""The vocabulary head and its loss, only where there is a target and a chunk at a time."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from types import MethodType
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from safetrain.data.rows import Ints
from safetrain.models.calling import bare
from safetrain.tasks.batch import IGNORED

# Logits held at once.
_CHUNK = {"cpu": 1 << 24, "cuda": 1 << 27}


@dataclass
class _Targets:
    """`places` count over the flattened batch, and are None once the hidden states have been picked."""

    places: Tensor | None
    labels: Tensor
    in_chunks: bool


# A model does not hand keywords to its head. Each of DataParallel's threads has a value of its own.
_WANTED: ContextVar[_Targets | None] = ContextVar("targets", default=None)


def install(model: nn.Module) -> bool:
    """Whether the model has such a head. Nothing changes for a call that is not made by `mean_loss`."""
    core = bare(model)
    if (head := core.get_output_embeddings()) is None:
        return False
    if core.base_model is not core:
        core.base_model.register_forward_hook(_pick_output)
    head.register_forward_pre_hook(lambda _, args: (_picked(args[0]), *args[1:]))
    if type(head) is nn.Linear:
        head.forward = MethodType(_logits_or_loss, head)  # type: ignore[method-assign]
    return True


def targets_of(labels: Tensor, shifts: bool) -> Ints:
    """What each position is to predict."""
    return (F.pad(labels[:, 1:], (0, 1), value=IGNORED) if shifts else labels).numpy()


def mean_loss(
    model: Callable[..., Any], inputs: Mapping[str, Any], labels: Tensor, shifts: bool, in_chunks: bool
) -> Tensor:
    """What the model's own loss would be. `labels` are on the CPU."""
    wanted = targets_of(labels, shifts).reshape(-1)
    places = np.flatnonzero(wanted != IGNORED) if (wanted != IGNORED).any() else np.zeros(1, np.int64)
    device = inputs["input_ids"].device
    moved = [torch.from_numpy(each).to(device, non_blocking=True) for each in (places, wanted[places].clip(0))]
    targets = _Targets(moved[0], moved[1], in_chunks)
    token = _WANTED.set(targets)
    try:
        logits = model(**{name: value for name, value in inputs.items() if name != "labels"}).logits
    finally:
        _WANTED.reset(token)
    if in_chunks and logits.numel() == 1:
        mean: Tensor = logits.sum() / len(places)
        return mean
    return F.cross_entropy(logits[0].float(), targets.labels)


def _picked(hidden: Tensor) -> Tensor:
    if (targets := _WANTED.get()) is None or targets.places is None:
        return hidden
    places, targets.places = targets.places, None
    return hidden.flatten(0, 1).index_select(0, places)[None]


def _pick_output(module: nn.Module, args: Any, output: Any) -> None:
    """As early as can be, so that a head's further layers run on the targets alone too."""
    if _WANTED.get() is not None and isinstance(output, dict):
        first = next(iter(output))
        output[first] = _picked(output[first])


def _logits_or_loss(head: nn.Linear, hidden: Tensor) -> Tensor:
    """The summed loss stands in for the logits, since sharded engines hang backward hooks on a module's output."""
    if (targets := _WANTED.get()) is None or not targets.in_chunks:
        return F.linear(hidden, head.weight, head.bias)
    total: Tensor = _ChunkedLoss.apply(hidden[0], head.weight, head.bias, targets.labels, torch.is_grad_enabled())  # type: ignore[no-untyped-call]
    return total


class _ChunkedLoss(torch.autograd.Function):
    """Each chunk's gradient is taken as soon as its logits exist, so none is kept and none is computed twice."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, learns: bool) -> Tensor:
        kind = hidden.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
        needed = [learns and need for need in ctx.needs_input_grad[:3]]
        states, table, offset = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        total, rows = (
            hidden.new_zeros((1, 1, 1), dtype=torch.float32),
            max(_CHUNK.get(kind, _CHUNK["cpu"]) // len(weight), 1),
        )
        of_hidden, of_weight, of_bias = [], None, None
        for part, wanted in zip(states.split(rows), labels[:, None].split(rows), strict=True):
            logs = F.linear(part, table, offset).log_softmax(-1, dtype=torch.float32)
            total -= logs.gather(1, wanted).sum()
            if not any(needed):
                continue
            slopes = logs.exp_().scatter_add_(1, wanted, logs.new_full(wanted.shape, -1)).to(dtype)
            of_hidden.append(slopes @ table)
            if needed[1]:
                of_weight = _add_product(of_weight, slopes.T, part)
            if needed[2]:
                of_bias = slopes.sum(0, dtype=torch.float32) + (0 if of_bias is None else of_bias)
        ctx.gradients = [torch.cat(of_hidden).float() if needed[0] else None, of_weight, of_bias]
        return total

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return (*(None if each is None else each.mul_(slopes[0].reshape(())) for each in gradients), None, None)


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    if total is None:
        return (left @ right).float()
    return total.addmm_(left, right) if left.dtype == total.dtype else total.add_(left @ right)
