"""A score as a function of how often each row counts. One definition gives both the score and its resamples."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
# The values that a score can take: 0 to 1, 0 to 100, above 0, -1 to 1, or any.
Scale = Literal["share", "percent", "positive", "correlation", "any"]


@dataclass(frozen=True)
class Statistic:
    """`rows` has the index of each entry's row. `compute` turns counts of shape (resamples, entries) into scores.

    One without `rows` has a value and cannot be resampled. Two on the same rows compare if they are `over` the same.
    """

    rows: Sequence[int]
    compute: Callable[[Floats], Floats]
    scale: Scale = "any"
    over: str = ""

    @cached_property
    def value(self) -> float:
        return float(self.compute(np.ones((1, len(self.rows))))[0])

    def mapped(self, function: Callable[[Floats], Floats]) -> "Statistic":
        return replace(self, compute=lambda counts: function(self.compute(counts)))


def constant(value: float) -> Statistic:
    return Statistic((), lambda counts: np.full(len(counts), value))


def quotient(top: Floats, bottom: Floats, empty: float = 0.0) -> Floats:
    """Divides, and gives `empty` where `bottom` is 0."""
    return np.asarray(np.divide(top, bottom, out=np.full(top.shape, empty), where=bottom != 0))


def ratio(rows: Sequence[int], tops: ArrayLike, bottoms: ArrayLike, scale: Scale = "share") -> Statistic:
    """The sum of `tops` over the sum of `bottoms`."""
    top = np.asarray(tops, np.float64)
    bottom = np.asarray(bottoms, np.float64)
    return Statistic(rows, lambda counts: quotient(counts @ top, counts @ bottom), scale)


def over_targets(rows: Sequence[int], sums: ArrayLike, targets: ArrayLike) -> Statistic:
    """A mean over each row's tokens or other targets. It compares only with one that has as many of them."""
    return replace(ratio(rows, sums, targets), over=f"{np.sum(targets):.0f} targets")


def mean(rows: Sequence[int], values: ArrayLike, scale: Scale = "share") -> Statistic:
    each = np.asarray(values, np.float64)
    return Statistic(rows, lambda counts: quotient(counts @ each, counts.sum(axis=1), math.nan), scale)


def of_sums(rows: Sequence[int], table: ArrayLike, function: Callable[[Floats], float], scale: Scale) -> Statistic:
    """For a corpus-level score, which is a function of the sums of the table's columns."""
    entries = np.asarray(table, np.float64)
    return Statistic(rows, lambda counts: np.array([function(sums) for sums in counts @ entries]), scale)


def of_samples(rows: Sequence[int], function: Callable[[list[int]], float]) -> Statistic:
    """For any other score. `function` gets the positions of a sample's entries, each as often as it counts."""

    def compute(counts: Floats) -> Floats:
        samples = (np.repeat(np.arange(len(rows)), own.astype(np.int64)).tolist() for own in counts)
        return np.array([function(sample) if sample else math.nan for sample in samples], np.float64)

    return Statistic(rows, compute)


def macro_f1(rows: Sequence[int], true: Any, predicted: Any, counts_absent: bool) -> Statistic:
    """Takes sparse matrices of 0 and 1, with a column for each class.

    With `counts_absent`, a class that is neither true nor predicted anywhere scores 0. Otherwise it is left out.
    """
    right = 2 * true.multiply(predicted)
    either = true + predicted

    def compute(counts: Floats) -> Floats:
        totals = counts @ either
        classes = true.shape[1] if counts_absent else np.count_nonzero(totals, axis=1).clip(min=1)
        return np.asarray(quotient(counts @ right, totals).sum(axis=1) / classes)

    return Statistic(rows, compute, "share")


def correlations(rows: Sequence[int], first: ArrayLike, second: ArrayLike, empty: float) -> dict[str, Statistic]:
    """They are `empty` where either side is constant."""
    x = np.asarray(first, np.float64)
    y = np.asarray(second, np.float64)
    if not (np.ptp(x) > 0 and np.ptp(y) > 0):
        return dict.fromkeys(("pearson", "spearman"), constant(empty))
    return {
        "pearson": Statistic(rows, lambda counts: _pearson(counts, x, y), "correlation"),
        "spearman": Statistic(
            rows, lambda counts: _pearson(counts, _ranks(counts, x), _ranks(counts, y)), "correlation"
        ),
    }


def roc_auc(rows: Sequence[int], is_positive: ArrayLike, scores: ArrayLike) -> Statistic:
    """A tie counts half."""
    flags = np.asarray(is_positive, np.float64)
    values = np.asarray(scores, np.float64)

    def compute(counts: Floats) -> Floats:
        positives = counts @ flags
        below = (counts * _ranks(counts, values)) @ flags - positives**2 / 2
        return quotient(below, positives * (counts.sum(axis=1) - positives), math.nan)

    return Statistic(rows, compute, "share")


def average_precision(rows: Sequence[int], true: NDArray[Any], scores: NDArray[Any]) -> Statistic:
    """Micro-averaged, over matrices of shape (rows, classes)."""
    order = np.argsort(-scores.ravel(), kind="stable")
    owners = order // scores.shape[1]
    ranked = scores.ravel()[order]
    hits = np.flatnonzero(true.ravel()[order])
    # Precision is taken after the last of equal scores.
    ends = np.searchsorted(-ranked, -ranked[hits], side="right")
    hits_at_ends = np.searchsorted(hits, ends)

    def one(counts: Floats) -> float:
        each = counts[owners]
        found = each[hits]
        precision = quotient(found.cumsum()[hits_at_ends - 1], each.cumsum()[ends - 1])
        return float(found @ precision / max(found.sum(), 1))

    return Statistic(rows, lambda counts: np.array([one(own) for own in counts]), "share")


def _pearson(counts: Floats, x: Floats, y: Floats) -> Floats:
    shares = quotient(counts, counts.sum(axis=1, keepdims=True))
    x = x - (shares * x).sum(axis=1, keepdims=True)
    y = y - (shares * y).sum(axis=1, keepdims=True)
    spread = np.sqrt((shares * x * x).sum(axis=1) * (shares * y * y).sum(axis=1))
    return quotient((shares * x * y).sum(axis=1), spread, math.nan)


def _ranks(counts: Floats, values: Floats) -> Floats:
    """For each resample and entry: how many entries are smaller, and half of those that are equal."""
    order = np.argsort(values, kind="stable")
    below = np.pad(counts[:, order].cumsum(axis=1), ((0, 0), (1, 0)))
    first = np.searchsorted(values[order], values, side="left")
    after = np.searchsorted(values[order], values, side="right")
    return np.asarray((below[:, first] + below[:, after]) / 2)
