"""Every rule on every row of every split, vectorised over Arrow."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from safetrain.checks.rules import Breach, Ragged, Rule
from safetrain.data.faults import Cause, Fault
from safetrain.data.rows import Rows
from safetrain.findings import Example, Finding
from safetrain.tasks.batch import IGNORED


def scan(
    splits: Mapping[str, Rows], rules: Callable[[Rows], list[Rule]], diagnose: Callable[[Rule, int], Cause]
) -> dict[str, list[Fault]]:
    """`diagnose` gets a broken rule with the largest value in any split, so that one cure covers them all."""
    breaches = {split: _breaches(rows, rules(rows)) for split, rows in splits.items()}
    extremes: dict[Rule, int] = {}
    for found in breaches.values():
        for rule, breach in found.items():
            extremes[rule] = max(extremes.get(rule, breach.extreme), breach.extreme)
    causes = {rule: diagnose(rule, extreme) for rule, extreme in extremes.items()}
    return {
        split: [_fault(splits[split], rule, breach, causes[rule]) for rule, breach in found.items()]
        for split, found in breaches.items()
    }


def no_targets(rows: Rows) -> list[Finding]:
    """Single rows may lack targets, as short masked ones do; a whole split may not."""
    if "labels" not in rows.columns or not len(rows) or pa.types.is_fixed_size_list(rows.column("labels").type):
        return []
    if any((_ragged(chunk["labels"]).values != IGNORED).any() for chunk in rows.chunks("labels")):
        return []
    message = f"every label of the {rows.split} split is -100, which the loss ignores"
    where = rows.example(0, rows.user_column("labels"), IGNORED)
    return [Finding("no-target-tokens", "error", message, "correct the labels", count=len(rows), examples=(where,))]


def _breaches(rows: Rows, rules: list[Rule]) -> dict[Rule, Breach]:
    parts: dict[Rule, list[Breach]] = {rule: [] for rule in rules}
    names = list(dict.fromkeys(rule.column for rule in rules))
    names += [name for name in {getattr(rule, "other", rule.column) for rule in rules} if name not in names]
    start = 0
    for chunk in rows.chunks(*names) if rules else ():
        columns = {name: _ragged(chunk[name]) for name in names}
        for rule in rules:
            if breach := rule.apply(columns):
                parts[rule].append(replace(breach, rows=breach.rows + start))
        start += chunk.num_rows
    return {rule: _joined(found) for rule, found in parts.items() if found}


def _ragged(array: pa.Array) -> Ragged:
    if not pa.types.is_nested(array.type):
        return Ragged(array.to_numpy(), np.arange(len(array) + 1))
    offsets = np.concatenate([[0], np.cumsum(pc.list_value_length(array).to_numpy())])
    return Ragged(array.flatten().to_numpy(), offsets)


def _joined(parts: list[Breach]) -> Breach:
    rows, values, context = (
        np.concatenate([getattr(p, name) for p in parts]) for name in ("rows", "values", "context")
    )
    return Breach(rows, values, context, max(part.extreme for part in parts))


def _fault(rows: Rows, rule: Rule, breach: Breach, cause: Cause) -> Fault:
    return Fault(cause, rows, breach.rows, lambda nth: example_of(rows, int(breach.rows[nth]), rule, breach, nth))


def example_of(rows: Rows, index: int, rule: Rule, breach: Breach, nth: int) -> Example:
    column, value = rows.user_column(rule.column), int(breach.values[nth])
    return rows.example(index, column, value, f"{column} {rule.detail(value, int(breach.context[nth]))}")
