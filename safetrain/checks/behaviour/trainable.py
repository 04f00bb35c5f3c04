"""Whether somebody else's model would learn: a real forward and backward on a copy that shares its weights."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from safetrain.checks.behaviour.checked_model import CheckedModel
from safetrain.checks.behaviour.named_batch import NamedBatch
from safetrain.checks.behaviour.weights import cores_of, new_weights
from safetrain.findings import Finding
from safetrain.findings.text import counted, describe_error, listed
from safetrain.library_internals import was_loaded
from safetrain.models.calling import loss_of
from safetrain.models.probing.copying import set_training
from safetrain.models.probing.model_copy import ModelCopy
from safetrain.models.provenance import saved_config

_REENTRANT = "None of the inputs have requires_grad"


def unused_parameters(names: list[str], fix: str = "") -> list[Finding]:
    message = f"{counted(len(names), 'parameter takes', 'parameters take')} no part in the loss: {listed(names, 4)}"
    return [Finding("unused-parameters", "note", message, fix)] if names else []


def rehearse(checked: CheckedModel, batch: NamedBatch, highest_id: int = 0) -> list[Finding] | None:
    """For a batch that is known to overrun nothing. None if the model gives no loss."""
    assert checked.model is not None
    copy = checked.real_copy()
    try:
        loss, cut_off = _backward(checked, copy, batch)
    except Exception as error:  # Whatever the model raises is the result.
        return [_failure(error)]
    if loss is None:
        return None
    if not loss.isfinite():
        message = f"the loss of a batch is {loss.item()}"
        return [Finding("non-finite-step", "error", message, "look at the weights, the labels and the precision")]
    trainable = {name: each for name, each in copy.model.named_parameters() if each.requires_grad}
    unused = [name for name, each in trainable.items() if each.grad is None]
    if unused and (cut_off or len(unused) == len(trainable)):
        message = (
            f"{counted(len(unused), 'trainable weight gets', 'trainable weights get')} no gradient: {listed(unused, 2)}"
        )
        if cut_off:
            why = "reentrant checkpointing drops the gradients of a layer whose input is frozen"
            return [Finding("no-gradient", "error", message, "checkpoint with use_reentrant=False", why)]
        return [Finding("no-gradient", "error", message, "look for no_grad, detach or .item() on the way to the loss")]
    fix = "nothing; DistributedDataParallel needs find_unused_parameters=True for them"
    return [
        *unused_parameters(unused, fix),
        *_frozen_new_weights(checked, batch),
        *_frozen_new_rows(checked.model, highest_id),
    ]


def _backward(checked: CheckedModel, copy: ModelCopy, batch: NamedBatch) -> tuple[Tensor | None, bool]:
    """The loss, and whether checkpointing cut the graph."""
    assert checked.model is not None
    # Statistics of one row cannot be taken.
    set_training(copy.model, lambda module: batch.count > 1 or "BatchNorm" not in type(module).__name__)
    with warnings.catch_warnings(record=True) as said, _gradients_kept(checked.model), torch.enable_grad():
        warnings.simplefilter("always")
        loss = loss_of(copy.call(copy.placed(batch.collated)))
        if loss is not None and loss.requires_grad:
            loss.backward()
        for original, own in zip(checked.model.parameters(), copy.model.parameters(), strict=True):
            own.grad = original.grad if own.grad is None else own.grad
    return None if loss is None else loss.detach(), any(_REENTRANT in str(each.message) for each in said)


@contextmanager
def _gradients_kept(model: nn.Module) -> Iterator[None]:
    """A forward function may reach the real model by another way than its argument."""
    before = {parameter: parameter.grad for parameter in model.parameters()}
    for parameter in before:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in before.items():
            parameter.grad = gradient


def _failure(error: Exception) -> Finding:
    if isinstance(error, torch.OutOfMemoryError):
        return Finding("out-of-memory", "error", "a batch does not fit in memory", "lower the batch size or the length")
    return Finding(
        "dry-run-failed", "error", f"a forward and backward pass raised {describe_error(error)}", "read the error"
    )


def _frozen_new_weights(checked: CheckedModel, batch: NamedBatch) -> list[Finding]:
    assert checked.model is not None
    new = {
        id(each) for core in cores_of(checked.model) for each in new_weights(core).values() if not each.requires_grad
    }
    if not new:
        return []
    # A new pooler that the loss never sees does no harm.
    copy = checked.real_copy()
    pairs = zip(checked.model.parameters(), copy.model.named_parameters(), strict=True)
    thawed = {name: own.requires_grad_(True) for original, (name, own) in pairs if id(original) in new}
    _backward(checked, copy, batch)
    names = [name for name, each in thawed.items() if each.grad is not None]
    if not names:
        return []
    message = f"{counted(len(names), 'new weight is', 'new weights are')} frozen at random values: {listed(names, 3)}"
    fix = "unfreeze them; with peft, give a task_type or name their layers in modules_to_save"
    return [Finding("untrained-new-weights", "error", message, fix, "the checkpoint did not have them")]


def _frozen_new_rows(model: nn.Module, highest_id: int) -> list[Finding]:
    for core in cores_of(model)[:1] if highest_id else ():
        had = saved_config(core).get("vocab_size")
        if (
            had
            and highest_id >= had
            and any(map(was_loaded, core.parameters()))
            and not any(each.requires_grad for each in core.get_input_embeddings().parameters())
        ):
            message = f"the rows use id {highest_id}, whose row of the embedding matrix is new and frozen"
            fix = "unfreeze the table; with peft, name it in modules_to_save or set trainable_token_indices"
            return [Finding("untrained-new-weights", "error", message, fix, f"the checkpoint's table has {had} rows")]
    return []
