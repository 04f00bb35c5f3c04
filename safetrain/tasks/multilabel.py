"""Any number of classes for each text, or pair of texts."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from safetrain.config.metrics import LOSS, Metric
from safetrain.data.cells import TEXTS
from safetrain.data.columns import find_column
from safetrain.data.rows import Mask, Rows
from safetrain.data.source import Source
from safetrain.data.violations import Cause, Violation, violations_at
from safetrain.findings import Example, Finding, refusal
from safetrain.findings.commands import override
from safetrain.findings.text import listed
from safetrain.models.hub import HfModel
from safetrain.models.spec import Head
from safetrain.scores.statistic import Statistic, mean
from safetrain.tasks.core.base import Answer, Outputs, Scored, Scores, only
from safetrain.tasks.core.batch import Batch
from safetrain.tasks.core.labelled import LABEL_FILES, SEQUENCE_HEAD, Labelled
from safetrain.tasks.metrics.classes import USUAL_THRESHOLD, multilabel_scores
from safetrain.tasks.preprocessing.class_checks import doubtful_classes, stray_labels
from safetrain.tasks.preprocessing.classes import declared_names, find_classes, label_counts, set_classes

SEPARATORS = ",;|"
_FLAGS = {**dict.fromkeys(("0", "0.0", "false", "no"), False), **dict.fromkeys(("1", "1.0", "true", "yes"), True)}
_NOT_FLAGS = Cause(
    "task-mismatch",
    "row has a label other than 0 and 1",
    "rows have a label other than 0 and 1",
    "each class of a multilabel task is on or off, and the loss would take any other value without a word",
    advice="correct the labels",
)


class Multilabel(Labelled):
    """A row's labels come as a list, as text with separators, or as a 0 or 1 for each class."""

    name = "multilabel"
    head = Head(*SEQUENCE_HEAD, "scores")
    own_settings = frozenset({"text_pair", "label", "labels", "label_separator", *LABEL_FILES})
    reported = (LOSS, Metric("micro_f1"), Metric("macro_f1"), Metric("accuracy"), Metric("average_precision"))
    label_kind = "classes"
    problem_type = "multi_label_classification"

    # How the first split spells its labels; the others must do likewise.
    _flag_names: list[str] | None = None
    _separator: str | None = None

    def label_columns(self, source: Source, taken: tuple[str, ...]) -> tuple[str, ...]:
        given = self.options.data.label
        if isinstance(given, list):
            return tuple(find_column(source, "data.label", name) for name in given)
        return super().label_columns(source, taken)

    def normalise_labels(self, rows: Rows) -> tuple[Rows, list[Violation]]:
        if not self.labelled:
            return rows, []
        if rows.split == "train" or self.purpose != "train":
            self._flag_names = self._find_flag_names(rows)
        names = self._flag_names
        if names is None:
            self._separator = self._separator or self._find_separator(rows)
            return rows.with_column("label", ("split", self._separator), lambda batch: self._split(batch["label"])), []

        def chosen(batch: pa.RecordBatch) -> pa.Array:
            pairs = (zip(names, cell or (), strict=False) for cell in batch["label"].to_pylist())
            return pa.array(([name for name, flag in own if _FLAGS.get((flag or "").lower())] for own in pairs), TEXTS)

        def explain(index: int) -> Example:
            cell = rows.record(index, ["label"])["label"]
            return rows.example(index, rows.user_column("label"), cell, listed(cell))

        named = rows.with_column("label", ("flags", names), chosen)
        return named, violations_at(_NOT_FLAGS, named, ~_are_flags(rows, len(names)), explain)

    def _find_flag_names(self, rows: Rows) -> list[str] | None:
        columns = rows.roles["label"].columns
        if len(columns) > 1:
            return list(columns)
        width = len(next(rows.cells("label"), ()))
        # A list of ids has no repeats, and is seldom as long as the next one.
        if width < 2 or _are_flags(rows, width).sum() <= len(rows) / 2:
            return None
        names = declared_names(self.options.data.labels, self.spec) or [str(i) for i in range(width)]
        if len(names) != width:
            message = f"each row has {width} flags, and there are {len(names)} classes"
            raise refusal("task-mismatch", message, "list one name for each flag in data.labels")
        return names

    def _find_separator(self, rows: Rows) -> str | None:
        if self.options.data.label_separator is not None or rows.lengths("label").max(initial=0) > 1:
            return self.options.data.label_separator
        declared = set(declared_names(self.options.data.labels, self.spec) or ())
        texts = "".join(label_counts(rows).keys() - declared)
        found = [each for each in SEPARATORS if each in texts]
        if len(found) > 1:
            fix = ", or ".join(override("data.label_separator", each) for each in found)
            raise refusal("unreadable-data", f"the labels in {rows.source.file} can be split in more than one way", fix)
        return found[0] if found else None

    def _split(self, labels: pa.Array) -> pa.Array:
        def split(cell: list[str] | None) -> list[str]:
            parts = (
                part for label in cell or () for part in (label.split(self._separator) if self._separator else [label])
            )
            return list(dict.fromkeys(filter(None, map(str.strip, parts))))

        return pa.array(map(split, labels.to_pylist()), TEXTS)

    def fit_head(self, splits: Mapping[str, Rows]) -> list[Finding]:
        declared = self.options.data.labels or self._flag_names
        self.classes = find_classes(splits, declared, self.spec, self.head, self.tokenised)
        self.labels = self.classes.names
        if len(self.labels) < 2:
            message = f"the column {next(iter(splits.values())).user_column('label')} has fewer than two classes"
            raise refusal("task-mismatch", message, "set data.label to the column that holds the labels")
        set_classes(self.spec, self.labels)
        if "train" not in splits:
            return []
        sizes = np.array([self.classes.sizes("train").get(name, 0) for name in self.labels])
        self.spec.prior = tuple(np.log((sizes + 1) / (np.maximum(len(splits["train"]) - sizes, 0) + 1)).tolist())
        return [*doubtful_classes(splits, self.classes), *self._never_several(splits["train"])]

    def _never_several(self, train: Rows) -> list[Finding]:
        if train.lengths("label").min() != 1 or train.lengths("label").max() != 1:
            return []
        fix = "task=classification, or set data.label_separator to what stands between a row's labels"
        return [Finding("suspicious-labels", "warning", "every training row has exactly one label", fix)]

    def encode(self, rows: Rows) -> tuple[Rows, list[Violation]]:
        encoded, violations = super().encode(rows)
        if not self.labelled:
            return encoded, violations
        ids = self.classes.ids_for(rows)
        width = len(self.classes.names)

        def flags(batch: pa.RecordBatch) -> pa.Array:
            table = np.zeros((batch.num_rows, width), np.float32)
            for line, cell in zip(table, batch["label"].to_pylist(), strict=True):
                line[[ids[label] for label in cell if ids.get(label, -1) >= 0]] = 1
            return pa.FixedSizeListArray.from_arrays(table.ravel(), width)

        encoded = encoded.with_column("labels", (ids, width), flags)
        return encoded, [*violations, *stray_labels(encoded, self.classes)]

    def score(self, model: HfModel, batch: Batch, rows: Rows, in_lockstep: bool) -> Scored:
        sums, output = self.forward(model, batch)
        return Scored(sums, list(output.logits.float().sigmoid().cpu().numpy()), self.row_sums(output, batch))

    def true_and_scores(self, rows: Rows, outputs: Outputs) -> tuple[Mask, NDArray[Any]]:
        """Both have the shape (rows, classes)."""
        true = np.stack([rows.record(index, ["labels"])["labels"] for index in outputs]).astype(bool)
        return true, np.nan_to_num(np.stack(list(outputs.values())))

    def score_split(self, rows: Rows, outputs: Outputs, loss: Statistic) -> Scores:
        return multilabel_scores(list(outputs), *self.true_and_scores(rows, outputs))

    def trivial_rules(self, rows: Rows, outputs: Outputs, train: Rows) -> dict[str, Scores]:
        """It gives every row the classes that most rows have, or else the commonest one."""
        true = self.true_and_scores(rows, outputs)[0]
        shares = self._shares(train)
        losses = -np.log(np.where(true, shares, 1 - shares).clip(min=1e-12)).mean(axis=1)
        guess = np.where(np.isin(self.classes.names, self.trivial_prediction(train)), 1 + shares, shares)
        scores = multilabel_scores(list(outputs), true, np.broadcast_to(guess, true.shape))
        return {"commonest labels": {"loss": mean(list(outputs), losses, "positive"), **scores}}

    def trivial_prediction(self, train: Rows) -> list[str]:
        shares = self._shares(train)
        return self._names(shares) or [self.classes.names[shares.argmax()]]

    def _shares(self, train: Rows) -> NDArray[Any]:
        sizes = self.classes.sizes(train.split)
        return np.array([(sizes.get(name, 0) + 0.5) / (len(train) + 1) for name in self.classes.names])

    def _names(self, scores: NDArray[Any]) -> list[str]:
        return [self.classes.names[at] for at in np.flatnonzero(scores > USUAL_THRESHOLD)]

    def prediction_and_reference(self, rows: Rows, outputs: Outputs) -> tuple[Any, Any]:
        return self._names(only(outputs)), self._names(rows.record(min(outputs), ["labels"])["labels"])

    def doubt(self, rows: Rows, outputs: Outputs) -> Answer:
        """For `audit`. A row is as doubtful as the class on which the model disagrees most."""
        true = rows.record(min(outputs), ["labels"])["labels"]
        scores = only(outputs)
        return Answer(", ".join(self._names(true)), ", ".join(self._names(scores)), float(np.abs(true - scores).max()))

    def prediction(self, rows: Rows, outputs: Outputs) -> dict[str, Any]:
        scores = dict(zip(self.classes.names, only(outputs).tolist(), strict=True))
        chosen = [name for name, score in scores.items() if score > self.thresholds.get(name, USUAL_THRESHOLD)]
        return {"prediction": chosen, "score": [scores[name] for name in chosen], "scores": scores}

    def answers(self, rows: Rows, outputs: Outputs) -> Answer:
        true = rows.record(min(outputs), ["labels"])["labels"]
        scores = only(outputs)
        expected = self._names(true)
        given = self._names(scores)
        wanted, found = (frozenset((name, 0) for name in names) for names in (expected, given))
        return Answer(
            ", ".join(expected), ", ".join(given), float(np.abs(true - scores).sum()) * (wanted != found), wanted, found
        )


def _are_flags(rows: Rows, width: int) -> Mask:
    def test(labels: pa.Array) -> pa.Array:
        return pa.array([len(cell) == width and all(f.lower() in _FLAGS for f in cell) for cell in labels.to_pylist()])

    return rows.where("label", test, ("flags", width))
