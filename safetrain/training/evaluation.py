"""Running a split through the model: each row once, whatever the number of ranks."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from safetrain.data.rows import Ints
from safetrain.findings.text import describe_error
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


class InferenceError(Exception):
    """All ranks raise it together, after one of them has failed."""


def rows_to_score(job: Job, split: str) -> Ints:
    """`eval.max_rows` samples records, so that a question keeps all of its windows."""
    places = job.splits[split].places
    most = job.config.eval.max_rows
    records = np.unique(places)
    if most is None or most >= len(records) or (split == "test" and job.task.purpose == "train"):
        return np.arange(len(places))
    chosen = np.random.default_rng(job.config.data.split_seed).choice(records, most, replace=False)
    return np.flatnonzero(np.isin(places, chosen))


@dataclass
class _Part:
    """What one rank has found. `problem` describes the error that stopped it."""

    sums: Terms = field(default_factory=dict)
    weights: Terms = field(default_factory=dict)
    by_row: dict[str, RowTerms] = field(default_factory=dict)
    outputs: dict[int, Any] = field(default_factory=dict)
    has_given_up: bool = False
    problem: str = ""

    def add(self, batch: Batch, scored: Scored, starts: Ints) -> None:
        """`starts` has the index of each source's first row."""
        source = starts.searchsorted(batch.indices.max(initial=0), side="right") - 1
        indices = batch.indices.tolist()
        for name, term in scored.sums.items():
            self.sums.setdefault(name, np.zeros(len(starts) - 1))[source] += float(term)
            self.weights.setdefault(name, np.zeros(len(starts) - 1))[source] += batch.term_weights[name]
        for name, each in scored.row_sums.items():
            pairs = zip(each.tolist(), batch.row_weights[name].tolist(), strict=True)
            self.by_row.setdefault(name, {}).update(zip(indices, pairs, strict=False))
        self.outputs.update(zip(indices, scored.outputs, strict=False))


def infer(
    job: Job,
    strategy: Strategy,
    split: str,
    indices: Ints,
    advance: Advance = None,
    give_up: GiveUp = None,
    may_fail: bool = False,
) -> tuple[Losses, Outputs]:
    """The loss, and each row's output in the rows' order.

    With `may_fail`, an error on any rank becomes an InferenceError on all. Ranks in lockstep cannot do that.
    """
    starts = job.splits[split].member_starts
    own = _Part()
    strategy.set_training(False)
    try:
        for batch, scored in _scored(job, strategy, split, job.own_batches(split, indices, EVALUATION_SEED)):
            job.group.activity.tick()
            own.add(batch, scored, starts)
            if advance:
                advance(len(own.outputs) * job.group.world.size)
            if give_up and (strategy.all_reduce_max(give_up())[0] if job.in_lockstep else give_up()):
                own.has_given_up = True
                break
    except Exception as error:
        if not may_fail or (job.in_lockstep and job.group.world.size > 1):
            raise
        own.problem = describe_error(error)

    parts: list[_Part] = job.group.gather(own)
    for problem in filter(None, (part.problem for part in parts)):
        raise InferenceError(problem)
    if any(part.has_given_up for part in parts):
        raise GivenUpError
    outputs = {index: output for part in parts for index, output in part.outputs.items()}
    return _losses(parts, len(starts) - 1), {index: outputs[index] for index in sorted(outputs)}


def _losses(parts: list[_Part], sources: int) -> Losses:
    whole = 0.0
    by_source = np.zeros(sources)
    for name in parts[0].sums:
        total = np.sum([part.sums[name] for part in parts], axis=0)
        weight = np.sum([part.weights[name] for part in parts], axis=0)
        whole += float(total.sum() / (weight.sum() or 1))
        by_source += total / np.where(weight, weight, 1)
    by_row: dict[str, RowTerms] = defaultdict(dict)
    for name, rows in (term for part in parts for term in part.by_row.items()):
        by_row[name] |= rows
    return Losses(whole, by_source.tolist(), dict(by_row))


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
