"""One cause of trouble, and the rows and ranks that share it."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from safetrain.findings.codes import codes

Severity = Literal["error", "warning", "note"]

MAX_EXAMPLES = 10


@dataclass(frozen=True)
class Example:
    """A place in the user's data. `line` counts from 1; `row` counts records from 0, before any shuffle or split."""

    split: str | None = None
    file: str | None = None
    line: int | None = None
    row: int | None = None
    column: str | None = None
    value: str | None = None
    detail: str = ""


@dataclass(frozen=True)
class Finding:
    """`count` is the number of rows with this cause, of which `examples` holds the first few."""

    code: str
    severity: Severity
    message: str
    fix: str = ""
    why: str = ""
    count: int = 1
    ranks: tuple[int, ...] = ()
    examples: tuple[Example, ...] = ()

    def __post_init__(self) -> None:
        if self.code not in codes():
            raise ValueError(f"{self.code!r} has no entry in codes.toml")

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "ranks": list(self.ranks), "examples": [asdict(e) for e in self.examples]}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Finding":
        examples = tuple(Example(**example) for example in data["examples"])
        return cls(**{**data, "ranks": tuple(data["ranks"]), "examples": examples})


def merge(findings: Iterable[Finding]) -> list[Finding]:
    """Join findings that differ only in the rank that made them."""
    ranks: dict[Finding, set[int]] = {}
    for finding in findings:
        ranks.setdefault(replace(finding, ranks=()), set()).update(finding.ranks)
    return [replace(finding, ranks=tuple(sorted(seen))) for finding, seen in ranks.items()]
