"""The vocabulary head and its loss, only where there is a target and a chunk at a time."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from safetrain.data.rows import Ints
from safetrain.models.calling import bare
from safetrain.tasks.core.batch import IGNORED, to_device
from safetrain.tasks.core.losses import TokenLogProbabilities, TokenScores
from safetrain.training.fast_paths.chunked_loss import (
    ChunkedLogProbabilities,
    ChunkedLoss,
    LogitTransform,
    TokenLabels,
    losses_and_best_tokens,
)

# A logit that no cap bends, and one that any cap flattens. Powers of two, so that a scale comes back unrounded.
_SMALL_LOGIT = 2.0**-12
_LARGE_LOGIT = 2.0**30


@dataclass(frozen=True)
class Targets:
    """What each position of a batch is to predict, and how the training loss differs from the plain one."""

    labels: Ints
    row_factors: NDArray[np.float32] | None
    smoothing: float


@dataclass
class _Request:
    """`places` count over the batch's `positions`, and are None once the hidden states have been picked.

    `replace_head` is called instead of a linear head's forward.
    """

    places: Tensor | None
    replace_head: Callable[[nn.Linear, Tensor], Tensor] | None
    positions: int = 0


# A model does not hand keywords to its head. Each of DataParallel's threads has a value of its own.
_REQUEST: ContextVar[_Request | None] = ContextVar("targets", default=None)


def install(model: nn.Module) -> nn.Module | None:
    """Returns the model's vocabulary head, if it has one. Nothing changes for a call that is not made from here."""
    core = bare(model)
    head: nn.Module | None = core.get_output_embeddings()
    if head is None:
        return None
    if core.base_model is not core:
        core.base_model.register_forward_hook(_pick_output)
    head.register_forward_pre_hook(lambda _, args: (_picked(args[0]), *args[1:]))
    if type(head) is nn.Linear:
        head.forward = MethodType(_head_forward, head)  # type: ignore[method-assign]
    return head


def targets_of(labels: Tensor, shifts: bool) -> Ints:
    """What each position is to predict."""
    return (F.pad(labels[:, 1:], (0, 1), value=IGNORED) if shifts else labels).numpy()


def measure_transform(model: Callable[..., Any], inputs: Mapping[str, Any]) -> LogitTransform:
    """Finds how the model scales or caps its logits, by making its head return two known ones."""
    known = torch.tensor([_SMALL_LOGIT, _LARGE_LOGIT], device=inputs["input_ids"].device).view(1, 2, 1)
    logits = _logits(model, inputs, _Request(None, lambda head, hidden: known))
    small, large = logits[0, :, 0].tolist()
    scale = small / _SMALL_LOGIT
    return LogitTransform(scale, cap=large if large < scale * _LARGE_LOGIT / 2 else None)


def score_targets(
    model: Callable[..., Any], inputs: Mapping[str, Any], targets: Targets, transform: LogitTransform | None
) -> TokenScores:
    """Computes what the model's own loss would be. With a `transform` it does so in chunks."""
    flat = targets.labels.reshape(-1)
    found = _with_targets(flat)
    places = to_device(found, inputs["input_ids"].device)
    factors = None if targets.row_factors is None else targets.row_factors[found // targets.labels.shape[1]]
    labels = TokenLabels(
        to_device(flat[found].clip(0), places.device),
        None if factors is None else to_device(factors, places.device),
        targets.smoothing,
    )
    if transform is None:
        logits = _logits(model, inputs, _Request(places, None, flat.size))[0]
        losses = labels.losses(logits)
        total = losses.sum()
        best = None if torch.is_grad_enabled() else logits.argmax(-1)
    else:
        results: list[Any] = []
        replace_head = partial(_loss_in_chunks, labels, transform, results)
        zero = _logits(model, inputs, _Request(places, replace_head, flat.size))
        losses, best = results
        total = losses.sum() + zero.reshape(()) / transform.scale
    loss = total / (len(found) if factors is None else float(factors.sum()) or 1)
    if best is None:
        return TokenScores(loss)
    best = best.new_full(flat.shape, -1).index_copy_(0, places, best)
    losses = losses.new_zeros(flat.shape).index_copy_(0, places, losses)
    return TokenScores(loss, best.view(targets.labels.shape), losses.view(targets.labels.shape))


def log_probabilities(
    model: Callable[..., Any], inputs: Mapping[str, Any], targets: Targets, transform: LogitTransform | None
) -> TokenLogProbabilities:
    """Like `score_targets`, for a loss that needs each target's own log-probability."""
    flat = targets.labels.reshape(-1)
    found = _with_targets(flat)
    places = to_device(found, inputs["input_ids"].device)
    ids = to_device(flat[found].clip(0), places.device)
    if transform is None:
        logits = _logits(model, inputs, _Request(places, None, flat.size))[0]
        values = -F.cross_entropy(logits.float(), ids, reduction="none")
    else:
        kept = []

        def replace_head(head: nn.Linear, hidden: Tensor) -> Tensor:
            """Returns zeros that have the gradient, as `_loss_in_chunks` does."""
            own: Tensor = ChunkedLogProbabilities.apply(hidden[0], head.weight, head.bias, ids, transform)  # type: ignore[no-untyped-call]
            kept.append(own.detach())
            return (own - own.detach())[None, :, None]

        zeros = _logits(model, inputs, _Request(places, replace_head, flat.size))
        values = kept[0] + zeros.flatten() / transform.scale
    return TokenLogProbabilities(values.new_zeros(flat.size).index_copy(0, places, values).view(targets.labels.shape))


def _with_targets(labels: Ints) -> Ints:
    """Returns at least one position, so that the head has something to run on."""
    return np.flatnonzero(labels != IGNORED) if (labels != IGNORED).any() else np.zeros(1, np.int64)


def _loss_in_chunks(
    labels: TokenLabels, transform: LogitTransform, results: list[Any], head: nn.Linear, hidden: Tensor
) -> Tensor:
    """Leaves the losses and the best tokens in `results`, and returns a zero that has the loss's gradient.

    In training the losses are summed already.

    The gradient must pass through the model's output, where FSDP and ZeRO hang their backward hooks. The model will
    scale or cap that output, which at zero only multiplies the gradient by the scale.
    """
    arguments = (hidden[0], head.weight, head.bias, labels, transform)
    if torch.is_grad_enabled():
        losses: Tensor = ChunkedLoss.apply(*arguments)  # type: ignore[no-untyped-call]
        best = None
    else:
        losses, best = losses_and_best_tokens(*arguments)
    results += [losses.detach(), best]
    total = losses.sum()
    return total - total.detach().view(1, 1, 1)


def _logits(model: Callable[..., Any], inputs: Mapping[str, Any], request: _Request) -> Tensor:
    token = _REQUEST.set(request)
    try:
        logits: Tensor = model(**{name: value for name, value in inputs.items() if name != "labels"}).logits
    finally:
        _REQUEST.reset(token)
    return logits


def _picked(hidden: Tensor) -> Tensor:
    request = _REQUEST.get()
    if request is None or request.places is None:
        return hidden
    if hidden.shape[:2].numel() < request.positions:
        # On a GPU an index out of range would end the CUDA context.
        raise ValueError(f"the head gets {hidden.shape[:2].numel()} positions for {request.positions} labels")
    picked = hidden.flatten(0, 1).index_select(0, request.places)[None]
    request.places = None
    return picked


def _pick_output(module: nn.Module, args: Any, output: Any) -> None:
    """As early as can be, so that a head's further layers run on the targets alone too."""
    if _REQUEST.get() is not None and isinstance(output, dict):
        first = next(iter(output))
        output[first] = _picked(output[first])


def _head_forward(head: nn.Linear, hidden: Tensor) -> Tensor:
    request = _REQUEST.get()
    if request is None or request.replace_head is None:
        return F.linear(hidden, head.weight, head.bias)
    return request.replace_head(head, hidden)
