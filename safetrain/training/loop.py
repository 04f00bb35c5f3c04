"""The training loop."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace

from safetrain.distributed.heartbeat import TRAINING
from safetrain.distributed.signals import StopRequest
from safetrain.findings import SafetrainError
from safetrain.strategies.base import Strategy
from safetrain.training.best import Best
from safetrain.training.callbacks import Callbacks, TrainableParameters
from safetrain.training.checkpoint.manager import CheckpointManager
from safetrain.training.evaluation import GivenUpError, GiveUp, rows_to_score
from safetrain.training.job import Job
from safetrain.training.prefetcher import Prefetcher
from safetrain.training.scoring import Evaluation, evaluate, tell_failures
from safetrain.training.step import NonFiniteError, StepResult, run_step


class Paused(Exception):
    """All ranks raise it together, once `step` is saved. `signum` is 0 if time has run out."""

    def __init__(self, step: int, signum: int) -> None:
        super().__init__(step, signum)
        self.step = step
        self.signum = signum


@dataclass
class Loop:
    """Runs the steps, validations and checkpoints of a job. `deadline` is on the clock of time.monotonic."""

    job: Job
    strategy: Strategy
    callbacks: Callbacks
    checkpoints: CheckpointManager
    best: Best
    stop: StopRequest
    deadline: float = math.inf
    # The last evaluation of each split, and its step.
    latest: dict[str, tuple[int, Evaluation]] = field(default_factory=dict)
    _step_seconds: float = 0.0

    def fit(self, step: int = 0, was_last: bool = False) -> tuple[int, bool]:
        """Trains from `step + 1`. Returns the last step, and whether that has been validated already.

        A checkpoint comes before its step's validation. `was_last` says that the resumed run had finished at `step`.
        """
        job = self.job
        run = self.callbacks.run
        every = job.config.eval.every
        interval = job.plan.steps_per_epoch if every == "epoch" else every
        prefetcher = Prefetcher(job, self.strategy.hardware.device)
        trainable = TrainableParameters(self.strategy.model)
        self.stop.deferred = job.config.writes_checkpoints
        self.callbacks.each(lambda callback: callback.on_train_begin(run))
        self._share_stop_request()
        is_validated = False
        clock = time.perf_counter()
        while step < job.plan.steps and not run.stop_requested:
            if step and (step % interval == 0 or was_last):
                self._validate_or_pause(step)
                self._share_stop_request()
                if self.best.is_out_of_patience(job) or run.stop_requested:
                    is_validated = True
                    break
                clock = time.perf_counter()
                was_last = False
            if job.config.callbacks:
                trainable.require_unchanged()
            step += 1
            result = self._step(step, prefetcher)
            self._step_seconds = time.perf_counter() - clock
            clock += self._step_seconds
            self._announce(replace(result, seconds=self._step_seconds))
            if self._save_or_pause(step):
                clock = time.perf_counter()
        if job.config.checkpoint.keep:
            self.checkpoints.save(self.strategy, step, self.best)
        self.stop.deferred = False
        signum = int(self.strategy.all_reduce_max(self.stop.signum)[0])
        if signum:
            raise Paused(step, signum)
        return step, is_validated

    def validate(self, step: int, give_up: GiveUp = None) -> None:
        if "validation" in self.job.splits:
            self.best.update(self.job, self.strategy, step, self.score(step, "validation", give_up))

    def score(self, step: int, split: str, give_up: GiveUp = None) -> dict[str, float]:
        job = self.job
        run = self.callbacks.run
        run.step = step
        job.group.activity.enter("evaluation", step)
        self.callbacks.each(lambda callback: callback.on_evaluate_begin(run, split))
        evaluation = evaluate(job, self.strategy, split, rows_to_score(job, split), None, give_up)
        tell_failures(job, evaluation)
        self.latest[split] = step, evaluation
        self.callbacks.each(lambda callback: callback.on_evaluate(run, evaluation))
        return evaluation.metrics

    def evaluations_of(self, step: int) -> dict[str, Evaluation]:
        """The strategy must hold that step's weights. A split whose last evaluation is another step's is run again."""
        job = self.job
        found = {}
        for split in (name for name in job.splits if name != "train"):
            if self.latest.get(split, (None,))[0] != step:
                self.latest[split] = step, evaluate(job, self.strategy, split, rows_to_score(job, split))
            found[split] = self.latest[split][1]
        return found

    def _share_stop_request(self) -> None:
        """A callback's request on any rank holds for all."""
        run = self.callbacks.run
        run.stop_requested = bool(self.strategy.all_reduce_max(run.stop_requested)[0])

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
                return self.validate(step, lambda: bool(self.stop.signum) or self._is_late(step))
            except GivenUpError:
                self._save_or_pause(step)

    def _save_or_pause(self, step: int) -> bool:
        """Whether a checkpoint was written. What any rank wants, all do."""
        is_late = self._is_late(step) and step < self.job.plan.steps
        run = self.callbacks.run
        checkpoints = self.checkpoints
        wishes = (self.stop.signum, is_late, checkpoints.is_due(step), run.stop_requested, checkpoints.is_writing)
        signum, late, due, stop_requested, is_writing = self.strategy.all_reduce_max(*wishes)
        run.stop_requested = bool(stop_requested)
        if not is_writing:
            checkpoints.finish()
        if not (signum or late or due):
            return False
        checkpoints.save(self.strategy, step, self.best, may_go_on=not (signum or late))
        # The save has been timed now, and may leave far more time than was guessed.
        if signum or (late and self.strategy.all_reduce_max(self._is_late(step))[0]):
            raise Paused(step, int(signum))
        return True

    def _is_late(self, step: int) -> bool:
        return time.monotonic() + 2 * (self._step_seconds + self.checkpoints.seconds_to_reserve(step)) > self.deadline
