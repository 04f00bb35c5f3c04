"""A sweep's settings, each averaged over its seeds, and which of them cannot be told from the best."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from safetrain.findings import SafetrainError
from safetrain.findings.text import aligned, format_interval, format_score
from safetrain.scores.comparison import SEED, against_best
from safetrain.scores.difference import ONE_SEED, Difference
from safetrain.scores.stored import ScoredRun

# What sweep.json has of a trial, or of a setting.
Entry = Mapping[str, Any]


def ranked_settings(trials: Sequence[Entry], metric: str, split: str, lower_is_better: bool) -> list[dict[str, Any]]:
    """Takes the trials best first, and joins those that differ only in `train.seed`. Returns the best mean first."""
    joined: dict[tuple[str, ...], list[Entry]] = {}
    for trial in (each for each in trials if each["objective"] is not None):
        overrides = tuple(word for word in trial["overrides"] if not word.startswith(f"{SEED}="))
        joined.setdefault(overrides, []).append(trial)
    means = {overrides: fmean(trial["objective"] for trial in own) for overrides, own in joined.items()}
    order = sorted(joined, key=lambda overrides: means[overrides] * (1 if lower_is_better else -1))
    differences = _differences([joined[overrides] for overrides in order], metric, split, lower_is_better)
    settings = []
    for overrides, found in zip(order, differences, strict=True):
        entry = {"overrides": list(overrides), "trials": [trial["trial"] for trial in joined[overrides]]}
        unknown = {"difference": None, "interval": None, "verdict": None, "reason": found}
        settings.append(entry | {"score": means[overrides]} | (unknown if isinstance(found, str) else found.to_dict()))
    return settings


def _differences(
    settings: Sequence[Sequence[Entry]], metric: str, split: str, lower_is_better: bool
) -> Sequence[Difference | str]:
    try:
        runs = [[ScoredRun.load(trial["output_dir"]) for trial in trials] for trials in settings]
    except SafetrainError as error:
        return [error.report.findings[0].message] * len(settings)
    return against_best(runs, metric, split, lower_is_better) if runs else []


def summary_of(settings: Sequence[Entry]) -> list[str]:
    """Says in sentences what the ranking is worth."""
    if len(settings) < 2:
        return []
    tied = [each for each in settings[1:] if each["verdict"] == "unclear"]
    sentences = [f"{_named(tied).capitalize()} cannot be told from the best, {_named(settings[:1])}."] if tied else []
    if all(each["verdict"] == "worse" for each in settings[1:]):
        sentences.append(f"The best, {_named(settings[:1])}, is clearly ahead of all others.")
    reasons = dict.fromkeys(each["reason"] for each in settings[1:] if "reason" in each)
    sentences += [f"Not compared: {reason}." for reason in reasons]
    if any(len(each["trials"]) == 1 for each in settings):
        sentences.append(f"Where a setting has one seed, {ONE_SEED}.")
    return sentences


def table_of(settings: Sequence[Entry], metric: str) -> Iterator[str]:
    if len(settings) < 2:
        return
    shared = set.intersection(*(set(each["overrides"]) for each in settings))
    rows = [("trials", f"mean {metric}", "against the best", "95% interval", "verdict", "settings")]
    for each in settings:
        cells = ("", "", "best" if each is settings[0] else "-")
        if each["interval"] and each is not settings[0]:
            cells = (format_score(each["difference"], True), format_interval(each["interval"], True), each["verdict"])
        own = " ".join(word for word in each["overrides"] if word not in shared)
        rows.append((",".join(map(str, each["trials"])), format_score(each["score"]), *cells, own))
    yield ""
    yield from aligned(rows)
    yield from summary_of(settings)


def _named(settings: Sequence[Entry]) -> str:
    trials = sorted(trial for each in settings for trial in each["trials"])
    return f"trial{'s' * (len(trials) > 1)} {', '.join(map(str, trials))}"
