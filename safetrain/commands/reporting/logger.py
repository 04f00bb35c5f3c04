"""Where the loop's news goes: the report, metrics.jsonl and the terminal."""

from dataclasses import asdict

from safetrain.commands.reporting.progress import ProgressDisplay
from safetrain.commands.reporting.samples import review
from safetrain.commands.reporting.trackers import Trackers
from safetrain.commands.session import Session
from safetrain.tasks.core.base import Outputs
from safetrain.training.best import Best
from safetrain.training.job import Job
from safetrain.training.step import StepResult


class Logger:
    def __init__(self, session: Session, job: Job, display: ProgressDisplay, trackers: Trackers, best: Best) -> None:
        self._report, self._folder, self._job = session.report, session.folder, job
        self._display, self._trackers = display, trackers
        self._best = best

    def stepped(self, result: StepResult, seconds: float) -> None:
        self._folder.log(line := {**asdict(result), "seconds": seconds})
        self._trackers.log(line.pop("step"), "train", line)
        self._display.stepped(result, seconds)

    def evaluating(self, split: str) -> None:
        self._display.evaluating(split)

    def evaluated(self, step: int, split: str, metrics: dict[str, float], outputs: Outputs) -> None:
        self._report.metrics[split] = metrics
        self._folder.log({"step": step, "split": split, **metrics})
        self._trackers.log(step, split, metrics)
        self._display.evaluated(step, split, metrics)
        settings = self._job.config.eval
        if split == "validation" and (not settings.keep_best or self._best.is_beaten_by(metrics, settings)):
            self._report.classes, self._report.mistakes = review(self._job.task, self._job.splits[split], outputs)


class Silence:
    """The observer of every rank but 0."""

    def stepped(self, result: StepResult, seconds: float) -> None:
        pass

    def evaluating(self, split: str) -> None:
        pass

    def evaluated(self, step: int, split: str, metrics: dict[str, float], outputs: Outputs) -> None:
        pass
