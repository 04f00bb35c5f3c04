"""From faults in rows to findings: one for each cause, and a refusal or a skip as `checks.bad_rows` says."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice
from typing import Any

import numpy as np

from safetrain.config.schema import ChecksConfig
from safetrain.data.holdout import has_classes
from safetrain.data.rows import Rows
from safetrain.data.violations import Cause, Violation
from safetrain.findings import Finding
from safetrain.findings.finding import MAX_EXAMPLES
from safetrain.findings.text import listed

# Above this share of bad rows, skipping is not suggested: the cause is in how the data was made.
_MOST_TO_SUGGEST = 0.1


def judge(violations: list[Violation], train: Rows, total_rows: int, checks: ChecksConfig) -> list[Finding]:
    """`train` is what is left to train on without the faulty rows."""
    errors = [violation for violation in violations if violation.cause.severity == "error"]
    bad = count_rows(errors)
    share, vanished = bad / max(total_rows, 1), _vanished_classes(errors, train)
    enough = f"checks.max_bad_fraction={math.ceil(share * 1000 + 1e-9) / 1000}"
    within = share <= checks.max_bad_fraction
    skipping = checks.bad_rows == "skip" and within and not vanished
    skip = ""
    if len(train) and not vanished and (within or share <= _MOST_TO_SUGGEST):
        skip = "checks.bad_rows=skip" if within else f"checks.bad_rows=skip {enough}"
    by_cause: dict[Cause, list[Violation]] = defaultdict(list)
    for violation in violations:
        by_cause[violation.cause].append(violation)
    findings = [_finding(cause, group, skipping, skip) for cause, group in by_cause.items()]
    if checks.bad_rows == "skip" and vanished:
        message = f"skipping would leave no training row of {listed(vanished)}"
        findings.append(Finding("too-many-bad-rows", "error", message, "correct those rows"))
    elif checks.bad_rows == "skip" and not within:
        message = f"{bad:,} of {total_rows:,} rows are bad, and at most {checks.max_bad_fraction:.1%} may be skipped"
        fix = f"{enough}, or correct the rows" if share < 1 and len(train) else "correct the rows"
        findings.append(Finding("too-many-bad-rows", "error", message, fix))
    return findings


def left_out(violations: list[Violation]) -> list[Violation]:
    return [violation for violation in violations if violation.removes_rows]


def count_rows(violations: list[Violation]) -> int:
    """A row of a file counts once, however many faults or windows it has."""
    positions = defaultdict(list)
    for violation in violations:
        positions[id(violation.rows.source)].append(violation.rows.places[violation.indices])
    return sum(len(np.unique(np.concatenate(parts))) for parts in positions.values())


def skipped_rows(violations: list[Violation]) -> Iterator[dict[str, Any]]:
    for violation in left_out(violations):
        for nth in range(len(violation.indices)):
            yield {"code": violation.cause.code, **asdict(violation.explain(nth))}


def _finding(cause: Cause, violations: list[Violation], skipping: bool, skip: str) -> Finding:
    count = count_rows(violations)
    firsts = [
        violation.explain(nth) for violation in violations for nth in range(min(len(violation.indices), MAX_EXAMPLES))
    ]
    files = list(dict.fromkeys(example.file for example in firsts))
    in_file_order = sorted(firsts, key=lambda example: (files.index(example.file), example.row))
    examples = tuple(islice(in_file_order, MAX_EXAMPLES))
    message, severity, remedies = cause.headline(count), cause.severity, [cause.setting, cause.advice]
    if severity == "error" and skipping:
        message, severity = f"{message}, and {'is' if count == 1 else 'are'} skipped", "warning"
    elif severity == "error" and skip:
        remedies.insert(1, f"{skip} to train without {'it' if count == 1 else 'them'}")
    return Finding(cause.code, severity, message, ", or ".join(filter(None, remedies)), cause.why, count, (), examples)


def _vanished_classes(errors: list[Violation], train: Rows) -> list[str]:
    lost: set[str] = set()
    for violation in errors:
        if (
            violation.rows.split == "train"
            and has_classes(violation.rows)
            and violation.cause.code != "label-out-of-range"
        ):
            lost.update(violation.rows.column("label").take(violation.indices).drop_null().unique().to_pylist())
    return sorted(lost - set(train.column("label").unique().to_pylist())) if lost else []
