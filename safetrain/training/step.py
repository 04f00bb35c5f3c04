"""One optimizer step."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from safetrain.findings import Finding, SafetrainError
from safetrain.models.randomness import seed_everything
from safetrain.strategies.base import Engine, Terms, Totals
from safetrain.tasks.batch import Batch
from safetrain.training.feed import Feed
from safetrain.training.job import Job
from safetrain.training.memory import is_out_of_memory, release_memory, row_too_large
from safetrain.training.optimizer import learning_rate
from safetrain.training.plan import Costs

_ROWS_TO_NAME = 256


@dataclass(frozen=True)
class StepResult:
    """Over all ranks. `grad_norm` is from before clipping. A skipped step has no finite one."""

    step: int
    loss: float
    grad_norm: float
    lr: float
    tokens: int


class NonFiniteError(SafetrainError):
    """All ranks raise it together, and the weights are those of the step before."""


def run_step(
    job: Job, engine: Engine, step: int, feed: Feed | None = None, before_update: Callable[[], None] = lambda: None
) -> StepResult:
    job.group.pulse.enter(job.group.pulse.phase, step)
    batches = feed.batches(step) if feed else job.step_batches(step)
    names = list(batches[0].weights)
    own = [sum(batch.weights[name] for batch in batches) for name in names]
    *weights, tokens = engine.total(
        torch.tensor([*own, sum(batch.tokens for batch in batches)], dtype=torch.float64)
    ).tolist()
    result = StepResult(step, 0.0, 0.0, learning_rate(step, job.plan.steps, job.config), int(tokens))
    if not any(weights):
        return result  # Momentum and decay would move the weights on no evidence.

    statistics = [(each, each.clone()) for each in engine.statistics]
    while True:
        loss, too_large = _accumulate(job, engine, step, batches, dict(zip(names, weights, strict=True)))
        if too_large:
            engine.discard()
            _shrink(job, step, too_large)
            batches = job.step_batches(step)
        else:
            before_update()
            norm = engine.update(result.lr)
            if math.isfinite(norm):
                return replace(result, loss=loss, grad_norm=norm)
        for statistic, before in statistics:
            statistic.copy_(before)
        # Under fp16 an overflow lowers the loss scale. Skipping would lose these rows, so the step is run again.
        if not too_large and not (math.isfinite(loss) and (engine.loss_scale or 0) > 1):
            _skip_or_stop(job, engine, step, loss)
            return replace(result, loss=loss, grad_norm=norm)


def idle_step(job: Job, engine: Engine) -> None:
    """A step of weight zero and rate zero."""
    engine.set_training(False)
    shortest = job.lengths["train"].sum(axis=1).argmin(keepdims=True)
    filler = job.collate(job.splits["train"], shortest, (0, 0)).as_filler()
    engine.accumulate(job.task.loss_terms, filler, dict.fromkeys(filler.weights, 1.0), last=True)
    engine.exchange()
    engine.update(0.0)


def _accumulate(job: Job, engine: Engine, step: int, batches: list[Batch], totals: Totals) -> tuple[float, int]:
    """Forward and backward over this rank's micro-batches.

    Returns the loss of the whole step, and the tokens of the smallest pass that did not fit in memory on any rank.
    """
    pulse, world, lengths = job.group.pulse, job.group.world, job.lengths["train"]

    def compute(model: Any, batch: Batch) -> Terms:
        terms = job.fast.loss_terms(job.task, model, batch, job.call_cost)
        if batch.indices is batches[-1].indices:
            pulse.milestone()  # A rank that never gets here is the one that the others wait for.
        return terms

    engine.set_training(True)
    shares, too_large = [torch.zeros((), device=engine.hardware.device)], [0] * world.size
    for nth, batch in enumerate(batches):
        # Dropout depends on where a micro-batch stands in the run, and on nothing that ran before it.
        seed_everything(job.config.train.seed, step, world.rank, nth)
        try:
            shares.append(engine.accumulate(compute, batch, totals, last=nth == len(batches) - 1))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            tokens = job.costs("train").tokens(lengths[batch.indices])
            if len(batch.indices) == 1:
                raise row_too_large(job.config, job.splits["train"], int(batch.indices[0]), tokens) from error
            if engine.in_lockstep or not tokens:
                raise  # The other ranks are inside this pass's collectives.
            too_large[world.rank] = tokens
            break
        pulse.tick()
    if any(too_large):
        release_memory()
    pulse.milestone()
    engine.exchange()
    own = torch.stack(shares).sum()
    loss, *too_large = engine.total(torch.cat([own[None], own.new_tensor(too_large)])).tolist()
    return loss, int(min(filter(None, too_large), default=0))


def _shrink(job: Job, step: int, too_large: int) -> None:
    job.token_budget = max(too_large // 2, 1)
    message = (
        f"a pass of {too_large:,} tokens did not fit in memory in step {step}, so passes now take {job.token_budget:,}"
    )
    job.tell([Finding("out-of-memory", "note", message, why="the step is run again, with the same rows and loss")])


def _skip_or_stop(job: Job, engine: Engine, step: int, loss: float) -> None:
    checks, rows = job.config.checks, job.splits["train"]
    guilty = [] if math.isfinite(loss) else _non_finite_rows(job, engine, step)
    named = guilty or np.sort(job.plan.rows(step)).tolist()
    detail = "has no finite loss" if guilty else "is in that step"
    examples = tuple(rows.example(index, detail=detail) for index in named[:_ROWS_TO_NAME])
    message = (
        f"the gradient of step {step} is not finite" if math.isfinite(loss) else f"the loss of step {step} is {loss}"
    )
    finding = Finding("non-finite-step", "error", message, "", "the update was not applied", len(named), (), examples)
    if checks.non_finite == "skip" and len(job.skipped) < checks.max_skipped_steps:
        job.skipped.append(step)
        job.tell([replace(finding, severity="warning", message=f"{message}, and the step is skipped")])
    elif job.config.train.precision == "fp16":
        raise NonFiniteError.of(replace(finding, code="fp16-overflow", fix="train.precision=bf16, or fp32"))
    elif checks.non_finite == "skip":
        fix = f"lower train.lr, or correct the rows; {len(job.skipped)} steps have been skipped already"
        raise NonFiniteError.of(replace(finding, fix=fix))
    else:
        raise NonFiniteError.of(
            replace(
                finding, fix="checks.non_finite=skip to go on without that step, or lower train.lr, or correct the rows"
            )
        )


def _non_finite_rows(job: Job, engine: Engine, step: int) -> list[int]:
    """The step's rows once more, each alone."""
    engine.set_training(False)
    own: list[int] = []
    for batch in job.step_batches(step, Costs(1)):
        with torch.no_grad(), engine.autocast():
            terms = job.task.loss_terms(engine.model, engine.placed(batch))
        own += [] if all(term.isfinite() for term in terms.values()) else batch.indices.tolist()
        job.group.pulse.tick()
    return sorted(index for each in job.group.exchange(own) for index in each)
