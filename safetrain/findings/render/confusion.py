"""A confusion matrix that a page can show, however many classes there are."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_MOST_CLASSES = 12
_MOST_PAIRS = 40


@dataclass(frozen=True)
class Matrix:
    """`rows` has each class with its cells: a count, and its share of the row. With `others`, a last one has the rest.

    `pairs` are the commonest confusions of all classes.
    """

    names: list[str]
    rows: list[tuple[str, list[tuple[int, float]]]]
    others: bool
    pairs: list[Mapping[str, Any]]


def matrix_of(confusion: Sequence[Mapping[str, Any]]) -> Matrix:
    """Of many classes it keeps those of the commonest confusions, next to each other."""
    counts = Counter({(each["expected"], each["given"]): each["count"] for each in confusion})
    pairs = sorted((each for each in confusion if each["expected"] != each["given"]), key=lambda each: -each["count"])
    every = list(dict.fromkeys(each[side] for side in ("expected", "given") for each in confusion))
    others = len(every) > _MOST_CLASSES
    confused = [each[side] for each in pairs for side in ("expected", "given")]
    names = list(dict.fromkeys([*confused, *every]))[:_MOST_CLASSES] if others else every
    rows = []
    for name in names:
        total = sum(each["count"] for each in confusion if each["expected"] == name)
        cells = [counts[name, given] for given in names]
        cells += [total - sum(cells)] if others else []
        rows.append((name, [(count, count / max(total, 1)) for count in cells]))
    return Matrix(names, rows, others, pairs[:_MOST_PAIRS] if others else [])
