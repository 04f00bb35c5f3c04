"""Running a split through the model: each row once, whatever the number of ranks."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from safetrain.data.rows import Ints
from safetrain.models.memory import is_out_of_memory, release_memory
from safetrain.strategies.base import Strategy
from safetrain.tasks.core.base import EVALUATION_SEED, Outputs, Scored
from safetrain.tasks.core.batch import Batch
from safetrain.training.job import Job
from safetrain.training.memory import PassTooLargeError, row_too_large

# For each term of the loss, a value for each source.
Terms = dict[str, NDArray[np.float64]]
# For one term of the loss, each row's sum and weight, by the row's index.
RowTerms = dict[int, tuple[float, float]]
# Hears about how many rows are done.
Advance = Callable[[int], None] | None
# Is asked after each batch whether this rank wants to stop.
GiveUp = Callable[[], bool] | None


@dataclass(frozen=True)
class Losses:
    """The mean loss of the scored rows, and of those of each source."""

    whole: float
    by_source: list[float]
    by_row: dict[str, RowTerms]


class GivenUpError(Exception):
    """All ranks raise it together."""


def rows_to_score(job: Job, split: str) -> Ints:
    """`eval.max_rows` samples records, so that a question keeps all of its windows."""
    places = job.splits[split].places
    most = job.config.eval.max_rows
    records = np.unique(places)
    if most is None or most >= len(records) or (split == "test" and job.task.purpose == "train"):
        return np.arange(len(places))
    chosen = np.random.default_rng(job.config.data.split_seed).choice(records, most, replace=False)
    return np.flatnonzero(np.isin(places, chosen))


def infer(
    job: Job, strategy: Strategy, split: str, indices: Ints, advance: Advance = None, give_up: GiveUp = None
) -> tuple[Losses, Outputs]:
    """The loss, and each row's output in the rows' order."""
    starts = job.splits[split].member_starts
    sums: Terms = defaultdict(lambda: np.zeros(len(starts) - 1))
    weights: Terms = defaultdict(lambda: np.zeros(len(starts) - 1))
    outputs: dict[int, Any] = {}
    by_row: dict[str, RowTerms] = defaultdict(dict)
    strategy.set_training(False)
    stopping = False
    for batch, scored in _scored(job, strategy, split, job.own_batches(split, indices, EVALUATION_SEED)):
        job.group.activity.tick()
        source = starts.searchsorted(batch.indices.max(initial=0), side="right") - 1
        for name, term in scored.sums.items():
            sums[name][source] += float(term)
            weights[name][source] += batch.term_weights[name]
        for name, each in scored.row_sums.items():
            pairs = zip(each.tolist(), batch.row_weights[name].tolist(), strict=True)
            by_row[name].update(zip(batch.indices.tolist(), pairs, strict=False))
        outputs.update(zip(batch.indices.tolist(), scored.outputs, strict=False))
        if advance:
            advance(len(outputs) * job.group.world.size)
        if give_up:
            stopping = bool(strategy.all_reduce_max(give_up())[0] if job.in_lockstep else give_up())
        if stopping:
            break

    parts = job.group.gather((dict(sums), dict(weights), outputs, stopping, dict(by_row)))
    if any(part[3] for part in parts):
        raise GivenUpError
    whole, by_source = _losses([part[0] for part in parts], [part[1] for part in parts], len(starts) - 1)
    by_row = {name: {index: pair for part in parts for index, pair in part[4].get(name, {}).items()} for name in by_row}
    outputs = {index: output for part in parts for index, output in part[2].items()}
    return Losses(whole, by_source, by_row), {index: outputs[index] for index in sorted(outputs)}


def _losses(sums: list[Terms], weights: list[Terms], sources: int) -> tuple[float, list[float]]:
    """Takes each rank's sums and weights."""
    whole = 0.0
    by_source = np.zeros(sources)
    for name in sums[0]:
        total = np.sum([own[name] for own in sums], axis=0)
        weight = np.sum([own[name] for own in weights], axis=0)
        whole += float(total.sum() / (weight.sum() or 1))
        by_source += total / np.where(weight, weight, 1)
    return whole, by_source.tolist()


def run_largest_batch(job: Job, strategy: Strategy, split: str) -> None:
    """Has every rank score the batch of the split that needs the most memory."""
    parts = [part for own in job.assign_micro_batches(split, rows_to_score(job, split)) for part in own]
    largest = max(parts, key=lambda part: job.costs(split).tokens(job.lengths[split][part]))
    strategy.set_training(False)
    for _ in _scored(job, strategy, split, [job.collate(job.splits[split], largest, EVALUATION_SEED)]):
        job.group.activity.tick()


def _scored(job: Job, strategy: Strategy, split: str, batches: Iterable[Batch]) -> Iterator[tuple[Batch, Scored]]:
    """A batch that does not fit in memory is run in halves, and so is every later one that is as large."""
    too_large = math.inf
    for whole in batches:
        pending = [whole]
        while pending:
            batch = pending.pop()
            tokens = job.costs(split).tokens(job.lengths[split][batch.indices])
            scored = (
                _score(job, strategy, split, batch, tokens) if tokens < too_large or len(batch.indices) == 1 else None
            )
            if scored is not None:
                yield batch, scored
                continue
            if tokens < too_large:
                too_large = tokens
                release_memory()
            pending += [
                job.collate(job.splits[split], half, EVALUATION_SEED) for half in np.array_split(batch.indices, 2)
            ]


def _score(job: Job, strategy: Strategy, split: str, batch: Batch, tokens: int) -> Scored | None:
    """Returns None if memory ran out and smaller batches can be tried."""
    rows = job.splits[split]
    # Scores read tokens that the loss does not.
    paths = replace(job.fast, sparse_last_layer=False)
    try:
        with torch.no_grad(), strategy.autocast():
            placed = strategy.placed(batch)
            model = paths.bind(job.task, strategy.model, placed, job.call_cost)
            return job.task.score(model, placed, rows, job.in_lockstep)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        if len(batch.indices) == 1:
            devices = strategy.hardware.device_count
            raise row_too_large(job.config, devices, rows, int(batch.indices[0]), batch.tokens) from error
        if job.in_lockstep or not len(batch.indices):
            # The other ranks are inside this pass's collectives.
            raise PassTooLargeError(tokens) from error
    return None
