"""Scoring a split: each row once, whatever the number of ranks."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch

from safetrain.data.rows import Ints
from safetrain.strategies.base import Engine
from safetrain.training.job import Job

# No training step has the number 0. Every evaluation hides the same tokens, so scores compare across runs too.
_SEED = (0, 0)


def rows_to_score(job: Job, split: str) -> Ints:
    count, most = len(job.splits[split]), job.config.eval.max_rows
    if split != "validation" or most is None or most >= count:
        return np.arange(count)
    return np.sort(np.random.default_rng(job.config.data.split_seed).choice(count, most, replace=False))


def evaluate(job: Job, engine: Engine, split: str, indices: Ints) -> dict[str, float]:
    sums: dict[str, float] = defaultdict(float)
    weights: dict[str, int] = defaultdict(int)
    predictions: list[tuple[int, Any]] = []
    engine.model.eval()
    for batch in job.own_batches(split, indices, _SEED):
        with torch.no_grad(), engine.autocast():
            scored = job.task.score(engine.model, batch.to(engine.hardware.device), job.in_lockstep)
        job.group.pulse.tick()
        for name, term in scored.sums.items():
            sums[name] += float(term)
            weights[name] += batch.weights[name]
        predictions += zip(batch.indices.tolist(), scored.predictions, strict=False)

    parts = job.group.gather((dict(sums), dict(weights), predictions))
    loss = sum(sum(part[0][name] for part in parts) / max(sum(part[1][name] for part in parts), 1) for name in sums)
    by_row = dict(sorted(pair for part in parts for pair in part[2]))
    return {"loss": loss, **job.task.metrics(job.splits[split], by_row, loss)}
