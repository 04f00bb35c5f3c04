"""Running a split through the model: each row once, whatever the number of ranks."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from safetrain.data.rows import Ints
from safetrain.strategies.base import Engine
from safetrain.tasks.base import Outputs
from safetrain.training.job import Job

# No training step has the number 0. Every evaluation hides the same tokens, so scores compare across runs too.
_SEED = (0, 0)

# Hears about how many rows are done.
Advance = Callable[[int], None] | None


def rows_to_score(job: Job, split: str) -> Ints:
    """`eval.max_rows` samples records, so that a question keeps all of its windows."""
    places, most = job.splits[split].places, job.config.eval.max_rows
    records = np.unique(places)
    if most is None or most >= len(records) or (split == "test" and job.task.purpose == "train"):
        return np.arange(len(places))
    chosen = np.random.default_rng(job.config.data.split_seed).choice(records, most, replace=False)
    return np.flatnonzero(np.isin(places, chosen))


def evaluate(job: Job, engine: Engine, split: str, indices: Ints, advance: Advance = None) -> dict[str, float]:
    loss, outputs = infer(job, engine, split, indices, advance)
    return {"loss": loss, **job.task.metrics(job.splits[split], outputs, loss)}


def infer(job: Job, engine: Engine, split: str, indices: Ints, advance: Advance = None) -> tuple[float, Outputs]:
    """The loss, and each row's output in the rows' order."""
    sums: dict[str, float] = defaultdict(float)
    weights: dict[str, float] = defaultdict(float)
    outputs: dict[int, Any] = {}
    engine.set_training(False)
    for batch in job.own_batches(split, indices, _SEED):
        with torch.no_grad(), engine.autocast():
            scored = job.task.score(engine.model, engine.placed(batch), job.splits[split], job.in_lockstep)
        job.group.pulse.tick()
        for name, term in scored.sums.items():
            sums[name] += float(term)
            weights[name] += batch.weights[name]
        outputs.update(zip(batch.indices.tolist(), scored.outputs, strict=False))
        if advance:
            advance(len(outputs) * job.group.world.size)

    parts = job.group.gather((dict(sums), dict(weights), outputs))
    loss = sum(sum(part[0][name] for part in parts) / (sum(part[1][name] for part in parts) or 1) for name in sums)
    outputs = {index: output for part in parts for index, output in part[2].items()}
    return loss, {index: outputs[index] for index in sorted(outputs)}
