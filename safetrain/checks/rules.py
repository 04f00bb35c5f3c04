"""The rules that rows and batches must keep, each written once against a model's limits."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from safetrain.data.faults import Cause
from safetrain.data.rows import Ints, Mask
from safetrain.models.limits import Bound, Limits
from safetrain.tasks.batch import IGNORED
from safetrain.tasks.budget import explain_length

# For each kind of input: the code, what a value is called, and what its table is called.
_KINDS = {
    "input_ids": ("token-id-out-of-range", "token id", "word table"),
    "decoder_input_ids": ("token-id-out-of-range", "decoder token id", "word table"),
    "token_type_ids": ("token-type-out-of-range", "segment id", "segment table"),
    "labels": ("label-out-of-range", "label", "label table"),
}


@dataclass(frozen=True)
class Ragged:
    """A column of integer lists, from Arrow or from a tensor: row i is values[offsets[i]:offsets[i + 1]]."""

    values: Ints
    offsets: Ints

    @property
    def lengths(self) -> Ints:
        return np.diff(self.offsets)

    def first_in_each_row(self, wrong: Mask) -> tuple[Ints, Ints]:
        """The rows that hold a wrong value, and where in `values` each one's first is."""
        places = np.flatnonzero(wrong)
        rows, first = np.unique(np.searchsorted(self.offsets, places, side="right") - 1, return_index=True)
        return rows, places[first]

    def count_in_each_row(self, marked: Mask) -> Ints:
        return np.diff(np.concatenate([[0], np.cumsum(marked)])[self.offsets])


@dataclass(frozen=True)
class Breach:
    """The rows that break a rule, with the value at fault in each, and a second number that explains it."""

    rows: Ints
    values: Ints
    context: Ints
    extreme: int = 0


Columns = Mapping[str, Ragged]


@dataclass(frozen=True)
class Rule(ABC):
    column: str

    @abstractmethod
    def apply(self, columns: Columns) -> Breach | None: ...

    @abstractmethod
    def cause(self) -> Cause: ...

    @abstractmethod
    def detail(self, value: int, context: int) -> str:
        """What is wrong with one row, to follow the column's name."""


def _cause(code: str, what: str, why: str, advice: str) -> Cause:
    return Cause(code, f"row has {what}", f"rows have {what}", why, advice=advice)


@dataclass(frozen=True)
class InTable(Rule):
    """`below` picks the side, since a negative id has other causes and cures than a large one."""

    bound: Bound
    below: bool

    def apply(self, columns: Columns) -> Breach | None:
        cells = columns[self.column]
        values = cells.values
        if not len(values) or (values.min() >= 0 if self.below else values.max() < self.bound.limit):
            return None
        wrong = values < 0 if self.below else values >= self.bound.limit
        rows, places = cells.first_in_each_row(wrong & (values != IGNORED) if self.column == "labels" else wrong)
        return Breach(rows, values[places], places - cells.offsets[rows], int(values.max())) if len(rows) else None

    def cause(self) -> Cause:
        code, value, table = _KINDS.get(self.column, ("index-out-of-range", f"value in {self.column}", "table"))
        limit, size = self.bound.limit, self.bound.size or self.bound.limit
        why = f"{self.bound.table or f'the {table}'} has {size} row{'s' if size != 1 else ''}"
        if not self.below:
            what = f"a {value} that the model's {table} lacks (it takes 0 to {limit - 1})"
            return _cause(code, what, why, f"make every {value} less than {limit}")
        if self.column == "labels":
            return _cause(code, "a negative label", f"{why}, and the loss ignores only -100", "write -100 for no label")
        return _cause(code, f"a negative {value}", why, "keep -100 to the labels, and pad inputs with the pad id")

    def detail(self, value: int, context: int) -> str:
        return f"has {value} at position {context}; the table has {self.bound.limit} ids, 0 to {self.bound.limit - 1}"


@dataclass(frozen=True)
class FitsPositions(Rule):
    """`free_padding` is the pad id, where the model gives masked padding no position."""

    bound: Bound
    why: str
    free_padding: int | None = None

    def apply(self, columns: Columns) -> Breach | None:
        cells, mask = columns[self.column], columns.get("attention_mask")
        lengths = cells.lengths
        if lengths.max(initial=0) <= self.bound.limit:
            return None
        if self.free_padding is not None and mask is not None and np.array_equal(mask.offsets, cells.offsets):
            lengths = lengths - cells.count_in_each_row((cells.values == self.free_padding) & (mask.values == 0))
        rows = np.flatnonzero(lengths > self.bound.limit)
        return Breach(rows, lengths[rows], lengths[rows], int(lengths.max())) if len(rows) else None

    def cause(self) -> Cause:
        side, limit = "tokens" if self.column == "input_ids" else "target tokens", self.bound.limit
        what = f"more {side} than this model has positions for ({limit})"
        return _cause("sequence-too-long", what, self.why, f"cut the rows to {limit} tokens")

    def detail(self, value: int, context: int) -> str:
        return f"has {value} tokens; the limit is {self.bound.limit}"


@dataclass(frozen=True)
class FitsBudget(FitsPositions):
    """A length that the user set, which `why` names."""

    def cause(self) -> Cause:
        what, advice = (
            f"more tokens than {self.why} allows ({self.bound.limit})",
            f"cut the rows to {self.bound.limit} tokens",
        )
        return _cause("sequence-too-long", what, "tokenised rows are never cut", advice)


@dataclass(frozen=True)
class SameLength(Rule):
    other: str

    def apply(self, columns: Columns) -> Breach | None:
        own, others = columns[self.column].lengths, columns[self.other].lengths
        rows = np.flatnonzero(own != others)
        return Breach(rows, own[rows], others[rows]) if len(rows) else None

    def cause(self) -> Cause:
        what = f"{self.column} and {self.other} of different lengths"
        return _cause("malformed-row", what, "", f"give {self.column} one value for each token")

    def detail(self, value: int, context: int) -> str:
        return f"has {value} values; {self.other} has {context}"


@dataclass(frozen=True)
class HasTokens(Rule):
    """A row that is empty or wholly masked gives attention nothing to average over."""

    def apply(self, columns: Columns) -> Breach | None:
        cells = columns[self.column]
        counts = cells.count_in_each_row(cells.values != 0) if self.column == "attention_mask" else cells.lengths
        rows = np.flatnonzero(counts == 0)
        return Breach(rows, counts[rows], counts[rows]) if len(rows) else None

    def cause(self) -> Cause:
        return _cause("malformed-row", "no tokens to attend to", "", "remove the rows")

    def detail(self, value: int, context: int) -> str:
        return "is all zeros" if self.column == "attention_mask" else "is empty"


@dataclass(frozen=True)
class ZeroOrOne(Rule):
    def apply(self, columns: Columns) -> Breach | None:
        cells = columns[self.column]
        rows, places = cells.first_in_each_row((cells.values < 0) | (cells.values > 1))
        return Breach(rows, cells.values[places], places - cells.offsets[rows]) if len(rows) else None

    def cause(self) -> Cause:
        return _cause(
            "malformed-row", f"a value other than 0 and 1 in {self.column}", "", "write 1 for a token and 0 for padding"
        )

    def detail(self, value: int, context: int) -> str:
        return f"has {value} at position {context}"


def rules_for(columns: list[str], limits: Limits, labels_per_token: bool, has_targets: bool) -> list[Rule]:
    """The rules for rows with these integer columns. `has_targets` says that the labels are the decoder's side."""
    if "input_ids" not in columns:
        return [
            InTable(name, limits.values[name], below)
            for name in columns
            if name in limits.values
            for below in (False, True)
        ]
    rules: list[Rule] = [HasTokens("input_ids")]
    for column in columns:
        if bound := limits.values.get(column):
            rules += [InTable(column, bound, below=False), InTable(column, bound, below=True)]
        if column == "attention_mask":
            rules += [HasTokens(column), ZeroOrOne(column)]
        if column.startswith("decoder_") and has_targets and "labels" in columns:
            rules.append(SameLength(column, "labels"))
        elif column != "input_ids" and (column != "labels" or (labels_per_token and not has_targets)):
            rules.append(SameLength(column, "input_ids"))
    if limits.length:
        # Given position ids are checked against their table, but the model may have other limits on length.
        free = None if limits.padding_takes_positions or "position_ids" in columns else limits.pad_token_id
        rules.append(FitsPositions("input_ids", limits.length, explain_length(limits.length, limits), free))
    if limits.target_length and has_targets and "labels" in columns:
        rules.append(FitsPositions("labels", limits.target_length, explain_length(limits.target_length, limits)))
    return rules
