"""Where the loop's news goes: the report, metrics.jsonl and the terminal."""

from dataclasses import asdict

from safetrain.findings import Report
from safetrain.run.folder import RunFolder
from safetrain.run.progress import ProgressDisplay
from safetrain.training.step import StepResult


class Journal:
    def __init__(self, report: Report, folder: RunFolder, display: ProgressDisplay) -> None:
        self._report, self._folder, self._display = report, folder, display

    def stepped(self, result: StepResult, seconds: float) -> None:
        self._folder.log({**asdict(result), "seconds": seconds})
        self._display.stepped(result, seconds)

    def evaluating(self, split: str) -> None:
        self._display.evaluating(split)

    def evaluated(self, step: int, split: str, metrics: dict[str, float]) -> None:
        self._report.metrics[split] = metrics
        self._folder.log({"step": step, "split": split, **metrics})
        self._display.evaluated(step, split, metrics)


class Silence:
    """The observer of every rank but 0."""

    def stepped(self, result: StepResult, seconds: float) -> None:
        pass

    def evaluating(self, split: str) -> None:
        pass

    def evaluated(self, step: int, split: str, metrics: dict[str, float]) -> None:
        pass
