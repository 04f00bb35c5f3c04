"""Scored rows that also stand in the training set."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from safetrain.data.holdout import INPUTS, row_hashes
from safetrain.data.rows import Rows
from safetrain.findings import Example, Finding
from safetrain.findings.finding import MAX_EXAMPLES
from safetrain.findings.text import counted

# Any two samples of real text share a few short rows, such as "Thanks!", and these move no score.
_HANDFUL = 5
_SMALL_SHARE = 0.02
# In a running text, a line this short is a heading or a separator.
_SHORTEST_LINE = 80


def leak(
    split: str, scored: NDArray[np.uint64], trained: NDArray[np.uint64], where: Callable[[int], Example]
) -> list[Finding]:
    """Rows are given as hashes. 0 stands for one that is not compared."""
    shared = np.flatnonzero(np.isin(scored, trained) & (scored != 0))
    if not len(shared):
        return []
    message = (
        f"{counted(len(shared), f'{split} row is', f'{split} rows are')} also in the training set, of {len(scored):,}"
    )
    examples = tuple(replace(where(int(index)), detail="is also a training row") for index in shared[:MAX_EXAMPLES])
    if len(shared) <= max(_SMALL_SHARE * len(scored), min(_HANDFUL, len(scored) / 10)):
        return [Finding("split-leak", "note", message, count=len(shared), examples=examples[:1])]
    why = "the scores would show memory as well as learning"
    fix = "remove them from one of the two"
    return [Finding("split-leak", "warning", message, fix, why, len(shared), (), examples)]


def leaks_between(splits: Mapping[str, Rows]) -> list[Finding]:
    """A split that was held out of the training file has been kept apart already."""
    train = splits.get("train")
    others = {split: rows for split, rows in splits.items() if train is not None and rows.source is not train.source}
    if train is None or not others:
        return []
    trained = _hashes(train)
    return [finding for split, rows in others.items() for finding in leak(split, _hashes(rows), trained, rows.example)]


def _hashes(rows: Rows) -> NDArray[np.uint64]:
    columns = [name for name in INPUTS if name in rows.columns]
    if "media" in columns and rows.roles["media"].kind != "bytes":
        columns = []  # Equal paths under two folders are not equal files.
    hashes = row_hashes(rows, columns)
    if "text" in columns and rows.roles["text"].kind == "any text":
        hashes[rows.measure("text", lambda array: pc.utf8_length(array).fill_null(0)) < _SHORTEST_LINE] = 0
    return hashes
