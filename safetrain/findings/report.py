"""The record of a run, and the exception that carries one."""

from dataclasses import dataclass, field
from typing import Any, Literal

from safetrain.findings.codes import INVALID_CONFIG
from safetrain.findings.finding import Example, Finding
from safetrain.findings.text import render

FORMAT = 1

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

    @property
    def ok(self) -> bool:
        return self.status in ("checked", "finished") and all(f.severity != "error" for f in self.findings)

    def raise_on_error(self) -> None:
        if not self.ok:
            raise SafetrainError(self)

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "status": self.status,
            "task": self.task,
            "labels": self.labels,
            "limits": self.limits,
            "splits": self.splits,
            "ranks": [{"rank": rank, "dry_run": result} for rank, result in enumerate(self.dry_runs)],
            "findings": [finding.to_dict() for finding in self.findings],
            "checks_not_run": [{"check": check, "reason": why} for check, why in self.checks_not_run.items()],
            "metrics": self.metrics,
            "steps": self.steps,
            "example": self.example,
            "traceback": self.traceback,
        }


class SafetrainError(Exception):
    """Work stopped because of the findings in `report`."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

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
