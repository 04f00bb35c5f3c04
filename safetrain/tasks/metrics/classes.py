"""Scores of classifiers, their calibration, and the thresholds that give the best F1."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from safetrain.data.rows import Ints
from safetrain.scores.statistic import Statistic, average_precision, macro_f1, mean, ratio

USUAL_THRESHOLD = 0.5
# A threshold that is fitted to fewer rows of its class would follow their noise.
_FEWEST_POSITIVES = 5
_BINS = 10


def class_scores(rows: Sequence[int], true: Ints, predicted: Ints, width: int) -> dict[str, Statistic]:
    def one_hot(ids: Ints) -> Any:
        return csr_array((np.ones(len(ids)), ids, np.arange(len(ids) + 1)), (len(ids), width))

    return {
        "accuracy": mean(rows, true == predicted),
        "macro_f1": macro_f1(rows, one_hot(true), one_hot(predicted), counts_absent=False),
    }


def multilabel_scores(rows: Sequence[int], true: NDArray[np.bool_], scores: NDArray[Any]) -> dict[str, Statistic]:
    chosen = scores > USUAL_THRESHOLD
    return {
        "micro_f1": ratio(rows, 2 * (true & chosen).sum(axis=1), true.sum(axis=1) + chosen.sum(axis=1)),
        "macro_f1": macro_f1(rows, csr_array(true, dtype=float), csr_array(chosen, dtype=float), counts_absent=True),
        "accuracy": mean(rows, (true == chosen).all(axis=1)),
        "average_precision": average_precision(rows, true, scores),
    }


def calibration(probabilities: NDArray[Any], is_right: NDArray[np.bool_]) -> dict[str, Any]:
    """Sorts the predictions into bins of equal width. `error` is the expected calibration error."""
    known = np.nan_to_num(probabilities.astype(np.float64))
    numbers = np.minimum((known * _BINS).astype(np.int64), _BINS - 1)
    bins = [
        {"count": int(own.sum()), "probability": float(known[own].mean()), "right": float(is_right[own].mean())}
        for own in (numbers == number for number in np.unique(numbers))
    ]
    gaps = sum(each["count"] * abs(each["probability"] - each["right"]) for each in bins)
    return {"error": gaps / len(known), "bins": bins}


def best_threshold(true: NDArray[np.bool_], scores: NDArray[Any]) -> dict[str, float]:
    """Returns the `threshold` that a score must exceed for the best `f1` of one class, and `usual_f1` at one half."""

    def f1(threshold: float) -> float:
        chosen = scores > threshold
        return float(2 * (true & chosen).sum() / max(true.sum() + chosen.sum(), 1))

    best = USUAL_THRESHOLD
    if true.sum() >= _FEWEST_POSITIVES:
        order = np.argsort(-scores, kind="stable")
        ranked = np.append(scores[order].astype(np.float64), 0.0)
        by_cut = 2 * true[order].cumsum() / (true.sum() + np.arange(len(true)) + 1)
        cut = int(np.where(ranked[:-1] > ranked[1:], by_cut, 0).argmax())
        best = max(best, float(ranked[cut] + ranked[cut + 1]) / 2, key=f1)
    return {"threshold": best, "f1": f1(best), "usual_f1": f1(USUAL_THRESHOLD)}


def label_doubt(probabilities: NDArray[Any], label: int) -> float:
    """The share that the label's strongest rival has of their two probabilities.

    Unlike their difference, it tells rows apart when a short run spreads its probability over many classes.
    """
    rival = float(np.delete(probabilities, label).max())
    return rival / max(rival + float(probabilities[label]), 1e-30)
