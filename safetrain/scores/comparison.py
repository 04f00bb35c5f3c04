"""Runs side by side: their differences, the settings in which they differ, and the rows that changed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from safetrain.findings import SafetrainError
from safetrain.scores.bootstrap import LEVEL
from safetrain.scores.difference import Difference, difference
from safetrain.scores.stored import ScoredRun, ScoredSplit, paired_splits

SEED = "train.seed"
_ROWS_LISTED = 20


@dataclass(frozen=True)
class Comparison:
    """One run against the first. `settings` maps each key that differs to the first's value and this one's."""

    run: str
    score: float
    difference: Difference
    settings: Mapping[str, tuple[Any, Any]]
    rows: Mapping[str, Any]

    def to_dict(self) -> dict[str, Any]:
        scores = {"run": self.run, "score": self.score, **self.difference.to_dict()}
        return scores | {"settings": dict(self.settings), "rows": dict(self.rows)}


def compare(first: ScoredRun, other: ScoredRun, metric: str, split: str) -> Comparison:
    base, own = paired_splits(first, other, metric, split)
    found = difference([own.estimates[metric]], [base.estimates[metric]], metric in base.lower_is_better)
    pairs = {key: (first.settings.get(key), other.settings.get(key)) for key in {**first.settings, **other.settings}}
    settings = {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}
    return Comparison(other.name, own.estimates[metric].value, found, settings, _changed_rows(base, own))


def _changed_rows(base: ScoredSplit, own: ScoredSplit) -> dict[str, Any]:
    """Counts the rows whose answers changed for better or worse, and lists those that changed most."""
    first, second = ([each["expected"] for each in side.answers] for side in (base, own))
    if first != second or base.answers_are != own.answers_are:
        return {"better": 0, "worse": 0, "compared": 0, "examples": []}
    changed = [
        (new["error"] - old["error"], old, new)
        for old, new in zip(base.answers, own.answers, strict=True)
        if None not in (old["error"], new["error"]) and _has_changed(old, new, own.answers_are)
    ]
    examples = [
        {key: old[key] for key in ("file", "line", "row", "input", "expected")}
        | {"first": old["given"], "given": new["given"], "change": "better" if change < 0 else "worse"}
        for change, old, new in sorted(changed, key=lambda each: -abs(each[0]))[:_ROWS_LISTED]
    ]
    better = sum(change < 0 for change, _, _ in changed)
    return {"better": better, "worse": len(changed) - better, "compared": len(own.answers), "examples": examples}


def _has_changed(old: Mapping[str, Any], new: Mapping[str, Any], answers_are: str) -> bool:
    """A wrong class that has only become surer is no change."""
    if answers_are == "classes":
        return bool(old["error"]) != bool(new["error"])
    return bool(old["error"] != new["error"] and old["given"] != new["given"])


def against_best(
    settings: Sequence[Sequence[ScoredRun]], metric: str, split: str, lower_is_better: bool
) -> list[Difference | str]:
    """Takes the runs of each setting, the best setting first. Returns each one's difference, or why it has none.

    The best is picked from many, so the intervals are widened by Bonferroni's correction.
    """
    level = 1 - (1 - LEVEL) / max(len(settings) - 1, 1)
    first = settings[0][0]

    def estimates(runs: Sequence[ScoredRun]) -> list[Any]:
        return [paired_splits(first, run, metric, split)[1].estimates[metric] for run in runs]

    found: list[Difference | str] = []
    for runs in settings:
        try:
            found.append(difference(estimates(runs), estimates(settings[0]), lower_is_better, level))
        except SafetrainError as error:
            found.append(error.report.findings[0].message)
    return found
