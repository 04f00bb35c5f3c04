"""A cause of trouble that sits in particular rows."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from safetrain.data.rows import Ints, Mask, Rows
from safetrain.findings import Example, Severity
from safetrain.findings.text import counted


@dataclass(frozen=True)
class Cause:
    """Faults with an equal cause become one finding, whatever their splits.

    `one` and `many` finish a headline that starts with the count. `setting` is a setting that is sure to work, and
    `advice` says how to correct the data.
    """

    code: str
    one: str
    many: str
    why: str = ""
    setting: str = ""
    advice: str = ""
    severity: Severity = "error"

    def headline(self, count: int) -> str:
        return counted(count, self.one, self.many)


@dataclass(frozen=True)
class Violation:
    """`explain` takes an index into `indices`. An error's rows are never trained on; `drops` says so for the rest."""

    cause: Cause
    rows: Rows
    indices: Ints
    explain: Callable[[int], Example]
    drops: bool = False

    @property
    def removes_rows(self) -> bool:
        return self.drops or self.cause.severity == "error"


def violations_at(
    cause: Cause, rows: Rows, mask: Mask, explain: Callable[[int], Example], drops: bool = False
) -> list[Violation]:
    """A fault if the mask holds any row. Here `explain` takes an index into `rows`."""
    indices = np.flatnonzero(mask)
    return [Violation(cause, rows, indices, lambda nth: explain(int(indices[nth])), drops)] if len(indices) else []


def without(rows: Rows, violations: list[Violation]) -> Rows:
    keep = np.ones(len(rows), dtype=bool)
    for violation in violations:
        if violation.removes_rows:
            keep[violation.indices] = False
    return rows.select(keep)
