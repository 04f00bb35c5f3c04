"""The rules that rows and batches must keep, each written once against a model's limits."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from safetrain.checks.rules.ragged import Columns
from safetrain.data.rows import Ints
from safetrain.data.violations import Cause, Violation
from safetrain.findings import Example
from safetrain.models.limits import Bound, Limits
from safetrain.tasks.core.batch import IGNORED
from safetrain.tasks.preprocessing.budget import explain_length

# For each kind of input: the code, what a value is called, and what its table is called.
_KINDS = {
    "input_ids": ("token-id-out-of-range", "token id", "embedding matrix"),
    "decoder_input_ids": ("token-id-out-of-range", "decoder token id", "embedding matrix"),
    "token_type_ids": ("token-type-out-of-range", "segment id", "token type embedding"),
    "labels": ("label-out-of-range", "label", "classification head"),
}


@dataclass(frozen=True)
class Rule(ABC):
    """A check on each row, applied to whole columns at once."""

    column: str

    @property
    def reads(self) -> tuple[str, ...]:
        """The columns that it looks at, where they are present."""
        return (self.column,)

    @abstractmethod
    def apply(self, columns: Columns) -> Violation | None: ...

    @abstractmethod
    def cause(self) -> Cause: ...

    @abstractmethod
    def detail(self, value: int, context: int) -> str:
        """What is wrong with one row, to follow the column's name."""

    def violation(self, rows: Ints, values: NDArray[Any], context: Ints, extreme: int = 0) -> Violation | None:
        """Takes for each row that breaks the rule the value at fault, and a second number for `detail`."""

        def explain(nth: int) -> Example:
            value = values[nth].item()
            detail = f"{self.column} {self.detail(value, context[nth].item())}"
            return Example(column=self.column, value=str(value), detail=detail)

        return Violation(self.cause(), rows, explain, rule=self, extreme=extreme) if len(rows) else None


def row_cause(code: str, what: str, why: str, advice: str) -> Cause:
    return Cause(code, f"row has {what}", f"rows have {what}", why, advice=advice)


@dataclass(frozen=True)
class InTable(Rule):
    """`below` picks the side, since a negative id has other causes and fixes than a large one.

    `role` is the usual name of such an input, whatever this one is called. `ignored` is what a loss passes over.
    """

    bound: Bound
    below: bool
    role: str
    ignored: int | None

    def apply(self, columns: Columns) -> Violation | None:
        cells = columns[self.column]
        values = cells.values
        if not len(values) or (values.min() >= 0 if self.below else values.max() < self.bound.limit):
            return None
        wrong = values < 0 if self.below else values >= self.bound.limit
        rows, places = cells.first_in_each_row(wrong if self.ignored is None else wrong & (values != self.ignored))
        is_single = cells.offsets[rows + 1] - cells.offsets[rows] == 1
        positions = np.where(is_single, -1, places - cells.offsets[rows])  # A row's only value needs no position.
        return self.violation(rows, values[places], positions, int(values.max()))

    def cause(self) -> Cause:
        code, value, table = _KINDS.get(self.role, ("index-out-of-range", f"value in {self.column}", "table"))
        limit = self.bound.limit
        size = self.bound.size or self.bound.limit
        why = f"{self.bound.table or f'the {table}'} has {size} row{'s' if size != 1 else ''}"
        if not self.below:
            what = f"a {value} that the model's {table} lacks (it takes 0 to {limit - 1})"
            return row_cause(code, what, why, f"make every {value} less than {limit}")
        if self.ignored is not None:
            why = f"{why}, and the loss ignores only {self.ignored}"
            advice = f"write {self.ignored} for no label"
            return row_cause(code, "a negative label", why, advice)
        return row_cause(code, f"a negative {value}", why, "keep -100 to the labels, and pad inputs with the pad id")

    def detail(self, value: int, context: int) -> str:
        place = f" at position {context}" if context >= 0 else ""
        table = _KINDS[self.role][2] if self.role in _KINDS else "table"
        return f"has {value}{place}; the {table} has {self.bound.limit} ids, 0 to {self.bound.limit - 1}"


@dataclass(frozen=True)
class FitsPositions(Rule):
    """`free_padding` is the pad id, where the model gives masked padding no position."""

    bound: Bound
    why: str
    free_padding: int | None = None
    is_target: bool = False
    in_batch: bool = False

    @property
    def reads(self) -> tuple[str, ...]:
        return (self.column, "attention_mask")

    def apply(self, columns: Columns) -> Violation | None:
        cells = columns[self.column]
        mask = columns.get("attention_mask")
        lengths = cells.lengths
        if lengths.max(initial=0) <= self.bound.limit:
            return None
        if self.free_padding is not None and mask is not None and cells.lines_up_with(mask):
            lengths = lengths - cells.count_in_each_row((cells.values == self.free_padding) & (mask.values == 0))
        elif mask is not None and cells.lines_up_with(mask) and not self.is_target:
            # In a batch, one long row makes all the others as long.
            own = cells.count_in_each_row(mask.values != 0)
            lengths = own if self.in_batch and own.max() > self.bound.limit else lengths
        rows = np.flatnonzero(lengths > self.bound.limit)
        return self.violation(rows, lengths[rows], lengths[rows], int(lengths.max()))

    def cause(self) -> Cause:
        side = "target tokens" if self.is_target else "tokens"
        limit = self.bound.limit
        what = f"more {side} than this model has positions for ({limit})"
        return row_cause("sequence-too-long", what, self.why, f"cut the rows to {limit} tokens")

    def detail(self, value: int, context: int) -> str:
        return f"has {value} tokens; the limit is {self.bound.limit}"


@dataclass(frozen=True)
class FitsBudget(FitsPositions):
    """A length that the user set, which `why` names. `model_limit` is the most that it can be raised to."""

    model_limit: int | None = None

    def cause(self) -> Cause:
        what = f"more tokens than {self.why} allows ({self.bound.limit})"
        advice = f"cut the rows to {self.bound.limit} tokens"
        return row_cause("sequence-too-long", what, "tokenised rows are never cut", advice)


@dataclass(frozen=True)
class SameLength(Rule):
    other: str

    @property
    def reads(self) -> tuple[str, ...]:
        return (self.column, self.other)

    def apply(self, columns: Columns) -> Violation | None:
        own = columns[self.column].lengths
        others = columns[self.other].lengths
        rows = np.flatnonzero(own != others)
        return self.violation(rows, own[rows], others[rows])

    def cause(self) -> Cause:
        what = f"{self.column} and {self.other} of different lengths"
        return row_cause("malformed-row", what, "", f"give {self.column} one value for each token")

    def detail(self, value: int, context: int) -> str:
        return f"has {value} values; {self.other} has {context}"


@dataclass(frozen=True)
class HasTokens(Rule):
    """A row that is empty or wholly masked gives attention nothing to average over."""

    def apply(self, columns: Columns) -> Violation | None:
        cells = columns[self.column]
        counts = cells.count_in_each_row(cells.values != 0) if self.column == "attention_mask" else cells.lengths
        rows = np.flatnonzero(counts == 0)
        return self.violation(rows, counts[rows], counts[rows])

    def cause(self) -> Cause:
        return row_cause("malformed-row", "no tokens to attend to", "", "remove the rows")

    def detail(self, value: int, context: int) -> str:
        return "is all zeros" if self.column == "attention_mask" else "is empty"


@dataclass(frozen=True)
class ZeroOrOne(Rule):
    def apply(self, columns: Columns) -> Violation | None:
        cells = columns[self.column]
        rows, places = cells.first_in_each_row((cells.values < 0) | (cells.values > 1))
        return self.violation(rows, cells.values[places], places - cells.offsets[rows])

    def cause(self) -> Cause:
        return row_cause(
            "malformed-row", f"a value other than 0 and 1 in {self.column}", "", "write 1 for a token and 0 for padding"
        )

    def detail(self, value: int, context: int) -> str:
        return f"has {value} at position {context}"


@dataclass(frozen=True)
class Finite(Rule):
    def apply(self, columns: Columns) -> Violation | None:
        cells = columns[self.column]
        # Minus infinity is how an additive mask hides a token.
        wrong = np.isnan(cells.values) if self.column.endswith("mask") else ~np.isfinite(cells.values)
        rows, places = cells.first_in_each_row(wrong)
        return self.violation(rows, cells.values[places], places - cells.offsets[rows])

    def cause(self) -> Cause:
        why = "one such loss would turn every weight to NaN"
        return row_cause(
            "non-finite-data", f"a value in {self.column} that is not finite", why, "correct or remove the rows"
        )

    def detail(self, value: int, context: int) -> str:
        return f"has {value} at position {context}"


def table_rules(column: str, bound: Bound, role: str, ignored: int | None) -> list[Rule]:
    return [InTable(column, bound, below, role, ignored) for below in (False, True)]


def _sequence_rules(column: str, limits: Limits) -> list[Rule]:
    """A further sequence of a row goes through the same embeddings and positions as `input_ids` would."""
    rules: list[Rule] = [HasTokens(column)]
    if "input_ids" in limits.values:
        rules += table_rules(column, limits.values["input_ids"], "input_ids", None)
    if limits.length:
        rules.append(FitsPositions(column, limits.length, explain_length(limits.length, limits)))
    return rules


def rules_for(columns: Sequence[str], per_token: Sequence[str], limits: Limits, has_targets: bool) -> list[Rule]:
    """The rules for rows with these integer columns. `has_targets` says that the labels are the decoder's side."""
    rules: list[Rule] = [HasTokens("input_ids")] if "input_ids" in columns else []
    for column in columns:
        if column.endswith("_input_ids") and column != "decoder_input_ids":
            rules += _sequence_rules(column, limits)
        elif bound := limits.values.get(column):
            rules += table_rules(column, bound, column, IGNORED if column.endswith(("label", "labels")) else None)
    if "input_ids" not in columns:
        return rules
    for column in per_token:
        if column == "attention_mask":
            rules += [HasTokens(column), ZeroOrOne(column)]
        if column.startswith("decoder_") and has_targets and "labels" in columns:
            rules.append(SameLength(column, "labels"))
        elif column != "input_ids" and (column != "labels" or not has_targets):
            rules.append(SameLength(column, "input_ids"))
    if limits.length:
        # Given position ids are checked against their table, but the model may have other limits on length.
        free = None if limits.padding_takes_positions or "position_ids" in columns else limits.pad_token_id
        rules.append(FitsPositions("input_ids", limits.length, explain_length(limits.length, limits), free))
    bound = limits.target_length
    if bound and has_targets and "labels" in columns:
        rules.append(FitsPositions("labels", bound, explain_length(bound, limits), is_target=True))
    return rules
