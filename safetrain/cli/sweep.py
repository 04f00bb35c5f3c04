"""`safetrain -m`: the trials of a sweep, ranked in a table and in sweep.json."""

import json
import math
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from safetrain.cli.arguments import Arguments
from safetrain.cli.trials import Trials
from safetrain.config.compose import ConfigFile
from safetrain.config.record import to_yaml
from safetrain.config.sweep import Trial, lower_is_better, sweep
from safetrain.config.validate import validate
from safetrain.distributed.outcome import CRASHED, DONE, SIGNALLED, STOPPED, WRONG_COMMAND
from safetrain.distributed.world import World
from safetrain.findings import SafetrainError
from safetrain.findings.codes import INVALID_CONFIG
from safetrain.findings.text import printable

FORMAT = 1


@dataclass
class Result:
    trial: int
    overrides: list[str]
    output_dir: str
    status: str = "failed"
    objective: float | None = None
    errors: list[str] = field(default_factory=list)
    metrics: dict[str, Any] = field(default_factory=dict)


class _Interrupted(BaseException):
    """Hydra catches an Exception from a trial and goes on to the next."""


def run_sweep(arguments: Arguments, world: World) -> int:
    trials = Trials(arguments.command, world)
    if not world.is_main:
        return trials.follow()
    status = CRASHED
    try:
        status = _Sweep(trials).run(arguments)
    except SafetrainError as error:
        print(error, file=sys.stderr)
        status = WRONG_COMMAND
    finally:
        trials.end(status)
    return status


class _Sweep:
    def __init__(self, trials: Trials) -> None:
        self._trials = trials
        self._results: list[Result] = []
        self._metric = "loss"
        self._path = Path()
        # A task of the user's own says this in its report.
        self._lower_is_better: bool | None = None

    def run(self, arguments: Arguments) -> int:
        self._split = "test" if arguments.command == "eval" else "validation"
        try:
            sweep(arguments.overrides, ConfigFile(arguments.config_dir, arguments.config_name), self._run_trial)
        except _Interrupted:
            pass
        finally:
            if self._results:
                print(
                    "\n".join(map(printable, ["", *self._table(), f"sweep: {self._path.with_suffix('.html')}"])),
                    flush=True,
                )
        statuses = {result.status for result in self._results}
        if self._trials.signalled:
            return SIGNALLED + self._trials.signalled
        return DONE if statuses & {"finished", "checked"} else WRONG_COMMAND if statuses == {"invalid"} else STOPPED

    def _run_trial(self, trial: Trial) -> float:
        self._metric = trial.metric
        self._path = trial.sweep_folder / "sweep.json"
        result = Result(trial.number, trial.overrides, str(trial.folder))
        self._results.append(result)
        print(printable(f"== trial {trial.number}: {' '.join(trial.overrides)}"), flush=True)
        try:
            config = validate(trial.settings()).updated({"output_dir": str(trial.folder)})
        except SafetrainError as error:
            print(error, file=sys.stderr)
            result.status = "invalid"
            result.errors = [INVALID_CONFIG]
        else:
            report = trial.folder / "report.json"
            before = _stamp(report)
            status = self._trials.run(trial.number, to_yaml(config))
            if status == WRONG_COMMAND:
                result.status = "invalid"
                result.errors = [INVALID_CONFIG]
            elif _stamp(report) not in (None, before):
                self._read(json.loads(report.read_text(encoding="utf-8")), result)
        self._write()
        if self._trials.signalled:
            raise _Interrupted
        # The worst possible score, so that an adaptive sweeper steers away and goes on.
        return self._sign * math.inf if result.objective is None else result.objective

    def _read(self, report: dict[str, Any], result: Result) -> None:
        result.status = report["status"]
        result.metrics = report["metrics"]
        self._lower_is_better = report.get("lower_is_better", self._lower_is_better)
        result.errors = [finding["code"] for finding in report["findings"] if finding["severity"] == "error"]
        if result.status == "finished":
            result.objective = result.metrics.get(self._split, {}).get(self._metric)

    @property
    def _sign(self) -> int:
        is_lower = lower_is_better(self._metric) if self._lower_is_better is None else self._lower_is_better
        return 1 if is_lower else -1

    def _ranked(self) -> list[Result]:
        return sorted(self._results, key=lambda r: math.inf if r.objective is None else self._sign * r.objective)

    def _write(self) -> None:
        """After every trial, so that a sweep that is killed keeps its ranking so far."""
        ranked = self._ranked()
        content = {
            "format": FORMAT,
            "metric": self._metric,
            "direction": "minimize" if self._sign == 1 else "maximize",
            "best": ranked[0].trial if ranked[0].objective is not None else None,
            "trials": [asdict(result) for result in ranked],
        }
        staged = self._path.with_suffix(".partial")
        staged.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
        staged.replace(self._path)
        from safetrain.findings.render.pages import sweep_page  # Its libraries would slow down `--help`.

        staged.write_text(sweep_page(content, self._path.parent), encoding="utf-8")
        staged.replace(self._path.with_suffix(".html"))

    def _table(self) -> list[str]:
        shared = set.intersection(*(set(result.overrides) for result in self._results))
        rows = [("rank", "trial", self._metric, "status", "settings")]
        for place, result in enumerate(self._ranked(), start=1):
            rank, score = ("-", "-") if result.objective is None else (str(place), f"{result.objective:.4f}")
            status = " ".join([result.status, *(f"[{code}]" for code in dict.fromkeys(result.errors))])
            rows.append(
                (rank, str(result.trial), score, status, " ".join(o for o in result.overrides if o not in shared))
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]


def _stamp(path: Path) -> int | None:
    """Tells this trial's report from one that an earlier sweep left."""
    return path.stat().st_mtime_ns if path.exists() else None
