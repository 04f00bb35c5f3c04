"""Every rule on every row of every split, vectorised over Arrow."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import repeat, takewhile

import numpy as np
import pyarrow as pa

from safetrain.checks.rules.meaning import Conventions
from safetrain.checks.rules.ragged import Ragged
from safetrain.checks.rules.ranges import Breach, Rule
from safetrain.checks.rules.statistics import SAMPLED_ROWS, DatasetStatistics
from safetrain.data.names import TEXT_NAMES, named
from safetrain.data.rows import Rows, place_of
from safetrain.data.violations import Cause, Violation
from safetrain.findings import Example, Finding
from safetrain.models.special_tokens import as_ids
from safetrain.tasks.core.base import Task
from safetrain.tasks.core.batch import IGNORED


def scan(
    splits: Mapping[str, Rows], rules: Callable[[Rows], list[Rule]], diagnose: Callable[[Rule, int], Cause]
) -> dict[str, list[Violation]]:
    """`diagnose` gets a broken rule with the largest value in any split, so that one fix covers them all."""
    breaches = {split: _breaches(rows, rules(rows)) for split, rows in splits.items()}
    extremes: dict[Rule, int] = {}
    for found in breaches.values():
        for rule, breach in found.items():
            extremes[rule] = max(extremes.get(rule, breach.extreme), breach.extreme)
    causes = {rule: diagnose(rule, extreme) for rule, extreme in extremes.items()}
    return {
        split: [_violation(splits[split], rule, breach, causes[rule]) for rule, breach in found.items()]
        for split, found in breaches.items()
    }


def no_targets(rows: Rows) -> list[Finding]:
    """Single rows may lack targets, as short masked ones do; a whole split may not."""
    if "labels" not in rows.columns or not len(rows) or pa.types.is_fixed_size_list(rows.column("labels").type):
        return []
    if any((Ragged.of_arrow(chunk["labels"]).values != IGNORED).any() for chunk in rows.chunks("labels")):
        return []
    message = f"every label of the {rows.split} split is -100, which the loss ignores"
    where = rows.example(0, rows.user_column("labels"), IGNORED)
    return [Finding("no-target-tokens", "error", message, "correct the labels", count=len(rows), examples=(where,))]


def conventions(task: Task) -> Conventions:
    config, tokenizer, head = task.spec.config, task.spec.tokenizer, task.head
    ends = [*task.spec.stop_ids, *as_ids(getattr(tokenizer or config, "eos_token_id", None))]
    start = getattr(tokenizer, "cls_token_id", None) or getattr(tokenizer or config, "bos_token_id", None)
    known = Conventions(
        None, getattr(config, "pad_token_id", None), start, tuple(dict.fromkeys(ends)), head.writes_words
    )
    if not head.labels_per_token:
        return known
    return replace(known, targets="decoder" if task.has_targets else "next" if task.predicts_next else "own")


def dataset_statistics(task: Task, rows: Rows) -> list[Finding]:
    if not task.head.reads_text:
        return []
    statistics = DatasetStatistics(conventions(task), task.spec.tokenizer)
    names = [name for name in ("input_ids", "attention_mask", "labels") if name in rows.columns]
    for chunk in rows.chunks(*names):
        statistics.add({name: Ragged.of_arrow(chunk[name]) for name in names})
        if statistics.is_complete or not task.tokenised:
            break
    # Tokenised rows often keep their text beside them.
    columns = named(rows.source.columns, TEXT_NAMES) if task.tokenised else []
    first = next(rows.source.read()) if len(columns) == 1 else None
    given = (
        dict(zip(map(place_of, first.files or repeat(0), first.rows), first.cells(columns[0]), strict=True))
        if first
        else {}
    )
    texts = list(takewhile(lambda text: isinstance(text, str), map(given.get, rows.places[:SAMPLED_ROWS].tolist())))
    return statistics.findings(rows.example, [str(text) for text in texts], own_ids=not task.tokenised)


def _breaches(rows: Rows, rules: list[Rule]) -> dict[Rule, Breach]:
    parts: dict[Rule, list[Breach]] = {rule: [] for rule in rules}
    names = [name for name in rows.columns if any(name in rule.reads for rule in rules)]
    start = 0
    for chunk in rows.chunks(*names) if rules else ():
        columns = {name: Ragged.of_arrow(chunk[name]) for name in names}
        for rule in rules:
            if breach := rule.apply(columns):
                parts[rule].append(replace(breach, rows=breach.rows + start))
        start += chunk.num_rows
    return {rule: _joined(found) for rule, found in parts.items() if found}


def _joined(parts: list[Breach]) -> Breach:
    rows, values, context = (
        np.concatenate([getattr(p, name) for p in parts]) for name in ("rows", "values", "context")
    )
    return Breach(rows, values, context, max(part.extreme for part in parts))


def _violation(rows: Rows, rule: Rule, breach: Breach, cause: Cause) -> Violation:
    return Violation(cause, rows, breach.rows, lambda nth: example_of(rows, int(breach.rows[nth]), rule, breach, nth))


def example_of(rows: Rows, index: int, rule: Rule, breach: Breach, nth: int) -> Example:
    column, value = rows.user_column(rule.column), int(breach.values[nth])
    return rows.example(index, column, value, f"{column} {rule.detail(value, int(breach.context[nth]))}")
