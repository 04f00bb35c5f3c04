"""From faults in rows to findings: one for each cause, and a refusal or a skip as `checks.bad_rows` says."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice
from typing import Any

import numpy as np

from safetrain.config.schema import ChecksConfig
from safetrain.data.faults import Cause, Fault
from safetrain.data.holdout import has_classes
from safetrain.data.rows import Rows
from safetrain.findings import Finding
from safetrain.findings.finding import MAX_EXAMPLES
from safetrain.findings.text import listed

# Above this share of bad rows, skipping is not suggested: the cause is in how the data was made.
_MOST_TO_SUGGEST = 0.1


def judge(faults: list[Fault], train: Rows, total_rows: int, checks: ChecksConfig) -> list[Finding]:
    """`train` is what is left to train on without the faulty rows."""
    errors = [fault for fault in faults if fault.cause.severity == "error"]
    bad = count_rows(errors)
    share, vanished = bad / max(total_rows, 1), _vanished_classes(errors, train)
    enough = f"checks.max_bad_fraction={math.ceil(share * 1000 + 1e-9) / 1000}"
    within = share <= checks.max_bad_fraction
    skipping = checks.bad_rows == "skip" and within and not vanished
    skip = ""
    if len(train) and not vanished and (within or share <= _MOST_TO_SUGGEST):
        skip = "checks.bad_rows=skip" if within else f"checks.bad_rows=skip {enough}"
    by_cause: dict[Cause, list[Fault]] = defaultdict(list)
    for fault in faults:
        by_cause[fault.cause].append(fault)
    findings = [_finding(cause, group, skipping, skip) for cause, group in by_cause.items()]
    if checks.bad_rows == "skip" and vanished:
        message = f"skipping would leave no training row of {listed(vanished)}"
        findings.append(Finding("too-many-bad-rows", "error", message, "correct those rows"))
    elif checks.bad_rows == "skip" and not within:
        message = f"{bad:,} of {total_rows:,} rows are bad, and at most {checks.max_bad_fraction:.1%} may be skipped"
        fix = f"{enough}, or correct the rows" if share < 1 and len(train) else "correct the rows"
        findings.append(Finding("too-many-bad-rows", "error", message, fix))
    return findings


def left_out(faults: list[Fault]) -> list[Fault]:
    return [fault for fault in faults if fault.removes_rows]


def count_rows(faults: list[Fault]) -> int:
    """A row of a file counts once, however many faults or windows it has."""
    positions = defaultdict(list)
    for fault in faults:
        positions[id(fault.rows.source)].append(fault.rows.places[fault.indices])
    return sum(len(np.unique(np.concatenate(parts))) for parts in positions.values())


def skipped_rows(faults: list[Fault]) -> Iterator[dict[str, Any]]:
    for fault in left_out(faults):
        for nth in range(len(fault.indices)):
            yield {"code": fault.cause.code, **asdict(fault.explain(nth))}


def _finding(cause: Cause, faults: list[Fault], skipping: bool, skip: str) -> Finding:
    count = count_rows(faults)
    firsts = [fault.explain(nth) for fault in faults for nth in range(min(len(fault.indices), MAX_EXAMPLES))]
    files = list(dict.fromkeys(example.file for example in firsts))
    in_file_order = sorted(firsts, key=lambda example: (files.index(example.file), example.row))
    examples = tuple(islice(in_file_order, MAX_EXAMPLES))
    message, severity, remedies = cause.headline(count), cause.severity, [cause.cure, cause.advice]
    if severity == "error" and skipping:
        message, severity = f"{message}, and {'is' if count == 1 else 'are'} skipped", "warning"
    elif severity == "error" and skip:
        remedies.insert(1, f"{skip} to train without {'it' if count == 1 else 'them'}")
    return Finding(cause.code, severity, message, ", or ".join(filter(None, remedies)), cause.why, count, (), examples)


def _vanished_classes(errors: list[Fault], train: Rows) -> list[str]:
    lost: set[str] = set()
    for fault in errors:
        if fault.rows.split == "train" and has_classes(fault.rows) and fault.cause.code != "label-out-of-range":
            lost.update(fault.rows.column("label").take(fault.indices).drop_null().unique().to_pylist())
    return sorted(lost - set(train.column("label").unique().to_pylist())) if lost else []
