"""The callback that keeps metrics.jsonl and the report up to date."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from safetrain.commands.reporting.run_folder import RunFolder
from safetrain.findings import Report
from safetrain.training.callbacks import Callback, Run
from safetrain.training.job import Job
from safetrain.training.scoring import Evaluation
from safetrain.training.step import StepResult


class Logger(Callback):
    def __init__(self, report: Report, folder: RunFolder, job: Job) -> None:
        self._report = report
        self._folder = folder
        self._job = job

    def on_step_end(self, run: Run, result: StepResult) -> None:
        self._log(asdict(result))

    def on_evaluate(self, run: Run, evaluation: Evaluation) -> None:
        self._report.metrics[evaluation.split] = evaluation.metrics
        self._log({"step": run.step, "split": evaluation.split, **evaluation.metrics})

    def _log(self, line: Mapping[str, Any]) -> None:
        self._job.tell(self._folder.restore())
        self._folder.log(line)
