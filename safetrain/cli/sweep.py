"""`safetrain -m`: the trials of a sweep, ranked in a table and in sweep.json."""

import glob
import json
import math
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from safetrain.cli.arguments import Arguments
from safetrain.cli.trials import Trials
from safetrain.commands.reporting.lock import FolderLock
from safetrain.config.compose import ConfigFile
from safetrain.config.overrides import exists
from safetrain.config.record import is_incidental, to_yaml
from safetrain.config.schema import DataConfig
from safetrain.config.sweep import Trial, lower_is_better, sweep
from safetrain.config.validate import validate
from safetrain.data.locating.locate import locate
from safetrain.distributed.outcome import CRASHED, DONE, SIGNALLED, STOPPED, WRONG_COMMAND
from safetrain.distributed.world import World
from safetrain.findings import SafetrainError
from safetrain.findings.codes import INVALID_CONFIG
from safetrain.findings.commands import command
from safetrain.findings.report import finite
from safetrain.findings.text import aligned, format_score, printable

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


def run_sweep(argv: Sequence[str], arguments: Arguments, world: World) -> int:
    trials = Trials(arguments.command, world)
    if not world.is_main:
        return trials.follow()
    status = CRASHED
    try:
        status = _Sweep(trials).run(arguments)
        if status > SIGNALLED:
            words = [each for each in argv if not each.lstrip("+").startswith(("resume=", "--local"))]
            print(f"to resume the sweep: {command(words)}", file=sys.stderr)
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
        # What the same sweep had reached before, by trial.
        self._earlier: dict[int, Result] = {}
        self._lock: FolderLock | None = None
        self._metric = "loss"
        self._path = Path()
        # The lines that say which settings differ from the best.
        self._verdicts: list[str] = []
        # A task of the user's own says this in its report.
        self._lower_is_better: bool | None = None

    def run(self, arguments: Arguments) -> int:
        self._split = "test" if arguments.command == "eval" else "validation"
        try:
            file = ConfigFile(arguments.config_dir, arguments.config_name)
            sweep(arguments.overrides, file, self._run_trial, arguments.command, _contents_of)
            self._earlier.clear()  # The sweep has ended, so it has no such trials.
            if self._results:
                self._write()
        except _Interrupted as stop:
            if stop.__cause__:
                print(stop.__cause__, file=sys.stderr)
                return STOPPED
        finally:
            if self._lock:
                self._lock.release()
            if self._results:
                lines = ["", *self._table(), *self._verdicts, f"sweep: {self._path.with_suffix('.html')}"]
                print("\n".join(map(printable, lines)), flush=True)
        statuses = {result.status for result in self._results}
        if self._trials.signalled:
            return SIGNALLED + self._trials.signalled
        return DONE if statuses & {"finished", "checked"} else WRONG_COMMAND if statuses == {"invalid"} else STOPPED

    def _run_trial(self, trial: Trial) -> float:
        self._metric = trial.metric
        if self._lock is None:
            self._open(trial.sweep_folder)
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
            elif status == DONE or _stamp(report) not in (None, before):  # A finished run leaves its report as it is.
                self._read(json.loads(report.read_text(encoding="utf-8")), result)
        earlier = self._earlier.pop(trial.number, None)
        if earlier and _decisive(earlier) != _decisive(result):
            self._earlier.clear()  # They are another sweep's.
        elif earlier and earlier.status == "finished" and result.status != "finished" and self._trials.signalled:
            self._results[-1] = earlier
        self._write()
        if self._trials.signalled:
            raise _Interrupted
        # The worst possible score, so that an adaptive sweeper steers away and goes on.
        return self._sign * math.inf if result.objective is None else result.objective

    def _open(self, folder: Path) -> None:
        try:
            self._lock = FolderLock(folder)
        except SafetrainError as error:
            raise _Interrupted from error
        self._path = folder / "sweep.json"
        with suppress(OSError, ValueError, KeyError, TypeError):
            content = json.loads(self._path.read_bytes())
            if content["metric"] == self._metric:
                self._earlier = {each["trial"]: Result(**each) for each in content["trials"]}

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
        results = [*self._results, *self._earlier.values()]
        return sorted(results, key=lambda r: math.inf if r.objective is None else self._sign * r.objective)

    def _write(self) -> None:
        """After every trial, so that a sweep that is killed keeps its ranking so far."""
        from safetrain.cli import sweep_ranking  # Its libraries would slow down `--help`.
        from safetrain.findings.render.pages import sweep_page

        trials = [asdict(result) for result in self._ranked()]
        settings = sweep_ranking.ranked_settings(trials, self._metric, self._split, self._sign == 1)
        self._verdicts = list(sweep_ranking.table_of(settings, self._metric))
        content = {
            "format": FORMAT,
            "metric": self._metric,
            "direction": "minimize" if self._sign == 1 else "maximize",
            "best": settings[0]["trials"][0] if settings else None,
            "trials": trials,
            "settings": settings,
            "summary": sweep_ranking.summary_of(settings),
        }
        self._path.parent.mkdir(parents=True, exist_ok=True)
        staged = self._path.with_suffix(".partial")
        staged.write_text(json.dumps(finite(content), indent=2) + "\n", encoding="utf-8")
        staged.replace(self._path)
        staged.write_text(sweep_page(content, self._path.parent), encoding="utf-8")
        staged.replace(self._path.with_suffix(".html"))

    def _table(self) -> list[str]:
        shared = set.intersection(*(set(result.overrides) for result in self._ranked()))
        rows = [("rank", "trial", self._metric, "status", "settings")]
        for place, result in enumerate(self._ranked(), start=1):
            rank, score = ("-", "-") if result.objective is None else (str(place), format_score(result.objective))
            status = " ".join([result.status, *(f"[{code}]" for code in dict.fromkeys(result.errors))])
            rows.append(
                (rank, str(result.trial), score, status, " ".join(o for o in result.overrides if o not in shared))
            )
        return aligned(rows)


def _decisive(result: Result) -> list[str]:
    return [each for each in result.overrides if not is_incidental(each.partition("=")[0])]


def _contents_of(path: str) -> str:
    """A hub id or a preset stands for itself, and so does a wrong path, which each trial reports."""
    if exists(path) or glob.has_magic(path):
        with suppress(SafetrainError):
            return " ".join(place.digest for place in locate(DataConfig(path=path)).values())
    return path


def _stamp(path: Path) -> int | None:
    """Tells this trial's report from one that an earlier sweep left."""
    return path.stat().st_mtime_ns if path.exists() else None
