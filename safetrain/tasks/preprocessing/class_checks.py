"""What can be wrong with class labels."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from rich.text import Text

from safetrain.data.rows import Mask, Rows
from safetrain.data.violations import Cause, Violation, violations_at
from safetrain.findings import Example, Finding, Severity
from safetrain.findings.commands import override
from safetrain.findings.text import counted, listed, shorten
from safetrain.tasks.preprocessing.classes import Classes

_DECIMAL = re.compile(r"[-+]?\d*[.,]\d+")
_MANY_CLASSES = 20


def has_label(rows: Rows, labels: list[str]) -> Mask:
    """The rows that have one of the labels, alone or in a list."""

    def holds(array: pa.Array) -> pa.Array:
        if not pa.types.is_nested(array.type):
            return pc.is_in(array, pa.array(labels, array.type))
        parents = pc.list_parent_indices(array).filter(holds(pc.list_flatten(array)))
        return pa.array(np.bincount(parents.to_numpy(), minlength=len(array)) > 0)

    return rows.where("label", holds, ("one of", labels))


def stray_labels(rows: Rows, classes: Classes) -> list[Violation]:
    """Rows whose label is no class, a violation for each kind of fix."""
    causes: dict[Cause, list[str]] = defaultdict(list)
    for label, class_id in classes.ids[rows.split].items():
        if not classes.is_valid(class_id):
            causes[_cause(label, class_id, classes)].append(label)
    column = rows.user_column("label")
    width = len(classes.names)

    def explain(index: int) -> Example:
        cell = rows.record(index, ["label"])["label"]
        valid = classes.valid_ids(rows.split)
        label = next(each for each in cell if each not in valid) if isinstance(cell, list) else cell
        if classes.labels_are_ids:
            detail = f"{column} is {label}; the {width} classes have ids from 0 to {width - 1}"
        else:
            detail = f"{column} is {shorten(label)!r}; the {width} classes are {listed(classes.names, 4)}"
        return rows.example(index, column, label, detail)

    return [f for cause, labels in causes.items() for f in violations_at(cause, rows, has_label(rows, labels), explain)]


def _cause(label: str, class_id: int | None, classes: Classes) -> Cause:
    width = len(classes.names)
    one, many = (f"{subject} a label that is not one of the {width} classes" for subject in ("row has", "rows have"))
    if label.startswith("-") and label[1:].isdigit():
        why = "the loss ignores only -100, and any other negative label overruns the head"
        return Cause("label-out-of-range", one, many, why, override("data.unlabelled", label), "correct the labels")
    if class_id is None:
        return Cause("label-out-of-range", one, many, advice="correct the labels, or add the class to data.labels")
    ids = {i for table in classes.ids.values() for i in table.values() if i is not None}
    why = f"the model's head has {width} outputs"
    if 0 not in ids:
        why += "; no row has class 0, so the labels may count from 1"
    # A wider head fixes ids near its edge. For a wild one it would only hide the mistake.
    plausible = max(ids) < 2 * max(width, len(ids))
    setting = f"model.config.num_labels={max(ids) + 1}" if plausible else ""
    return Cause("label-out-of-range", one, many, why, setting, "correct the labels")


def suspicious_classes(splits: Mapping[str, Rows], classes: Classes, declared: bool) -> list[Finding]:
    train = splits["train"]
    column = train.user_column("label")
    trained = classes.sizes("train")
    decimals = sum(_DECIMAL.fullmatch(name) is not None for name in trained)
    if not declared and len(trained) > _MANY_CLASSES and decimals > len(trained) / 2:
        message = f"the column {column} holds measurements or lists, and not classes: {listed(map(repr, trained), 3)}"
        fix = "task=regression for measurements, task=multilabel for lists, or name the classes in data.labels"
        return [Finding("task-mismatch", "error", message, fix)]
    if len(trained) > max(_MANY_CLASSES, 0.9 * len(train)):
        message = f"the column {column} has {len(trained):,} different values in {len(train):,} training rows"
        return [Finding("suspicious-labels", "error", message, "set data.label to the column that holds the class")]
    strays = any(not classes.is_valid(class_id) for class_id in classes.ids["train"].values())
    if len(trained) == 1 and not strays:
        message = f"every training row has the same label, {shorten(next(iter(trained)))!r}"
        return [Finding("suspicious-labels", "error", message, "set data.label, or add rows of the other classes")]
    return doubtful_classes(splits, classes)


def doubtful_classes(splits: Mapping[str, Rows], classes: Classes) -> list[Finding]:
    return [*_lookalikes(classes), *_untrained(splits, classes)]


def _plain_spelling(name: str) -> str:
    """Without letter case, a last full stop, and what cannot be seen: colour codes and zero-width characters."""
    # `from_ansi` would drop all that comes before a carriage return.
    uncoloured = Text.from_ansi(" ".join(name.split())).plain
    visible = "".join(character for character in uncoloured if unicodedata.category(character) != "Cf")
    return " ".join(unicodedata.normalize("NFKC", visible).casefold().split()).rstrip(".")


def _lookalikes(classes: Classes) -> list[Finding]:
    spellings = defaultdict(list)
    for name in classes.names:
        spellings[_plain_spelling(name)].append(repr(name))
    alike = [" and ".join(names) for names in spellings.values() if len(names) > 1]
    message = (
        f"some labels differ only in case or in how they are typed, and count as separate classes: {listed(alike, 3)}"
    )
    return [Finding("suspicious-labels", "warning", message, "spell each class one way")] if alike else []


def _untrained(splits: Mapping[str, Rows], classes: Classes) -> list[Finding]:
    findings = []
    trained = classes.sizes("train")
    for split in classes.counts:
        scored = classes.sizes(split)
        new = [name for name in scored if name not in trained]
        if new:
            message = (
                f"the {split} split has {counted(len(new), 'class', 'classes')} that no training row has: {listed(new)}"
            )
            fix = "spell the labels alike in every split, or add training rows of these classes"
            severity: Severity = "error" if len(new) == len(scored) else "warning"
            spellings = [label for label, at in classes.ids[split].items() if at == classes.names.index(new[0])]
            rows = splits[split]
            found: list[int] = np.flatnonzero(has_label(rows, spellings)).tolist() if "label" in rows.columns else []
            examples = tuple(rows.example(at, detail=f"has the label {shorten(new[0])}") for at in found[:1])
            findings.append(Finding("suspicious-labels", severity, message, fix, examples=examples))
    return findings
