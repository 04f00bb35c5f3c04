"""Where the loop's news goes: the report, metrics.jsonl and the terminal."""

from dataclasses import asdict

from safetrain.run.progress import ProgressDisplay
from safetrain.run.session import Session
from safetrain.tasks.base import Outputs
from safetrain.training.job import Job
from safetrain.training.step import StepResult


class Journal:
    def __init__(self, session: Session, job: Job, display: ProgressDisplay) -> None:
        self._report, self._folder, self._display = session.report, session.folder, display

    def stepped(self, result: StepResult, seconds: float) -> None:
        self._folder.log({**asdict(result), "seconds": seconds})
        self._display.stepped(result, seconds)

    def evaluating(self, split: str) -> None:
        self._display.evaluating(split)

    def evaluated(self, step: int, split: str, metrics: dict[str, float], outputs: Outputs) -> None:
        self._report.metrics[split] = metrics
        self._folder.log({"step": step, "split": split, **metrics})
        self._display.evaluated(step, split, metrics)


class Silence:
    """The observer of every rank but 0."""

    def stepped(self, result: StepResult, seconds: float) -> None:
        pass

    def evaluating(self, split: str) -> None:
        pass

    def evaluated(self, step: int, split: str, metrics: dict[str, float], outputs: Outputs) -> None:
        pass
