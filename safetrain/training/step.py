"""One optimizer step."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from safetrain.findings import Finding, SafetrainError
from safetrain.findings.finding import MAX_EXAMPLES
from safetrain.models.randomness import seed_everything
from safetrain.strategies.base import Engine, Terms
from safetrain.tasks.batch import Batch
from safetrain.training.job import Job
from safetrain.training.optimizer import learning_rate


@dataclass(frozen=True)
class StepResult:
    """Over all ranks. `grad_norm` is from before clipping."""

    step: int
    loss: float
    grad_norm: float
    lr: float
    tokens: int


def run_step(job: Job, engine: Engine, step: int, before_update: Callable[[], None] = lambda: None) -> StepResult:
    job.group.pulse.enter(job.group.pulse.phase, step)
    batches = job.step_batches(step)
    names = list(batches[0].weights)
    own = [sum(batch.weights[name] for batch in batches) for name in names]
    exact = torch.float32 if engine.hardware.device.type == "mps" else torch.float64
    counts = engine.total(torch.tensor([*own, sum(batch.tokens for batch in batches)], dtype=exact))
    weights, tokens = counts[:-1].tolist(), int(counts[-1])
    lr = learning_rate(step, job.plan.steps, job.config)
    if not any(weights):
        return StepResult(step, 0.0, 0.0, lr, tokens)  # Momentum and decay would move the weights on no evidence.

    totals = dict(zip(names, counts.float(), strict=False))
    while True:
        loss = _accumulate(job, engine, step, batches, totals)
        if not math.isfinite(loss):
            raise _non_finite(job, step, f"the loss of step {step} is {loss}")
        before_update()
        norm = engine.update(lr)
        if math.isfinite(norm):
            return StepResult(step, loss, norm, lr, tokens)
        # Under fp16 an overflow lowers the loss scale. Skipping would lose these rows, so the step is run again.
        if (engine.loss_scale or 0) <= 1:
            raise _non_finite(job, step, f"the gradient of step {step} has the norm {norm}")


def _accumulate(job: Job, engine: Engine, step: int, batches: list[Batch], totals: Terms) -> float:
    """Forward and backward over this rank's micro-batches. Returns the loss of the whole step."""
    pulse = job.group.pulse

    def compute(model: Any, batch: Batch) -> Terms:
        terms = job.task.loss_terms(model, batch)
        if batch.indices is batches[-1].indices:
            pulse.milestone()  # A rank that never gets here is the one that the others wait for.
        return terms

    engine.set_training(True)
    shares = []
    for nth, batch in enumerate(batches):
        # Dropout depends on where a micro-batch stands in the run, and on nothing that ran before it.
        seed_everything(job.config.train.seed, step, job.group.world.rank, nth)
        shares.append(engine.accumulate(compute, batch, totals, last=nth == len(batches) - 1))
        pulse.tick()
    pulse.milestone()
    return float(engine.total(torch.stack(shares).sum()))


def _non_finite(job: Job, step: int, message: str) -> SafetrainError:
    rows, indices = job.splits["train"], np.sort(job.plan.rows(step))
    examples = tuple(rows.example(int(index), detail="is in that step") for index in indices[:MAX_EXAMPLES])
    fix = "train.precision=bf16" if job.config.train.precision == "fp16" else "lower train.lr, or look at the rows"
    why = "the update was not applied"
    return SafetrainError.of(Finding("non-finite-step", "error", message, fix, why, len(indices), (), examples))
