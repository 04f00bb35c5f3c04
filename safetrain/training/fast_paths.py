"""Ways to do less work for the same gradient, and calling a model with those that are on."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from safetrain.config.schema import Config
from safetrain.data.rows import Ints
from safetrain.models.hub import HfModel
from safetrain.models.layers import stacked_layers
from safetrain.tasks.base import Task
from safetrain.tasks.batch import IGNORED, Batch
from safetrain.training import last_layer, packing, target_head

# Packing has a cost of its own, which is this share of a call's.
_PACKING_COST = 1 / 8
# Above this share of the tokens, picking them costs more than it saves.
_MOST_READ = 2 / 3


@dataclass(frozen=True)
class FastPaths:
    by_length: bool = False
    padding_free: bool = False
    one_kernel: bool = False
    targets_only: bool = False
    in_chunks: bool = False
    scored_only: bool = False

    def loss_terms(
        self, task: Task, model: Callable[..., Any], batch: Batch, call_cost: float, on_trial: bool = False
    ) -> dict[str, Tensor]:
        if self.padding_free:
            (lengths, whole), ids = _extents(batch), batch.inputs["input_ids"]
            if len(lengths) > 1 and ids.numel() - lengths.sum() > call_cost * _PACKING_COST:
                layout = packing.Packing.of(lengths, ids.shape[1], ids.device, call_cost, self.one_kernel and whole)
                layout = replace(layout, read=_read(task, batch, lengths, on_trial)) if self.scored_only else layout
                model = partial(model, **{packing.KEYWORD: layout})
        if not self.targets_only:
            return task.loss_terms(model, batch)

        def on_targets(**inputs: Any) -> Any:
            labels = batch.host["labels"]
            return SimpleNamespace(
                loss=target_head.mean_loss(model, inputs, labels, task.predicts_next, self.in_chunks)
            )

        return task.loss_terms(on_targets, batch)


DESCRIPTIONS = {
    "by_length": "steps cut by length",
    "padding_free": "padding-free batches",
    "one_kernel": "variable-length attention",
    "targets_only": "the head on targets only",
    "in_chunks": "the loss in chunks",
    "scored_only": "the last layer on scored tokens only",
}


def install(model: HfModel, task: Task, config: Config) -> FastPaths:
    """Before an engine wraps the model. Returns the paths that are worth a trial on it."""
    if config.train.compile:
        for layer in stacked_layers(model):
            layer.compile(dynamic=True)
    if not config.train.fast_paths or config.collator:
        return FastPaths()
    layers = packing.layers_to_pack(model) if task.head.reads_text and not config.train.compile else []
    if layers:
        packing.install(layers)
    has_head = task.head.writes_words and not task.has_targets and target_head.install(model)
    on_gpu = config.device == "cuda" and config.train.precision != "fp32" and not config.train.deterministic
    has_maps = bool(layers) and last_layer.install(layers[-1])
    return FastPaths(True, bool(layers), bool(layers) and on_gpu, has_head, has_head, has_maps)


def _read(task: Task, batch: Batch, lengths: Ints, on_trial: bool) -> last_layer.Read | None:
    """The tokens with a target, or for a label of the whole row its first. The trial shows whether that is so."""
    ids, labels = batch.inputs["input_ids"], batch.host.get("labels")
    columns = np.broadcast_to(np.arange(ids.shape[1]), ids.shape)
    read = (
        target_head.targets_of(labels, task.predicts_next) != IGNORED
        if task.head.labels_per_token and labels is not None
        else columns == 0
    )
    places, total = np.flatnonzero(read[columns < lengths[:, None]]), int(lengths.sum())
    if not len(places) or (len(places) > total * _MOST_READ and not on_trial):
        return None
    return last_layer.Read(
        torch.from_numpy(places).to(ids.device, non_blocking=True), total, math.nan if on_trial else 0
    )


def _extents(batch: Batch) -> tuple[Ints, bool]:
    """Each row's length up to its last real token or target, and whether no token before that is masked."""
    real, labels = batch.host["attention_mask"].numpy() != 0, batch.host.get("labels")
    needed = (
        real | (labels.numpy() != IGNORED)
        if labels is not None and labels.shape == real.shape and not labels.is_floating_point()
        else real
    )
    lengths = needed.shape[1] - np.argmax(needed[:, ::-1], axis=1)
    return lengths, bool(lengths.sum() == real.sum())
