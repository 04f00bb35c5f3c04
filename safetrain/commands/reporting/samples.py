"""What the report shows of the data."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from safetrain.data.rows import Rows
from safetrain.tasks.core.base import BaseTask
from safetrain.tasks.core.batch import IGNORED
from safetrain.tasks.core.language_model import marked
from safetrain.tasks.preprocessing.tokenise import FULL_LENGTH, FULL_TARGET_LENGTH

_BINS = 30


def length_histograms(task: BaseTask, rows: Rows) -> dict[str, dict[str, list[int]]]:
    sides = {"tokens": (FULL_LENGTH, "input_ids")} if "input_ids" in rows.columns else {}
    sides |= (
        {"target tokens": (FULL_TARGET_LENGTH, "labels")}
        if task.has_decoder_labels and "labels" in rows.columns
        else {}
    )
    histograms = {}
    for side, (uncut, column) in sides.items():
        histograms[side] = rows.fact(("histogram", uncut, column), partial(_histogram, rows, uncut, column))
    return histograms


def _histogram(rows: Rows, uncut: str, column: str) -> dict[str, list[int]]:
    """The rows of one source may have been cut, and those of another not."""
    parts = [own.values(uncut) if uncut in own.columns else own.lengths(column) for own in rows.by_source]
    longest = max(int(lengths.max(initial=0)) for lengths in parts)
    step = longest // _BINS + 1
    counts = np.sum([np.bincount(lengths // step, minlength=longest // step + 1) for lengths in parts], axis=0)
    return {"edges": [step * n for n in range(len(counts) + 1)], "counts": counts.tolist()}


def label_counts(task: BaseTask, splits: Mapping[str, Rows]) -> dict[str, dict[str, int]]:
    classes = getattr(task, "classes", None)
    return {split: dict(classes.sizes(split)) for split in splits if split in classes.counts} if classes else {}


def encoded_example(task: BaseTask, rows: Rows) -> str | None:
    """For a task that does not show a row of its own."""
    if not task.head.reads_text:
        return None
    row = task.example(rows, 0, (0, 0))
    ids = row["input_ids"]
    labels = row.get("labels")
    trained = np.zeros(len(ids), bool)
    if labels is not None and task.head.labels_per_token and not task.has_decoder_labels:
        trained = labels != IGNORED
    elif labels is not None and task.head.targets == "span":
        trained[labels[0] : labels[1] + 1] = True
    return marked(task.spec.tokenizer, ids, trained)
