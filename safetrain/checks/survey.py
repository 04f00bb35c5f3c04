"""Every row of somebody else's data sets, through their own collator."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from safetrain.checks.behaviour.batch_checker import BatchChecker
from safetrain.checks.behaviour.failures import Slip, Tally
from safetrain.checks.behaviour.named_batch import NamedBatch
from safetrain.checks.behaviour.padding import PaddingTest
from safetrain.checks.rules.leaks import leak
from safetrain.checks.rules.ranges import InTable
from safetrain.checks.rules.statistics import SAMPLED_ROWS, DatasetStatistics
from safetrain.data.names import TEXT_NAMES, named
from safetrain.data.violations import Cause
from safetrain.findings import Example, Finding
from safetrain.findings.text import describe_error, listed

Collate = Callable[[list[Any]], Any]

# Past this many rows that each take a forward pass to find, the cause is plain and the count is not worth the wait.
_MOST_UNRULED = 100
_ROWS_TO_TELL_ONE_CLASS = 16
_UNBATCHABLE = Cause(
    "malformed-row",
    "row makes the collator raise an error",
    "rows make the collator raise an error",
    advice="correct the rows or the collator",
)


@dataclass
class Seen:
    """Of one split."""

    rows: int = 0
    classes: Counter[int] = field(default_factory=Counter)
    first_of_class: dict[int, int] = field(default_factory=dict)
    hashes: list[int] = field(default_factory=list)
    has_targets: bool = False


class Survey:
    def __init__(self, checker: BatchChecker) -> None:
        self.checker, self.tally = checker, Tally()
        self.splits: dict[str, Seen] = {}
        self.stopped_early = False
        # Of the first split: valid batches for the dry run, and what the model must have been trained on.
        self.valid: list[NamedBatch] = []
        self.largest: NamedBatch | None = None
        self.names: list[str] = []
        self.highest_id = 0
        self._padding = PaddingTest(checker.checked)
        self._statistics: DatasetStatistics | None = None
        self.texts: list[str] = []

    def take(self, split: str, groups: Iterable[list[Any]], collate: Collate, sound_batches: int = 1) -> None:
        seen, is_first = self.splits.setdefault(split, Seen()), len(self.splits) == 1
        for rows in groups:
            if self.tally.unruled >= _MOST_UNRULED:
                self.stopped_early = True
                return
            sheet, slips = examine(self.checker, rows, collate)[1:]
            for slip in slips:
                self.tally.add(slip, split, seen.rows + slip.place)
            if sheet is None:
                seen.hashes += [0] * len(rows)
            else:
                self._count(seen, sheet)
            if sheet is not None and is_first:
                self._study(sheet, rows, Example(split, row=seen.rows))
                if all(slip.cause.severity != "error" or slip.cause.code in STILL_RUNS for slip in slips):
                    self._keep(sheet, Example(split, row=seen.rows), sound_batches)
            seen.rows += len(rows)

    def _count(self, seen: Seen, sheet: NamedBatch) -> None:
        seen.hashes += fingerprints(sheet)
        labels, ignored = sheet.columns.get("labels"), self.checker.conventions.ignored
        seen.has_targets |= labels is None or bool((labels.values != ignored).any())
        for place, label in enumerate(self._class_labels(sheet)):
            if label >= 0:
                seen.classes[label] += 1
                seen.first_of_class.setdefault(label, seen.rows + place)

    def _class_labels(self, sheet: NamedBatch) -> list[int]:
        """Where the loss takes one class a row, and nothing else. Those that it has no class for are -1."""
        bounds = {r.column: r.bound.limit for r in self.checker.rules if isinstance(r, InTable) and r.role == "labels"}
        [(name, limit), *others] = list(bounds.items()) or [("", 0)]
        if others or name not in sheet.tensors or sheet.tensors[name].shape != (sheet.count,):
            return []
        return [label if label < limit else -1 for label in sheet.tensors[name].tolist()]

    def _study(self, sheet: NamedBatch, rows: list[Any], first: Example) -> None:
        self._statistics = self._statistics or DatasetStatistics(
            self.checker.conventions, self.checker.checked.tokenizer
        )
        self.names = self.names or list(sheet.tensors)
        if "input_ids" not in sheet.integers:
            return
        self.highest_id = max(self.highest_id, int(sheet.columns["input_ids"].values.max()))
        if not self._statistics.is_complete:
            self._statistics.add(sheet.columns)
        if len(self.texts) == first.row and len(self.texts) < SAMPLED_ROWS and sheet.has_rows("input_ids"):
            self.texts += [text for row in rows if (text := text_of(row)) is not None]

    def _keep(self, sheet: NamedBatch, first: Example, most: int) -> None:
        self._padding.add(sheet, self.checker.conventions, first)
        self.valid += [sheet] * (len(self.valid) < most)
        if self.largest is None or _size(sheet) > _size(self.largest):
            self.largest = sheet

    def findings(self) -> list[Finding]:
        """Those that no single row shows."""
        (first, train), *others = self.splits.items()
        ruled = {cause.code for cause, _ in self.tally.slips()}
        found = [*self._padding.findings(), *self._classes()]
        if self.checker.measures_classes:
            why = "with num_labels=1 the model measures a distance, and does not choose a class"
            fix = "set num_labels to the number of classes, or make the labels floats for a regression"
            found.append(Finding("task-mismatch", "error", "integer labels go to a regression loss", fix, why))
        if self._statistics is not None:
            found += self._statistics.findings(lambda row: Example(first, row=row), self.texts[:SAMPLED_ROWS])
        for split, seen in self.splits.items():
            if seen.rows and self.names and not seen.has_targets and not ruled & {"no-target-tokens", "malformed-row"}:
                message = (
                    f"every label of the {split} split is {self.checker.conventions.ignored}, which the loss ignores"
                )
                found.append(
                    Finding(
                        "no-target-tokens",
                        "error",
                        message,
                        "correct the labels",
                        "",
                        seen.rows,
                        (),
                        (Example(split, row=0, column="labels"),),
                    )
                )
        for split, seen in others:
            where = lambda row, split=split: Example(split, row=row)  # noqa: E731
            found += leak(split, np.array(seen.hashes, np.uint64), np.array(train.hashes, np.uint64), where)
        return found

    def _classes(self) -> Iterator[Finding]:
        (first, train), *others = self.splits.items()
        if len(train.classes) == 1 and train.classes.total() >= _ROWS_TO_TELL_ONE_CLASS:
            message = f"every row of the {first} split has the same label, {next(iter(train.classes))}"
            fix = "look at how the labels were made; the first rows of a sorted file are no sample"
            yield Finding("suspicious-labels", "warning", message, fix, examples=(Example(first, row=0),))
        for split, seen in others if train.classes else ():
            if new := sorted(set(seen.classes) - set(train.classes)):
                message = f"the {split} split has labels that no training row has: {listed(new)}"
                example = Example(
                    split, row=seen.first_of_class[new[0]], value=str(new[0]), detail=f"has the label {new[0]}"
                )
                yield Finding(
                    "suspicious-labels",
                    "warning",
                    message,
                    "give labels their ids by one map for all splits",
                    examples=(example,),
                )


# A batch with one of these still runs.
STILL_RUNS = ("padding-in-loss", "labels-shifted", "answer-span-invalid")


def examine(checker: BatchChecker, rows: list[Any], collate: Collate) -> tuple[Any, NamedBatch | None, list[Slip]]:
    """A batch, and what is wrong with its rows. There is no sheet if the collator raised an error."""

    def fresh(some: Sequence[Any]) -> list[Any]:
        # Collators take keys out of the rows that they are given.
        return [dict(row) if type(row) is dict else row for row in some]

    try:
        batch = collate(fresh(rows))
    except Exception as error:  # The user's collator may raise anything.
        return None, None, _unbatchable(error, len(rows), lambda places: collate(fresh([rows[at] for at in places])))
    sheet = checker.checked.sheet(batch, len(rows))
    return batch, sheet, checker.inspect(sheet, lambda place: collate(fresh([rows[place]])))


def _unbatchable(error: Exception, count: int, collate: Callable[[list[int]], Any]) -> list[Slip]:
    def fails(places: list[int]) -> bool:
        try:
            collate(places)
        except Exception:
            return True
        return False

    everyone = list(range(count))
    # A row that fails alone; or else one without which the others go together.
    guilty = [at for at in everyone if fails([at])] or [
        at for at in everyone if count > 2 and not fails(everyone[:at] + everyone[at + 1 :])
    ]
    return [Slip(_UNBATCHABLE, place, Example(detail=describe_error(error))) for place in guilty or everyone]


def fingerprints(sheet: NamedBatch) -> list[int]:
    """A number for each row's tokens, whatever its padding; 0 where the row cannot be told."""
    name = "input_ids" if "input_ids" in sheet.tensors else next(iter(sheet.tensors), "")
    if not name or not sheet.has_rows(name) or sheet.tensors[name].dim() < 2:
        return [0] * sheet.count
    cells, mask = sheet.columns[name], sheet.columns.get("attention_mask")
    rows = [
        cells.row(at)[mask.row(at) != 0] if mask and cells.lines_up_with(mask) else cells.row(at)
        for at in range(sheet.count)
    ]
    return [xxhash.xxh3_64_intdigest(row.tobytes()) for row in rows]


def _size(sheet: NamedBatch) -> int:
    return sum(each.numel() for each in sheet.tensors.values())


def text_of(row: Any) -> str | None:
    """The text that a tokenised row says it was made from."""
    if not isinstance(row, Mapping) or "input_ids" not in row:
        return None
    texts = [row[name] for name in named([key for key in row if isinstance(key, str)], TEXT_NAMES)]
    return texts[0] if len(texts) == 1 and isinstance(texts[0], str) and " " in texts[0] else None
