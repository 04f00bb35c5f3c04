"""The dry run before step 1."""

import time
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from safetrain.checks.behaviour.gradients import unused_parameters
from safetrain.checks.collator import findings_in_batch
from safetrain.checks.probing.failures import rows_that_fail
from safetrain.checks.probing.named_batch import NamedBatch
from safetrain.findings import Finding, SafetrainError
from safetrain.models.probing.prober import Prober
from safetrain.models.probing.watch import OverrunError
from safetrain.strategies.base import Strategy, batch_norms
from safetrain.training.job import Job
from safetrain.training.scoring_check import rehearse_scoring
from safetrain.training.step import run_step


def dry_run_without_weights(job: Job, prober: Prober) -> None:
    """This rank's first micro-batch of two steps, on the CPU and with no collective: an overrun here harms nothing.

    It catches indices that the model computes from several inputs, which no rule about one column can.
    """
    for step in dict.fromkeys([1, job.largest_step]):
        batch = job.step_batches(step)[0]
        inputs = NamedBatch(job.task.model_inputs(batch), ())
        result = prober.run(inputs.collated, inputs.positions)
        if isinstance(result.error, OverrunError) and len(batch.indices):
            violations = rows_that_fail(prober.copy, inputs, result)
            raise SafetrainError.of(*findings_in_batch(violations, job.splits["train"], batch.sequence_indices))


def dry_run_steps(job: Job, strategy: Strategy) -> tuple[list[Finding], float]:
    """Real steps, the largest evaluation batch, and the metrics of two rows. Also returns a token's seconds.

    The largest step comes second, when the optimizer's state is in memory too. The strategy cannot train afterwards.
    """
    unused: list[set[str]] = []
    # The run will meet these steps again, and say so then.
    skipped = list(job.skipped)
    tell = job.tell
    job.tell = lambda found: tell([each for each in found if each.code != "non-finite-step"])
    fast = job.fast
    for step, paths in ((1, fast), (job.largest_step, fast.without_chance_savings(job.task))):
        job.fast = paths
        started = time.perf_counter()
        result = run_step(job, strategy, step, before_update=lambda: unused.append(set(strategy.unused_parameters())))
    seconds_a_token = (time.perf_counter() - started) / max(result.tokens, 1)
    job.skipped = skipped
    job.tell = tell
    findings = [each for split in job.splits if split != "train" for each in rehearse_scoring(job, strategy, split)]
    job.fast = fast
    findings += unused_parameters(sorted(set.intersection(*unused)) if unused else [])
    return [*findings, *_batch_dependence(job, strategy), *_of_task(job, strategy)], seconds_a_token


def _of_task(job: Job, strategy: Strategy) -> list[Finding]:
    def run(inputs: Mapping[str, Tensor]) -> Any:
        with torch.no_grad(), strategy.autocast():
            return strategy.model(**{name: each.to(strategy.hardware.device) for name, each in inputs.items()})

    strategy.set_training(False)
    return job.task.check_model(run, job.splits["train"], strategy.hardware.half_dtype is not None)


def _batch_dependence(job: Job, strategy: Strategy) -> list[Finding]:
    parts = sum(map(len, job.assign_micro_batches("train", job.plan.rows(job.largest_step)))) * len(
        strategy.hardware.replicas
    )
    if parts == 1 or not any(not each.affine or each.weight.requires_grad for each in batch_norms(strategy.model)):
        return []
    message = f"BatchNorm statistics are computed for each micro-batch, and a step has {parts} of them"
    fix = "for statistics over the whole step, use nproc=1 and raise train.micro_batch_tokens"
    return [Finding("batch-dependent-loss", "warning", message, fix)]
