"""How one rank's part in a run ended, and the one outcome that stands for all ranks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from safetrain.findings import Finding, merge

DONE = 0
CRASHED = 1
WRONG_COMMAND = 2
STOPPED = 3
SIGNALLED = 128


@dataclass(frozen=True)
class Outcome:
    exit_status: int = DONE
    findings: tuple[Finding, ...] = ()
    traceback: str | None = None
    failed_ranks: tuple[int, ...] = ()
    # A broken connection, which is most often the echo of trouble on another rank.
    is_echo: bool = False

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "findings": [finding.to_dict() for finding in self.findings]}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Outcome":
        findings = tuple(Finding.from_dict(finding) for finding in data["findings"])
        return cls(data["exit_status"], findings, data["traceback"], tuple(data["failed_ranks"]), data["is_echo"])


def combine(outcomes: Mapping[int, Outcome], world_size: int) -> Outcome:
    """Each cause appears once. It names its ranks, unless all ranks found it alike in the data or the config."""
    findings = merge(
        replace(finding, ranks=finding.ranks or (rank,))
        for rank, outcome in sorted(outcomes.items())
        for finding in outcome.findings
    )
    failed = {rank: outcome for rank, outcome in sorted(outcomes.items()) if outcome.exit_status != DONE}
    return Outcome(
        # Signals have the highest statuses, and are often what a launcher sends after the real failure.
        exit_status=min((outcome.exit_status for outcome in failed.values()), default=DONE),
        findings=tuple(replace(f, ranks=_named(f, world_size)) for f in findings),
        traceback=next((outcome.traceback for outcome in failed.values() if outcome.traceback), None),
        failed_ranks=tuple(rank for rank, outcome in failed.items() if outcome.exit_status < SIGNALLED),
    )


def _named(finding: Finding, world_size: int) -> tuple[int, ...]:
    everywhere = len(finding.ranks) == world_size
    return () if everywhere and finding.code not in ("rank-failed", "collective-failed") else finding.ranks


def combine_messages(outcomes: Sequence[Mapping[str, Any]]) -> Outcome:
    """Combine what `Group.exchange` returned."""
    return combine({rank: Outcome.from_dict(outcome) for rank, outcome in enumerate(outcomes)}, len(outcomes))
