"""The training loop."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass, replace

from safetrain.distributed.heartbeat import TRAINING
from safetrain.distributed.signals import StopRequest
from safetrain.findings import SafetrainError
from safetrain.strategies.base import Strategy
from safetrain.training.best import Best
from safetrain.training.callbacks import Callbacks, Evaluation
from safetrain.training.checkpoint.manager import CheckpointManager
from safetrain.training.evaluation import GivenUpError, GiveUp, infer, metrics_of, rows_to_score
from safetrain.training.job import Job
from safetrain.training.prefetcher import Prefetcher
from safetrain.training.step import NonFiniteError, StepResult, run_step


class Paused(Exception):
    """All ranks raise it together, once `step` is saved. With no signal's `number`, time has run out."""

    def __init__(self, step: int, number: int) -> None:
        super().__init__(step, number)
        self.step = step
        self.number = number


@dataclass
class Loop:
    """`deadline` is on the clock of time.monotonic."""

    job: Job
    strategy: Strategy
    callbacks: Callbacks
    checkpoints: CheckpointManager
    best: Best
    stop: StopRequest
    deadline: float = math.inf
    _step_seconds: float = 0.0

    def fit(self, step: int = 0, was_last: bool = False) -> tuple[int, bool]:
        """Goes on after `step`. Returns the last step, and whether that has been validated already.

        A checkpoint comes before its step's validation. `was_last` says that a shorter plan ended at `step`.
        """
        job = self.job
        run = self.callbacks.run
        every = job.config.eval.every
        interval = job.plan.steps_per_epoch if every == "epoch" else every
        prefetcher = Prefetcher(job, self.strategy.hardware.device)
        self.stop.deferred = job.config.checkpoint.keep > 0
        self.callbacks.each(lambda callback: callback.on_train_begin(run))
        run.stop_requested = bool(self.strategy.largest(run.stop_requested)[0])
        is_validated = False
        clock = time.perf_counter()
        while step < job.plan.steps and not run.stop_requested:
            if step and (step % interval == 0 or was_last):
                self._validate_or_pause(step)
                run.stop_requested = bool(self.strategy.largest(run.stop_requested)[0])
                if self.best.is_out_of_patience(job) or run.stop_requested:
                    is_validated = True
                    break
                clock = time.perf_counter()
                was_last = False
            step += 1
            result = self._step(step, prefetcher)
            self._step_seconds = time.perf_counter() - clock
            clock += self._step_seconds
            self._announce(replace(result, seconds=self._step_seconds))
            if self._save_or_pause(step):
                clock = time.perf_counter()
        self.checkpoints.save(self.strategy, step, self.best)
        self.stop.deferred = False
        number = int(self.strategy.largest(self.stop.number)[0])
        if number:
            raise Paused(step, number)
        return step, is_validated

    def validate(self, step: int, give_up: GiveUp = None) -> None:
        if "validation" in self.job.splits:
            self.best.judge(self.job, self.strategy, step, self.score(step, "validation", give_up))

    def score(self, step: int, split: str, give_up: GiveUp = None) -> dict[str, float]:
        job = self.job
        run = self.callbacks.run
        run.step = step
        job.group.activity.enter("evaluation", step)
        self.callbacks.each(lambda callback: callback.on_evaluate_begin(run, split))
        loss, outputs = infer(job, self.strategy, split, rows_to_score(job, split), None, give_up)
        evaluation = Evaluation(split, metrics_of(job, split, loss, outputs), outputs)
        self.callbacks.each(lambda callback: callback.on_evaluate(run, evaluation))
        return evaluation.metrics

    def _announce(self, result: StepResult) -> None:
        run = self.callbacks.run
        run.step = result.step
        self.callbacks.each(lambda callback: callback.on_step_end(run, result))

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
        run = self.callbacks.run
        wishes = (self.stop.number, is_late, self.checkpoints.is_due(step), run.stop_requested)
        number, late, due, stop_requested = self.strategy.largest(*wishes)
        run.stop_requested = bool(stop_requested)
        if not (number or late or due):
            return False
        self.checkpoints.save(self.strategy, step, self.best)
        # The save has been timed now, and may leave far more time than was guessed.
        if number or (late and self.strategy.largest(self._is_late(step))[0]):
            raise Paused(step, int(number))
        return True

    def _is_late(self, step: int) -> bool:
        return time.monotonic() + 2 * (self._step_seconds + self.checkpoints.seconds_to_reserve(step)) > self.deadline
