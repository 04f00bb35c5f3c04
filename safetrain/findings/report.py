"""The record of a run, and the exception that carries one."""

import base64
import html
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from safetrain.findings.codes import INVALID_CONFIG
from safetrain.findings.finding import Example, Finding
from safetrain.findings.text import counted, format_interval, format_metrics, format_score, printable, render

FORMAT = 1

_COLOURS = {"error": "#d1242f", "warning": "#bf8700", "note": "#6e7781", "ok": "#1a7f37"}
_CARRIED = "safetrain report: "
_PEAKS = ("peak_device_bytes", "peak_host_bytes")
_WHERE_PRESENT = (
    *("overview", "headline", "intervals", "baselines", "differences"),
    *("reviewed", "confusion", "calibration", "thresholds", "answers", "suspects"),
)

Status = Literal["checked", "refused", "finished", "failed", "interrupted"]
DryRun = Literal["passed", "failed", "not run"]


@dataclass
class Report:
    """`to_dict()` is what report.json holds."""

    findings: list[Finding] = field(default_factory=list)
    status: Status = "checked"
    task: str | None = None
    labels: list[str] | None = None
    limits: dict[str, int | None] = field(default_factory=dict)
    splits: dict[str, dict[str, int]] = field(default_factory=dict)
    dry_runs: list[DryRun] = field(default_factory=list)
    checks_not_run: dict[str, str] = field(default_factory=dict)
    metrics: dict[str, dict[str, float]] = field(default_factory=dict)
    steps: dict[str, int] = field(default_factory=dict)
    example: str | None = None
    traceback: str | None = None
    # For each side of the first split: the `edges` and `counts` of its rows' lengths, before any cut.
    lengths: dict[str, dict[str, list[int]]] = field(default_factory=dict)
    label_counts: dict[str, dict[str, int]] = field(default_factory=dict)
    # Of the exported model on the `reviewed` split: scores for each class, and the worst mistakes.
    classes: list[dict[str, Any]] = field(default_factory=list)
    mistakes: list[dict[str, Any]] = field(default_factory=list)
    # Each rank's device, such as `cuda:0`, once the ranks have chosen.
    devices: list[str] = field(default_factory=list)
    # Which way `eval.metric` is better, once the task is known.
    lower_is_better: bool | None = None
    # Each rank's `peak_device_bytes` and `peak_host_bytes`.
    peaks: list[dict[str, int]] = field(default_factory=list)
    # The model, the data and the settings in words, and the score that the report leads with.
    overview: dict[str, str] = field(default_factory=dict)
    headline: str | None = None
    # For each split: each score's 95% interval, each baseline's scores, and the model's differences from those.
    intervals: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    baselines: dict[str, dict[str, dict[str, float]]] = field(default_factory=dict)
    differences: dict[str, dict[str, dict[str, dict[str, Any]]]] = field(default_factory=dict)
    # The split from which `classes`, `mistakes` and the four fields below come.
    reviewed: str | None = None
    confusion: list[dict[str, Any]] = field(default_factory=list)
    calibration: dict[str, Any] = field(default_factory=dict)
    thresholds: dict[str, dict[str, float]] = field(default_factory=dict)
    answers: list[dict[str, Any]] = field(default_factory=list)
    # From `audit`: the first rows of suspects.csv.
    suspects: list[dict[str, Any]] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return self.status in ("checked", "finished") and all(f.severity != "error" for f in self.findings)

    def raise_on_error(self) -> None:
        if not self.ok:
            raise SafetrainError(self)

    def result_of(self, split: str) -> str:
        """The headline score with its interval and its baselines, in one line."""
        name = self.headline or "loss"
        interval = self.intervals.get(split, {}).get(name)
        score = f"{name} {format_score(self.metrics[split].get(name))}"
        score += f" (95% interval {format_interval(interval)})" if interval else ""
        others = self.baselines.get(split, {}).items()
        baselines = ", ".join(f"{rule} {format_score(own[name])}" for rule, own in others if name in own)
        return f"{score}; baselines: {baselines}" if baselines else score

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "status": self.status,
            "task": self.task,
            "labels": self.labels,
            "limits": self.limits,
            "splits": self.splits,
            "ranks": [self._of_rank(rank) for rank in range(len(self.dry_runs))],
            "findings": [finding.to_dict() for finding in self.findings],
            "checks_not_run": [{"check": check, "reason": why} for check, why in self.checks_not_run.items()],
            "metrics": self.metrics,
            "steps": self.steps,
            "example": self.example,
            "traceback": self.traceback,
            **{name: getattr(self, name) for name in ("lengths", "label_counts", "classes", "mistakes")},
            **{name: getattr(self, name) for name in _WHERE_PRESENT if getattr(self, name)},
            **({} if self.lower_is_better is None else {"lower_is_better": self.lower_is_better}),
        }

    def _of_rank(self, rank: int) -> dict[str, Any]:
        device = {"device": self.devices[rank]} if self.devices else {}
        return {"rank": rank, "dry_run": self.dry_runs[rank], **device, **(self.peaks[rank] if self.peaks else {})}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Report":
        plain = {key: value for key, value in data.items() if key in cls.__dataclass_fields__}
        plain["findings"] = [Finding.from_dict(finding) for finding in data["findings"]]
        plain["checks_not_run"] = {each["check"]: each["reason"] for each in data["checks_not_run"]}
        plain["devices"] = [rank["device"] for rank in data["ranks"] if "device" in rank]
        plain["peaks"] = [{key: rank[key] for key in _PEAKS} for rank in data["ranks"] if _PEAKS[0] in rank]
        return cls(**plain, dry_runs=[rank["dry_run"] for rank in data["ranks"]])

    def __str__(self) -> str:
        return "\n".join(text for _, text in self._parts())

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        style = "margin:4px 0;padding:4px 10px;white-space:pre-wrap;border-left:4px solid"
        return "".join(
            f'<pre style="{style} {_COLOURS[kind]}">{html.escape(text)}</pre>' for kind, text in self._parts()
        )

    def _parts(self) -> list[tuple[str, str]]:
        """What people are shown, each part with its severity."""
        parts: list[tuple[str, str]] = [(finding.severity, render(finding)) for finding in self.findings]
        parts += [("note", printable(f"not run: {check} ({why})")) for check, why in self.checks_not_run.items()]
        for split, metrics in self.metrics.items():
            parts.append(("note", f"{split}:  {format_metrics(metrics)}"))
        rows = sum(split["rows"] for split in self.splits.values())
        errors = counted(sum(finding.severity == "error" for finding in self.findings), "error")
        verdict = f"{self.status}: {errors}" + (f" in {counted(rows, 'row')}" if rows else "")
        return [*parts, ("ok" if self.ok else "error", verdict)]


class SafetrainError(Exception):
    """Work stopped because of the findings in `report`."""

    def __init__(self, report: Report | str) -> None:
        """A DataLoader raises a worker's error again from its printed form alone, so there that carries the report."""
        if isinstance(report, str):
            report = Report.from_dict(json.loads(base64.b64decode(re.findall(rf"{_CARRIED}([\w+/=]+)", report)[-1])))
        super().__init__(report)
        self.report = report

    def for_another_process(self) -> "SafetrainError":
        self.add_note(_CARRIED + base64.b64encode(json.dumps(self.report.to_dict()).encode()).decode())
        return self

    def __str__(self) -> str:
        return "\n".join(render(finding) for finding in self.report.findings)

    @classmethod
    def of(cls, *findings: Finding) -> "SafetrainError":
        return cls(Report(list(findings), status="refused"))


def refusal(code: str, message: str, fix: str, why: str = "", at: Example | None = None) -> SafetrainError:
    """An error after which nothing more can be checked."""
    return SafetrainError.of(Finding(code, "error", message, fix, why, examples=(at,) if at else ()))


def usage_error(message: str, fix: str) -> SafetrainError:
    """A wrong command line or config."""
    return refusal(INVALID_CONFIG, message, fix)


def finite(value: Any) -> Any:
    """JSON has no NaN, and strict readers reject Python's spelling of it."""
    if isinstance(value, Mapping):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
