"""Cross-validation: each row is predicted by a model that has not been trained on it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from safetrain.commands.assessment.records import Record
from safetrain.commands.preflight.stages import Preflight, training_strategy
from safetrain.commands.reporting.progress import counting_rows
from safetrain.commands.session import Session
from safetrain.data.mixture import mixed
from safetrain.data.rows import Ints, Mask
from safetrain.distributed.heartbeat import TRAINING
from safetrain.findings import usage_error
from safetrain.findings.text import counted
from safetrain.models.memory import release_memory
from safetrain.models.parameter_patterns import plain_name
from safetrain.training.evaluation import infer
from safetrain.training.job import Job
from safetrain.training.optimizer import OptimizerFactory
from safetrain.training.prefetcher import Prefetcher
from safetrain.training.step import run_step

# Divided by the number of its inputs, this is the rate of a new last layer. An Adam step then moves a logit alike
# in narrow and wide models.
_LAST_LAYER_RATE = 3.0


def speed_up_last_layer(session: Session, preflight: Preflight) -> None:
    """At the rate of the rest, a new last layer has learnt little after a short run, and doubts right labels too."""
    given = session.given
    train = preflight.job.config.train
    if given.train.lr != "auto" or train.lr_scale or given.optimizer or train.optimizer != "adamw":
        return
    model = preflight.built.model
    layers = [(name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]
    heads = [
        each for each in layers if each[1].out_features == model.config.num_labels and each[1].weight.requires_grad
    ]
    if not heads or not preflight.has_new_weights:
        return
    name, layer = heads[-1]
    name = plain_name(f"{name}.").removesuffix(".")
    rate = max(_LAST_LAYER_RATE / layer.in_features, float(train.lr))
    preflight.make_optimizer = OptimizerFactory.of(
        {}, train.model_copy(update={"lr_scale": {name: rate / float(train.lr)}})
    )
    session.reporter.summarise([("last layer", f"lr {rate:.2g} for {name}; train.lr or train.lr_scale turns that off")])


def assign_folds(job: Job, records: Mapping[str, Sequence[Record]]) -> dict[str, Ints]:
    """Returns each encoded row's fold. A group has one in all splits, and each class is spread evenly."""
    count = job.config.audit.folds
    groups = {split: [record.group for record in own] for split, own in records.items()}
    # Training rows come first, so that their groups are dealt evenly by themselves.
    strata: dict[str, tuple[bool, str]] = {}
    for split, own in records.items():
        for group, record in zip(groups[split], own, strict=True):
            strata.setdefault(group, (split != "train", str(record.cells.get("label"))))
    distinct = len(set(groups["train"]))
    if distinct < count:
        fix = f"audit.folds={distinct}" if distinct > 1 else "give it more rows"
        raise usage_error(f"{counted(distinct, 'distinct training row')} cannot make {count} folds", fix)
    shuffled = np.random.default_rng(job.config.data.split_seed).permutation(list(strata)).tolist()
    fold_of = {group: at % count for at, group in enumerate(sorted(shuffled, key=strata.__getitem__))}
    return {
        split: np.repeat([fold_of[group] for group in groups[split]], [len(record.indices) for record in own])
        for split, own in records.items()
    }


def without_fold(job: Job, is_held_out: Mask) -> Job:
    """A source of a mixture whose rows are all held out has no part in that fold's training."""
    rows = job.splits["train"]
    if not rows.members:
        return replace(job, splits={"train": rows.select(~is_held_out)}, skipped=[])
    masks = np.split(~is_held_out, rows.member_starts[1:-1])
    kept = {name: own.select(mask) for (name, own), mask in zip(rows.members.items(), masks, strict=True) if mask.any()}
    weights = [weight for weight, mask in zip(job.config.data.weights or (), masks, strict=False) if mask.any()]
    config = job.config.updated({"data.weights": weights or None})
    return replace(job, config=config, splits={"train": mixed(kept)}, skipped=[])


def predict_fold(
    session: Session, preflight: Preflight, folds: Mapping[str, Ints], fold: int
) -> dict[str, Mapping[int, Any]]:
    """Trains a model without the fold, and returns its outputs for the fold's rows of each split."""
    whole = preflight.job
    whole.group.activity.enter(TRAINING)
    strategy = preflight.new_strategy() if fold else training_strategy(session, preflight, tuple)
    job = without_fold(whole, folds["train"] == fold)
    prefetcher = Prefetcher(job, preflight.hardware.device)
    terminal = session.reporter.terminal if session.world.is_main else None
    with counting_rows(terminal, job.plan.steps, "step") as advance:
        for step in range(1, job.plan.steps + 1):
            loss = run_step(job, strategy, step, prefetcher).loss
            if advance:
                advance(step)
    whole.group.activity.enter("evaluation")
    held = {split: np.flatnonzero(own == fold) for split, own in folds.items()}
    outputs = {split: infer(whole, strategy, split, own)[1] for split, own in held.items() if len(own)}
    strategy.close()
    del strategy
    release_memory()
    session.reporter.say(f"fold {fold + 1}/{job.config.audit.folds}  last training loss {loss:.4f}")
    return outputs
