"""Ways to do less work for the same gradient, and calling a model with those that are on."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from safetrain.config.schema import Config
from safetrain.data.rows import Ints
from safetrain.models.dropout import uses_dropout
from safetrain.models.hub import HfModel
from safetrain.models.layers import is_causal, stacked_layers
from safetrain.tasks.core.base import BaseTask
from safetrain.tasks.core.batch import FIRST_PASS, IGNORED, Batch, to_device
from safetrain.training.fast_paths import last_layer, masks, packing, target_head
from safetrain.training.fast_paths.chunked_loss import LogitTransform
from safetrain.training.fast_paths.shared_prefixes import DistinctTokens

# Packing has a cost of its own, which is this share of a call's.
_PACKING_COST = 1 / 8
# Above this share of the tokens, picking them costs more than it saves.
_MOST_SELECTED = 2 / 3
# Shared prefixes are worth their copying if they save this share of the tokens, or as many as a call costs.
_LEAST_SHARED = 1 / 16


@dataclass(frozen=True)
class FastPaths:
    length_sorted: bool = False
    padding_free: bool = False
    varlen_attention: bool = False
    shared_prefixes: bool = False
    labelled_logits: bool = False
    chunked_loss: bool = False
    sparse_last_layer: bool = False
    host_masks: bool = False
    logit_transform: LogitTransform = field(default_factory=LogitTransform)

    def without_chance_savings(self, task: BaseTask) -> "FastPaths":
        """For finding the peak of memory. Rows may share a prompt in one batch and not in the next."""
        return replace(self, shared_prefixes=self.shared_prefixes and task.sequences_share_a_prompt)

    def bind(self, task: BaseTask, model: Any, batch: Batch, call_cost: float, poison: bool = False) -> Any:
        """Returns what the task is to call in the model's place, for this batch.

        With `poison`, the tokens that the last layer skips become NaN.
        """
        has_mask = self.host_masks and "attention_mask" in batch.host
        batch_masks = masks.BatchMasks.of(batch.host) if has_mask else None
        call: Callable[..., Any] = model
        layout = self._packing(task, batch, call_cost, batch_masks, poison) if self.padding_free else None
        if layout is not None:
            call = partial(call, **{packing.KEYWORD: layout})
        if self.labelled_logits:
            labels = target_head.targets_of(batch.host["labels"], task.predicts_next)
            targets = target_head.Targets(labels, batch.row_factors, batch.smoothing)
            score = target_head.score_targets if task.uses_models_loss else target_head.log_probabilities
            call = partial(_on_targets, score, call, targets, self.logit_transform if self.chunked_loss else None)
        return model if call is model and batch_masks is None else _BoundModel(model, call, batch_masks)

    def _packing(
        self, task: BaseTask, batch: Batch, call_cost: float, batch_masks: masks.BatchMasks | None, poison: bool
    ) -> packing.Packing | None:
        ids = batch.inputs["input_ids"]
        lengths, has_no_gaps = _extents(batch)
        distinct = distinct_tokens(batch) if self.shared_prefixes else None
        if distinct and lengths.sum() - len(distinct.places) < min(call_cost, lengths.sum() * _LEAST_SHARED):
            distinct = None
        computed = len(distinct.places) if distinct else lengths.sum()
        if len(lengths) < 2 or ids.numel() - computed <= call_cost * _PACKING_COST:
            return None
        kernel_masks = batch_masks if self.varlen_attention and has_no_gaps else None
        layout = packing.Packing.of(lengths, ids.shape[1], ids.device, call_cost, kernel_masks)
        read = _read(task, batch, lengths, distinct, poison) if self.sparse_last_layer else None
        return replace(layout, read=read, distinct=distinct.to(ids.device) if distinct else None)


@dataclass(frozen=True)
class _BoundModel:
    model: Any
    call: Callable[..., Any]
    batch_masks: masks.BatchMasks | None

    def __call__(self, **inputs: Any) -> Any:
        with self.batch_masks.active() if self.batch_masks else nullcontext():
            return self.call(**inputs)

    def generate(self, **inputs: Any) -> Any:
        return self.model.generate(**inputs)


def _on_targets(
    score: Callable[..., Any],
    model: Callable[..., Any],
    targets: target_head.Targets,
    transform: LogitTransform | None,
    /,
    **inputs: Any,
) -> Any:
    return score(model, inputs, targets, transform)


DESCRIPTIONS = {
    "length_sorted": "length-sorted micro-batches",
    "padding_free": "padding-free batches",
    "varlen_attention": "variable-length attention",
    "shared_prefixes": "a shared prompt computed once",
    "labelled_logits": "logits only for labelled tokens",
    "chunked_loss": "chunked loss",
    "sparse_last_layer": "the last layer only for tokens that the loss reads",
    "host_masks": "masks built without waiting for the GPU",
}


def install(model: HfModel, task: BaseTask, config: Config) -> FastPaths:
    """Before a strategy wraps the model. Returns the paths that are worth verifying on it."""
    trains = task.purpose == "train"
    compiles = config.train.compile and trains
    if compiles:
        for layer in stacked_layers(model):
            layer.compile(dynamic=True)
    if not config.train.fast_paths or config.collator or not task.labelled:
        return FastPaths()
    if not task.suits_fast_paths:
        # Nothing is known of how it calls the model, or of what it reads.
        return FastPaths(length_sorted=trains and not task.has_first_pass)
    layers = packing.layers_to_pack(model) if task.head.reads_text and not compiles else []
    if layers:
        packing.install(layers)
    on_gpu = config.device == "cuda"
    head = target_head.install(model) if task.head.is_lm_head and not task.has_decoder_labels else None
    has_flash = on_gpu and config.train.precision != "fp32" and torch.cuda.get_device_capability() >= (8, 0)
    return FastPaths(
        length_sorted=trains,
        padding_free=bool(layers),
        varlen_attention=bool(layers) and has_flash and not config.train.deterministic,
        shared_prefixes=bool(layers) and is_causal(model) and not (trains and uses_dropout(model)),
        labelled_logits=head is not None,
        chunked_loss=type(head) is nn.Linear,
        sparse_last_layer=trains and bool(layers) and last_layer.install(layers[-1]),
        host_masks=on_gpu and "attention_mask" in task.input_names,
    )


def distinct_tokens(batch: Batch) -> DistinctTokens | None:
    """Returns None unless some sequences share a prefix."""
    lengths, has_no_gaps = _extents(batch)
    if not has_no_gaps or set(batch.inputs) - {"input_ids", "attention_mask", "labels", FIRST_PASS}:
        return None  # With positions or images of their own, equal ids need not have equal states.
    distinct = DistinctTokens.of(batch.host["input_ids"].numpy(), lengths)
    return distinct if len(distinct.places) < lengths.sum() else None


def _read(
    task: BaseTask, batch: Batch, lengths: Ints, distinct: DistinctTokens | None, poison: bool
) -> last_layer.Selection | None:
    """The tokens with a target, or for a label of the whole row its first. Verification shows whether that is so."""
    ids = batch.inputs["input_ids"]
    labels = batch.host.get("labels")
    columns = np.broadcast_to(np.arange(ids.shape[1]), ids.shape)
    read = (
        target_head.targets_of(labels, task.predicts_next) != IGNORED
        if task.head.labels_per_token and labels is not None
        else columns == 0
    )
    places = np.flatnonzero(read[columns < lengths[:, None]])
    total = int(lengths.sum())
    if distinct:
        places = np.unique(distinct.copies.numpy()[places])
        total = len(distinct.places)
    if not len(places) or (len(places) > total * _MOST_SELECTED and not poison):
        return None
    return last_layer.Selection(to_device(places, ids.device), total, math.nan if poison else 0)


def _extents(batch: Batch) -> tuple[Ints, bool]:
    """Each row's length up to its last real token or target, and whether no token before that is masked."""
    real = batch.host["attention_mask"].numpy() != 0
    labels = batch.host.get("labels")
    needed = (
        real | (labels.numpy() != IGNORED)
        if labels is not None and labels.shape == real.shape and not labels.is_floating_point()
        else real
    )
    lengths = needed.shape[1] - np.argmax(needed[:, ::-1], axis=1)
    return lengths, bool(lengths.sum() == real.sum())
