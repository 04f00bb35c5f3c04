"""The metrics that `eval.metrics` adds: the user's own functions, and some of scikit-learn's by name."""

import math
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from safetrain.config.metrics import Metric
from safetrain.findings import refusal, usage_error
from safetrain.findings.text import describe_error, listed
from safetrain.models.custom_code import import_function
from safetrain.scores.bootstrap import RESAMPLES
from safetrain.scores.statistic import Statistic, constant, of_samples

_KEY = "eval.metrics"
# For the calls of one function on all resamples.
_MOST_SECONDS = 120
_WITH_ONE_CLASS = ("classification", "image_classification", "audio_classification")
# Each name's tasks, its function in sklearn.metrics, and that function's arguments.
_BUILT_IN: dict[str, tuple[Sequence[str], str, dict[str, Any]]] = {
    "balanced_accuracy": (_WITH_ONE_CLASS, "balanced_accuracy_score", {}),
    "matthews": (_WITH_ONE_CLASS, "matthews_corrcoef", {}),
    "kappa": (_WITH_ONE_CLASS, "cohen_kappa_score", {}),
    "weighted_f1": (_WITH_ONE_CLASS, "f1_score", {"average": "weighted"}),
    "macro_precision": (_WITH_ONE_CLASS, "precision_score", {"average": "macro"}),
    "macro_recall": (_WITH_ONE_CLASS, "recall_score", {"average": "macro"}),
    "r2": (("regression",), "r2_score", {}),
}


@dataclass(frozen=True)
class ExtraMetric:
    """`function` takes the predictions and the references. A number that it returns is named after `metric`."""

    path: str
    metric: Metric
    function: Callable[[list[Any], list[Any]], Any]

    def statistics(self, rows: Sequence[int], predictions: list[Any], references: list[Any]) -> dict[str, Statistic]:
        try:
            return resampled(self._scores, rows, predictions, references)
        except Exception as error:  # The user's code may raise anything.
            message = f"{self.path} cannot score {len(rows):,} predictions: {describe_error(error)}"
            why = f"the first prediction is {predictions[0]!r:.100}, and its reference is {references[0]!r:.100}"
            fix = "correct it: it takes two lists, and returns a number or a dict of numbers"
            raise refusal("metric-failed", message, fix, why) from error

    def _scores(self, predictions: list[Any], references: list[Any]) -> Mapping[str, Any]:
        result = self.function(predictions, references)
        return result if isinstance(result, Mapping) else {self.metric.name: result}


def resampled(
    function: Callable[[list[Any], list[Any]], Mapping[str, Any]],
    rows: Sequence[int],
    predictions: list[Any],
    references: list[Any],
) -> dict[str, Statistic]:
    """Calls a user's function now, and again for each resample. One that is too slow for that gets no interval."""

    # All of its scores are resampled alike, so each sample is scored once.
    results: dict[int, dict[str, float]] = {}

    def of_sample(sample: list[int]) -> dict[str, float]:
        key = hash(tuple(sample))
        if key not in results:
            scores = function([predictions[at] for at in sample], [references[at] for at in sample])
            results[key] = {str(name): float(value) for name, value in scores.items()}
        return results[key]

    def one(name: str, sample: list[int]) -> float:
        try:
            return of_sample(sample)[name]
        except Exception:  # A resample may lack what the function needs, such as a second class.
            return math.nan

    started = time.monotonic()
    whole = of_sample(list(range(len(rows))))
    if (time.monotonic() - started) * RESAMPLES > _MOST_SECONDS:
        return {name: constant(value) for name, value in whole.items()}
    return {name: of_samples(rows, partial(one, name)) for name in whole}


def extra_metrics(names: Sequence[str], task: str, reported: Sequence[Metric]) -> list[ExtraMetric]:
    """A name that the task reports anyway adds nothing."""
    own = [metric.name for metric in reported]
    able = [name for name, (tasks, _, _) in _BUILT_IN.items() if task in tasks]
    metrics = []
    for name in dict.fromkeys(name for name in names if name not in own):
        if name in able:
            _, function, arguments = _BUILT_IN[name]
            scorer = partial(import_function(_KEY, f"sklearn.metrics.{function}"), **arguments)
            metrics.append(ExtraMetric(name, Metric(name), partial(_of_sklearn, scorer)))
        elif "." in name:
            given = import_function(_KEY, name)
            metric = Metric(name.rpartition(".")[2], getattr(given, "lower_is_better", False))
            metrics.append(ExtraMetric(name, metric, given))
        else:
            fix = f"choose from {listed([*own, *able], 20)}, or give module.function"
            raise usage_error(f"{_KEY} names {name}, which is no metric of {task}", fix)
    return metrics


def _of_sklearn(scorer: Callable[..., Any], predictions: list[Any], references: list[Any]) -> float:
    with warnings.catch_warnings(action="ignore"):  # They are about classes that a resample lacks.
        return float(scorer(references, predictions))
