"""Whether somebody else's model would learn: a real forward and backward on a copy that shares its weights."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from safetrain.checks.sheet import Sheet
from safetrain.checks.subject import Subject
from safetrain.findings import Finding
from safetrain.findings.text import counted, describe_error, listed
from safetrain.models.calling import loss_of
from safetrain.models.mirror import set_training
from safetrain.models.provenance import saved_config, saved_names, was_loaded
from safetrain.models.watched import Watched
from safetrain.models.weights import backbone_weights

_HALF = (torch.float16, torch.bfloat16)
_REENTRANT = "None of the inputs have requires_grad"


def weight_findings(model: nn.Module, has_master_copy: bool = False) -> list[Finding]:
    trainable = {name: each for name, each in model.named_parameters() if each.requires_grad}
    if not trainable:
        why = "an adapter that is loaded without is_trainable=True is frozen too" if _is_peft(model) else ""
        return [
            Finding("nothing-to-train", "error", "no parameter is trainable", "unfreeze what is to be trained", why)
        ]
    found = [*_not_loaded(model), *_left_out_of_adapter(model)]
    if (half := [name for name, each in trainable.items() if each.dtype in _HALF]) and not has_master_copy:
        kind = str(trainable[half[0]].dtype).removeprefix("torch.")
        message = f"{counted(len(half), 'trainable weight is', 'trainable weights are')} in {kind}: {listed(half, 2)}"
        fix = "load the model with dtype=torch.float32, and get the speed from autocast (bf16=True in a Trainer)"
        found.append(Finding("half-precision-weights", "warning", message, fix, "most small updates would round away"))
    return found + (made_for_bf16(model) if any(each.dtype == torch.float16 for each in model.parameters()) else [])


def made_for_bf16(model: nn.Module) -> list[Finding]:
    saved = [saved_config(core) for core in _cores(model)]
    return (
        [bf16_in_fp16("use bf16 or fp32")]
        if any("bfloat16" in (each.get("dtype"), each.get("torch_dtype")) for each in saved)
        else []
    )


def bf16_in_fp16(fix: str) -> Finding:
    why = "its activations may pass 65,504, the largest fp16 number, sometimes many steps in"
    return Finding("fp16-overflow", "warning", "this model was pretrained in bf16, and runs in fp16", fix, why)


def unused_parameters(names: list[str], fix: str = "") -> list[Finding]:
    message = f"{counted(len(names), 'parameter takes', 'parameters take')} no part in the loss: {listed(names, 4)}"
    return [Finding("unused-parameters", "note", message, fix)] if names else []


def rehearse(subject: Subject, sheet: Sheet, highest_id: int = 0) -> list[Finding] | None:
    """For a batch that is known to overrun nothing. None if the model gives no loss."""
    assert subject.model is not None
    copy = Watched(subject.model, subject.forward, real=True)
    try:
        loss, cut_off = _backward(subject, copy, sheet)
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
        *_frozen_new_weights(subject, sheet),
        *_frozen_new_rows(subject.model, highest_id),
    ]


def _backward(subject: Subject, copy: Watched, sheet: Sheet) -> tuple[Tensor | None, bool]:
    """The loss, and whether checkpointing cut the graph."""
    assert subject.model is not None
    # Statistics of one row cannot be taken.
    set_training(copy.model, lambda module: sheet.count > 1 or "BatchNorm" not in type(module).__name__)
    with warnings.catch_warnings(record=True) as said, _gradients_kept(subject.model), torch.enable_grad():
        warnings.simplefilter("always")
        loss = loss_of(subject.forward(copy.model, copy.placed(sheet.batch)))
        if loss is not None and loss.requires_grad:
            loss.backward()
        for original, own in zip(subject.model.parameters(), copy.model.parameters(), strict=True):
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


def _cores(model: nn.Module) -> list[Any]:
    """The outermost transformers models in it."""
    if isinstance(model, PreTrainedModel):
        return [model]
    return [core for child in model.children() for core in _cores(child)]


def _is_peft(model: nn.Module) -> bool:
    return hasattr(type(model), "get_base_model")


def _new_weights(core: Any) -> dict[str, nn.Parameter]:
    """Those that a checkpoint lacked, if it gave any. An adapter's own, and copies of loaded ones, do not count."""
    weights = dict(core.named_parameters())
    if not any(map(was_loaded, weights.values())):
        return {}
    added = [f"{name}." for name, each in core.named_modules() if isinstance(each, nn.ModuleDict | nn.ParameterDict)]
    # A table of a class of its own is computed, as sinusoids are, and a quantised weight is a new object.
    computed = {
        id(each.weight) for each in core.modules() if "Sinusoid" in type(each).__name__ and hasattr(each, "weight")
    }
    plain = {name: each for name, each in weights.items() if type(each) is nn.Parameter and id(each) not in computed}
    return {name: each for name, each in plain.items() if not was_loaded(each) and not name.startswith(tuple(added))}


def _not_loaded(model: nn.Module) -> list[Finding]:
    for core in _cores(model):
        backbone, names = backbone_weights(core), dict(core.named_parameters())
        random = [name for name, each in _new_weights(core).items() if id(each) in backbone]
        saved = [] if any(map(was_loaded, names.values())) else saved_names(core)
        if saved and not _could_load(core, saved, list(names)):
            random = list(names)
        if random:
            message = f"the backbone has {counted(len(random), 'random weight')}: {listed(random, 2)}"
            why = f"{core.name_or_path} has no weights of those names" + (
                f"; its own are like {saved[0]}" if saved else ""
            )
            return [
                Finding(
                    "weights-not-loaded",
                    "error",
                    message,
                    "load it with the class that saved it, or rename its keys",
                    why,
                )
            ]
    return []


def _could_load(core: Any, saved: list[str], names: list[str]) -> bool:
    """Whether from_pretrained would have matched any name, so that this model was built from the config on purpose."""
    prefix = f"{core.base_model_prefix}."
    return bool(
        {name.removeprefix(prefix) for name in saved}
        & {name.replace(".base_layer", "").removeprefix(prefix) for name in names}
    )


def _frozen_new_weights(subject: Subject, sheet: Sheet) -> list[Finding]:
    assert subject.model is not None
    new = {id(each) for core in _cores(subject.model) for each in _new_weights(core).values() if not each.requires_grad}
    if not new:
        return []
    # A new pooler that the loss never sees does no harm.
    copy = Watched(subject.model, subject.forward, real=True)
    pairs = zip(subject.model.parameters(), copy.model.named_parameters(), strict=True)
    thawed = {name: own.requires_grad_(True) for original, (name, own) in pairs if id(original) in new}
    _backward(subject, copy, sheet)
    if not (names := [name for name, each in thawed.items() if each.grad is not None]):
        return []
    message = f"{counted(len(names), 'new weight is', 'new weights are')} frozen at random values: {listed(names, 3)}"
    fix = "unfreeze them; with peft, give a task_type or name their layers in modules_to_save"
    return [Finding("untrained-new-weights", "error", message, fix, "the checkpoint did not have them")]


def _frozen_new_rows(model: nn.Module, highest_id: int) -> list[Finding]:
    for core in _cores(model)[:1] if highest_id else ():
        had = saved_config(core).get("vocab_size")
        if (
            had
            and highest_id >= had
            and any(map(was_loaded, core.parameters()))
            and not any(each.requires_grad for each in core.get_input_embeddings().parameters())
        ):
            message = f"the rows use id {highest_id}, whose row of the word table is new and frozen"
            fix = "unfreeze the table; with peft, name it in modules_to_save or set trainable_token_indices"
            return [Finding("untrained-new-weights", "error", message, fix, f"the checkpoint's table has {had} rows")]
    return []


def _left_out_of_adapter(model: nn.Module) -> list[Finding]:
    adapted: Any = next((module for module in model.modules() if _is_peft(module)), None)
    if adapted is None:
        return []
    # What peft saves stands under the adapter's name, and it saves a table that was resized.
    marks = [f".{name}" for name in adapted.peft_config] + ["prompt_encoder"]
    cores = [
        core
        for core in _cores(adapted)
        if saved_config(core).get("vocab_size") != getattr(core.config, "vocab_size", None)
    ]
    tables = [table for core in cores for table in (core.get_input_embeddings(), core.get_output_embeddings()) if table]
    kept = {id(each) for table in tables for each in table.parameters()}
    keeps_biases = any(getattr(each, "bias", "none") != "none" for each in adapted.peft_config.values())
    lost = [
        name
        for name, each in adapted.named_parameters()
        if each.requires_grad
        and id(each) not in kept
        and not any(mark in name for mark in marks)
        and not (keeps_biases and name.endswith("bias"))
    ]
    message = f"{counted(len(lost), 'trained weight')} would be left out of the saved adapter: {listed(lost, 2)}"
    return [Finding("untrained-new-weights", "error", message, "name their layers in modules_to_save")] if lost else []
