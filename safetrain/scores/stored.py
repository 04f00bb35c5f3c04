"""scores.json: what a run keeps of its scores, so that it can be compared with another."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetrain.findings import SafetrainError, refusal, usage_error
from safetrain.findings.commands import command, override
from safetrain.findings.text import listed
from safetrain.scores.bootstrap import Estimate

FILE = "scores.json"
FORMAT = 1


@dataclass(frozen=True)
class ScoredSplit:
    """Two splits have the same rows if they share one of their `keys`.

    `per_token` names the scores that depend on the `tokenizer`. `answers` has what the model said of each row,
    and `answers_are` says what kind they are: `classes`, `generated` or `scored`.
    """

    file: str
    rows: int
    keys: Sequence[str]
    estimates: Mapping[str, Estimate]
    lower_is_better: Sequence[str]
    per_token: Sequence[str]
    tokenizer: str | None
    answers: Sequence[Mapping[str, Any]]
    answers_are: str

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"estimates": {name: vars(each) for name, each in self.estimates.items()}}


@dataclass(frozen=True)
class ScoredRun:
    """`name` is the folder as the user gave it, and `metric` is the run's `eval.metric`."""

    name: str
    metric: str
    settings: Mapping[str, Any]
    splits: Mapping[str, ScoredSplit]

    @classmethod
    def load(cls, name: str) -> "ScoredRun":
        """Takes a run folder, or the model folder in it."""
        given = Path(name).expanduser()
        folder = given.parent if given.name == "model" and not (given / FILE).exists() else given
        try:
            content = json.loads((folder / FILE).read_bytes())
            if content["format"] > FORMAT:
                raise usage_error(f"{name} was written by a later safetrain", "upgrade safetrain")
            splits = {split: _split(each) for split, each in content["splits"].items()}
            return cls(name, content["metric"], content["settings"], splits)
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            raise _no_scores(name, folder) from None

    def to_dict(self) -> dict[str, Any]:
        splits = {split: each.to_dict() for split, each in self.splits.items()}
        return {"format": FORMAT, "metric": self.metric, "settings": self.settings, "splits": splits}


def paired_splits(first: ScoredRun, other: ScoredRun, metric: str, split: str) -> tuple[ScoredSplit, ScoredSplit]:
    """Returns that split of the first run, and the other's split with the same rows. Refuses if there is none."""
    own = first.splits[split]
    found = next((each for each in other.splits.values() if set(each.keys) & set(own.keys)), None)
    again = f"score both on one file with `{command(['eval', f'model={other.name}/model'], 'data=FILE')}`"
    if found is None:
        rows = ((first, own), (other, next(iter(other.splits.values()))))
        why = "; ".join(f"{run.name} has {each.rows:,} rows of {each.file}" for run, each in rows)
        raise refusal("not-comparable", f"{first.name} and {other.name} were scored on different rows", again, why)
    shared = [name for name in own.estimates if name in found.estimates]
    if metric not in shared:
        lacking = other if metric in own.estimates else first
        raise usage_error(f"{lacking.name} has no score {metric}", f"set eval.metric to one of {listed(shared, 20)}")
    if metric in own.per_token and own.tokenizer != found.tokenizer:
        usable = [name for name in shared if name not in own.per_token]
        fix = override("eval.metric", usable[0]) if usable else "compare models that share a tokenizer"
        message = f"{metric} is a mean over tokens, and {first.name} and {other.name} have different tokenizers"
        raise refusal("not-comparable", message, fix)
    if own.estimates[metric].sample != found.estimates[metric].sample:
        message = f"{metric} is over different prompts or tokens in {first.name} and {other.name}"
        raise refusal("not-comparable", message, f"{again}, with the same settings")
    return own, found


def _split(content: Mapping[str, Any]) -> ScoredSplit:
    estimates = {
        name: Estimate(**each | {"value": _number(each["value"]), "resamples": list(map(_number, each["resamples"]))})
        for name, each in content["estimates"].items()
    }
    return ScoredSplit(**{**content, "estimates": estimates})


def _number(value: float | None) -> float:
    return math.nan if value is None else float(value)


def _no_scores(name: str, folder: Path) -> SafetrainError:
    if not (folder / "report.json").exists():
        return usage_error(f"{name} is not the folder of a run", "give the output_dir of a run or of `safetrain eval`")
    why = f"{FILE} is missing or damaged; a run writes it when it has finished and scored a split"
    scoring = command(["eval", f"model={folder / 'model'}"], "data=FILE", "output_dir=FOLDER")
    return refusal("not-comparable", f"{name} has no scores to compare", f"`{scoring}`, and compare FOLDER", why)
