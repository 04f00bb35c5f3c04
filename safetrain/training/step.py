"""One optimizer step."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from safetrain.distributed.collectives import read
from safetrain.findings import Finding, SafetrainError
from safetrain.models.memory import is_out_of_memory, release_memory
from safetrain.models.randomness import seed_everything
from safetrain.strategies.base import Strategy, Terms, Totals
from safetrain.tasks.core.batch import Batch
from safetrain.training.first_pass import with_first_pass
from safetrain.training.job import Job
from safetrain.training.memory import PassTooLargeError, row_too_large
from safetrain.training.plan import Costs
from safetrain.training.prefetcher import Prefetcher
from safetrain.training.schedule import learning_rate

_ROWS_TO_NAME = 256


@dataclass(frozen=True)
class StepResult:
    """Over all ranks. `grad_norm` is from before clipping. A skipped step has no finite one."""

    step: int
    loss: float
    grad_norm: float
    lr: float
    tokens: int
    seconds: float = 0.0


class NonFiniteError(SafetrainError):
    """All ranks raise it together, and the weights are those of the step before."""


def run_step(
    job: Job,
    strategy: Strategy,
    step: int,
    prefetcher: Prefetcher | None = None,
    before_update: Callable[[], None] = lambda: None,
) -> StepResult:
    """Runs forward, backward and the update on all ranks, again if memory or the fp16 loss scale calls for it."""
    job.group.activity.enter(job.group.activity.phase, step)
    batches = prefetcher.batches(step) if prefetcher else job.step_batches(step)
    weights = {name: sum(batch.term_weights[name] for batch in batches) for name in batches[0].term_weights}
    sums = strategy.all_reduce_sum([*weights.values(), sum(batch.tokens for batch in batches)])
    lr = learning_rate(step, job.plan.steps, job.config.train)
    # A rank that has targets knows that the step has some, and need not wait for the device to say so.
    if not any(weights.values()):
        *step_weights, tokens = read(sums)
        if not any(step_weights):
            return StepResult(step, 0.0, 0.0, lr, int(tokens))  # Momentum and decay would move weights on no evidence.
    totals = dict(zip(weights, sums[:-1].masked_fill(sums[:-1] == 0, 1).float(), strict=True))

    statistics = [(each, each.clone()) for each in strategy.batch_norm_buffers]
    while True:
        outcome = _accumulate(job, strategy, step, batches, totals)
        # One read, so that the host waits for the device once.
        norm, tokens, loss, failures, failed_tokens = read(
            strategy.stack_on_device([strategy.gradient_norm(), sums[-1], *outcome])
        )
        if failures:
            strategy.recover()
            _shrink(job, step, int(failed_tokens / failures))
            batches = job.step_batches(step)
        else:
            before_update()
            norm = strategy.update(lr, norm)
            if math.isfinite(norm):
                return StepResult(step, loss, norm, lr, int(tokens))
        for statistic, before in statistics:
            statistic.copy_(before)
        # Under fp16 an overflow lowers the loss scale. Skipping would lose these rows, so the step is run again.
        if not failures and not (math.isfinite(loss) and strategy.may_retry_overflow):
            _skip_or_stop(job, strategy, step, loss)
            return StepResult(step, loss, norm, lr, int(tokens))


def idle_step(job: Job, strategy: Strategy) -> None:
    """A step of weight zero and rate zero."""
    strategy.set_training(False)
    filler = job.collate(job.splits["train"], job.shortest_row, (0, 0)).as_filler()
    strategy.accumulate(partial(_loss_terms, job), filler, dict.fromkeys(filler.term_weights, 1.0), last=True)
    strategy.update(0.0, 0.0)


def _loss_terms(job: Job, model: Any, batch: Batch) -> Terms:
    return job.task.loss_terms(job.fast.bind(job.task, model, batch, job.call_cost), batch)


def _accumulate(job: Job, strategy: Strategy, step: int, batches: list[Batch], totals: Totals) -> Tensor:
    """Runs forward and backward over this rank's micro-batches.

    Returns three sums over all ranks: the loss, the passes that did not fit in memory, and the tokens of those passes.
    """
    activity = job.group.activity
    world = job.group.world

    def compute_last(model: Any, batch: Batch) -> Terms:
        terms = _loss_terms(job, model, batch)
        activity.milestone()  # A rank that never gets here is the one that the others wait for.
        return terms

    strategy.set_training(True)
    if job.task.has_first_pass:
        batches = with_first_pass(job, strategy, step, batches)
    loss = torch.zeros((), device=strategy.hardware.device)
    too_large = 0
    position = activity.position
    for nth, batch in enumerate(batches):
        last = nth == len(batches) - 1
        compute = compute_last if last else partial(_loss_terms, job)
        # Dropout depends on where a micro-batch stands in the run, and on nothing that ran before it.
        seed_everything(job.config.train.seed, step, world.rank, nth)
        try:
            loss += strategy.accumulate(compute, batch, totals, last)
        except Exception as error:
            too_large = _tokens_to_retry(job, strategy, batch, error)
            break
        activity.tick()
    if too_large:
        release_memory()
        strategy.abandon_step()
    activity.reach(position + 2)  # Past the last forward and the last backward pass, even if it ran neither.
    return strategy.all_reduce_sum([loss, too_large > 0, too_large])


def _tokens_to_retry(job: Job, strategy: Strategy, batch: Batch, error: Exception) -> int:
    """Returns the tokens of a pass that ran out of memory. Raises if smaller passes cannot save the step."""
    if not is_out_of_memory(error):
        raise error
    tokens = job.costs("train").tokens(job.lengths["train"][batch.indices])
    if len(batch.indices) == 1:
        rows = job.splits["train"]
        raise row_too_large(job.config, strategy.hardware.device_count, rows, int(batch.indices[0]), tokens) from error
    if strategy.in_lockstep or not tokens:
        raise PassTooLargeError(tokens) from error  # The other ranks are inside this pass's collectives.
    return tokens


def _shrink(job: Job, step: int, too_large: int) -> None:
    job.token_budget = max(too_large // 2, 1)
    message = f"a micro-batch of {too_large:,} tokens did not fit in memory in step {step}"
    message += f", so the run goes on with train.micro_batch_tokens={job.token_budget}"
    job.tell([Finding("out-of-memory", "note", message, why="the step is run again, with the same rows and loss")])


def _skip_or_stop(job: Job, strategy: Strategy, step: int, loss: float) -> None:
    checks = job.config.checks
    rows = job.splits["train"]
    non_finite = [] if math.isfinite(loss) else _non_finite_rows(job, strategy, step)
    named = non_finite or np.sort(job.plan.rows(step)).tolist()
    detail = "has no finite loss" if non_finite else "is in that step"
    examples = tuple(rows.example(index, detail=detail) for index in named[:_ROWS_TO_NAME])
    message = (
        f"the gradient of step {step} is not finite" if math.isfinite(loss) else f"the loss of step {step} is {loss}"
    )
    finding = Finding("non-finite-step", "error", message, "", "the update was not applied", len(named), (), examples)
    if checks.non_finite == "skip" and len(job.skipped) < checks.max_skipped_steps:
        job.skipped.append(step)
        job.tell([replace(finding, severity="warning", message=f"{message}, and the step is skipped")])
    elif job.config.train.precision == "fp16":
        fix = "train.precision=bf16, or fp32"
        if (strategy.loss_scale or 0) > 1 and math.isfinite(loss):
            fix += f"; the DeepSpeed config keeps the loss scale from falling below {strategy.loss_scale:g}"
        raise NonFiniteError.of(replace(finding, code="fp16-overflow", fix=fix))
    elif checks.non_finite == "skip":
        fix = f"lower train.lr, or correct the rows; {len(job.skipped)} steps have been skipped already"
        raise NonFiniteError.of(replace(finding, fix=fix))
    else:
        raise NonFiniteError.of(
            replace(
                finding, fix="checks.non_finite=skip to go on without that step, or lower train.lr, or correct the rows"
            )
        )


def _non_finite_rows(job: Job, strategy: Strategy, step: int) -> list[int]:
    """The step's rows once more, each alone."""
    strategy.set_training(False)
    own: list[int] = []
    for batch in job.step_batches(step, Costs(1)):
        with torch.no_grad(), strategy.autocast():
            terms = _loss_terms(job, strategy.model, strategy.placed(batch))
        own += [] if all(term.isfinite() for term in terms.values()) else batch.indices.tolist()
        job.group.activity.tick()
    return sorted(index for each in job.group.exchange(own) for index in each)
