"""The callback that shows a run to the monitor."""

import math
from collections.abc import Callable

import numpy as np

from safetrain.checks.monitor import RunMonitor, chance_loss
from safetrain.checks.waivers import waive
from safetrain.findings import Example, Finding
from safetrain.tasks.classification import Classification
from safetrain.tasks.core.several import SeveralSequences
from safetrain.training.callbacks import Callback, Run
from safetrain.training.job import Job
from safetrain.training.schedule import warmup_steps
from safetrain.training.scoring import Evaluation
from safetrain.training.step import StepResult


class Monitoring(Callback):
    def __init__(self, job: Job, is_sharded: bool, tell: Callable[[list[Finding]], None]) -> None:
        self._job = job
        self._tell = tell
        steps = job.plan.steps
        self._is_sharded = is_sharded
        self._said: set[str] = set()
        self._monitor = RunMonitor(steps, warmup_steps(steps, job.config.train), "train.lr", _chance(job))

    def on_step_end(self, run: Run, result: StepResult) -> None:
        def rows() -> list[Example]:
            return [self._job.splits["train"].example(index) for index in np.sort(self._job.plan.rows(result.step))]

        self._of_task(self._job.task.check_step(result.step, result.loss, self._job.config.train.precision != "fp32"))
        if result.loss or result.grad_norm:  # A step with no target has neither.
            model = None if self._is_sharded else run.model
            self._pass_on(self._monitor.after_step(result.step, result.loss, result.grad_norm, result.lr, rows, model))

    def on_evaluate(self, run: Run, evaluation: Evaluation) -> None:
        if evaluation.split != "validation":
            return
        predicted = []
        if isinstance(self._job.task, Classification) and len(_class_counts(self._job, "validation")) > 1:
            predicted = np.bincount([each.class_id for each in evaluation.outputs.values()], minlength=2).tolist()
        self._pass_on(self._monitor.after_validation(evaluation.metrics.get("loss"), predicted))
        self._of_task(self._job.task.check_scores(run.step, self._job.splits["validation"], evaluation.outputs))

    def _of_task(self, findings: list[Finding]) -> None:
        self._pass_on([each for each in findings if each.code not in self._said])
        self._said.update(each.code for each in findings)

    def _pass_on(self, findings: list[Finding]) -> None:
        if findings:
            self._tell([waive(each, self._job.config.checks) for each in findings])


def _class_counts(job: Job, split: str) -> list[int]:
    assert isinstance(job.task, Classification)
    return [count for count in job.task.class_sizes(job.splits[split]).tolist() if count]


def _chance(job: Job) -> float | None:
    """Known where the loss is a plain cross-entropy."""
    task = job.task
    if task.loss_settings or task.spec.custom_class or isinstance(task, SeveralSequences):
        return None
    if isinstance(task, Classification):
        return chance_loss(_class_counts(job, "train"))
    size = task.spec.vocab_size
    return math.log(size) if task.head.is_lm_head and size else None
