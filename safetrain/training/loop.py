"""The training loop."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from safetrain.distributed.heartbeat import TRAINING
from safetrain.distributed.signals import StopRequest
from safetrain.findings import SafetrainError
from safetrain.strategies.base import Strategy
from safetrain.tasks.core.base import Outputs
from safetrain.training.best import Best
from safetrain.training.checkpoint.manager import CheckpointManager
from safetrain.training.evaluation import GivenUpError, GiveUp, infer, metrics_of, rows_to_score
from safetrain.training.job import Job
from safetrain.training.prefetcher import Prefetcher
from safetrain.training.step import NonFiniteError, StepResult, run_step


class Observer(Protocol):
    def stepped(self, result: StepResult, seconds: float) -> None: ...

    def evaluating(self, split: str) -> None: ...

    def evaluated(self, step: int, split: str, metrics: dict[str, float], outputs: Outputs) -> None: ...


class Paused(Exception):
    """All ranks raise it together, once `step` is saved. With no signal's `number`, time has run out."""

    def __init__(self, step: int, number: int) -> None:
        super().__init__(step, number)
        self.step, self.number = step, number


@dataclass
class Loop:
    """`deadline` is on the clock of time.monotonic."""

    job: Job
    strategy: Strategy
    observer: Observer
    checkpoints: CheckpointManager
    best: Best
    stop: StopRequest
    deadline: float = math.inf
    _step_seconds: float = 0.0

    def fit(self, step: int = 0, was_last: bool = False) -> int:
        """Go on after `step`, and return the last one. The planned last one is left for the caller to score.

        A checkpoint comes before its step's validation. `was_last` says that a shorter plan ended at `step`.
        """
        job, plan, every = self.job, self.job.plan, self.job.config.eval.every
        interval, prefetcher = (
            plan.steps_per_epoch if every == "epoch" else every,
            Prefetcher(job, self.strategy.hardware.device),
        )
        self.stop.deferred, clock = job.config.checkpoint.keep > 0, time.perf_counter()
        while step < plan.steps:
            if step and (step % interval == 0 or was_last):
                self._validate_or_pause(step)
                if self.best.is_out_of_patience(job):
                    break
                clock, was_last = time.perf_counter(), False
            step += 1
            result = self._step(step, prefetcher)
            started, clock = clock, time.perf_counter()
            self._step_seconds = clock - started
            self.observer.stepped(result, self._step_seconds)
            if self._save_or_pause(step):
                clock = time.perf_counter()
        self.checkpoints.save(self.strategy, step, self.best)
        self.stop.deferred = False
        if number := int(self.strategy.largest(self.stop.number)[0]):
            raise Paused(step, number)
        return step

    def validate(self, step: int, give_up: GiveUp = None) -> None:
        if "validation" in self.job.splits:
            self.best.judge(self.job, self.strategy, step, self.score(step, "validation", give_up))

    def score(self, step: int, split: str, give_up: GiveUp = None) -> dict[str, float]:
        job = self.job
        job.group.activity.enter("evaluation", step)
        self.observer.evaluating(split)
        loss, outputs = infer(job, self.strategy, split, rows_to_score(job, split), None, give_up)
        self.observer.evaluated(step, split, metrics := metrics_of(job, split, loss, outputs), outputs)
        return metrics

    def _step(self, step: int, prefetcher: Prefetcher) -> StepResult:
        self.job.group.activity.enter(TRAINING)
        try:
            return run_step(self.job, self.strategy, step, prefetcher)
        except NonFiniteError:
            with suppress(SafetrainError):  # Unless the weights themselves have overflowed.
                self.checkpoints.save(self.strategy, step - 1, self.best)
            self.job.group.activity.enter(TRAINING, step)
            raise

    def _validate_or_pause(self, step: int) -> None:
        while True:
            try:
                return self.validate(step, lambda: bool(self.stop.number) or self._is_late(step))
            except GivenUpError:
                self._save_or_pause(step)

    def _save_or_pause(self, step: int) -> bool:
        """Whether a checkpoint was written. What any rank wants, all do."""
        is_late = self._is_late(step) and step < self.job.plan.steps
        number, late, due = self.strategy.largest(self.stop.number, is_late, self.checkpoints.is_due(step))
        if not (number or late or due):
            return False
        self.checkpoints.save(self.strategy, step, self.best)
        # The save has been timed now, and may leave far more time than was guessed.
        if number or (late and self.strategy.largest(self._is_late(step))[0]):
            raise Paused(step, int(number))
        return True

    def _is_late(self, step: int) -> bool:
        return time.monotonic() + 2 * (self._step_seconds + self.checkpoints.seconds_to_reserve(step)) > self.deadline
