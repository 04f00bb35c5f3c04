"""A number for each text, or pair of texts."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from safetrain.config.metrics import LOSS, MAE, RMSE, Metric
from safetrain.data.columns import missing_column
from safetrain.data.names import SCORE_NAMES, named, normalised
from safetrain.data.numbers import decimal_style, is_number, parse_number
from safetrain.data.rows import Mask, Rows
from safetrain.data.source import Source
from safetrain.data.violations import Cause, Violation, violations_at
from safetrain.findings import Example, Finding, refusal, usage_error
from safetrain.findings.text import shorten
from safetrain.models.hub import HfModel
from safetrain.models.spec import Head
from safetrain.models.weights import WITHIN_REACH
from safetrain.scores.statistic import Statistic, correlations, mean
from safetrain.tasks.core.base import Answer, Outputs, Scored, Scores, only
from safetrain.tasks.core.batch import Batch
from safetrain.tasks.core.labelled import LABEL_FILES, SEQUENCE_HEAD, Labelled
from safetrain.tasks.preprocessing.class_checks import has_label
from safetrain.tasks.preprocessing.classes import set_classes

_NO_NUMBER = Cause(
    "malformed-row",
    "row has a label that is no number",
    "rows have a label that is no number",
    advice="correct the labels, or set data.decimal or data.unlabelled",
)
_NOT_FINITE = Cause(
    "non-finite-data",
    "row has a label that is not finite",
    "rows have a label that is not finite",
    "one such loss would turn every weight to NaN",
    advice="correct the labels",
)
_TOTAL = Cause(
    "suspicious-labels",
    "last row's label is the sum of the others",
    "last rows' labels are sums of the others",
    advice="remove the row if it is a spreadsheet's total",
    severity="warning",
)
_ROWS_TO_TELL_A_TOTAL = 8
# The loss squares the error in fp32.
_LARGEST = 1e18


def number_columns(source: Source, taken: tuple[str, ...] = ()) -> list[str]:
    """The columns that hold numbers, ids aside; of those, the ones that are named like a label if any are."""

    def holds_numbers(column: str) -> bool:
        cells = source.sample(column)
        return sum(is_number(str(cell).strip()) for cell in cells) > len(cells) / 2

    free = [c for c in source.columns if c not in taken and not normalised(c).endswith(("id", "idx", "index"))]
    numeric = [column for column in free if holds_numbers(column)]
    return named(numeric, SCORE_NAMES) or numeric


class Regression(Labelled):
    name = "regression"
    head = Head(*SEQUENCE_HEAD, "scores")
    own_settings = frozenset({"text_pair", "label", "unlabelled", "decimal", *LABEL_FILES})
    reported = (LOSS, RMSE, MAE, Metric("pearson"), Metric("spearman"))
    label_kind = "scalar"
    problem_type = "regression"

    def label_columns(self, source: Source, taken: tuple[str, ...]) -> tuple[str, ...]:
        if self.options.data.label is not None:
            return super().label_columns(source, taken)
        found = number_columns(source, taken)
        if len(found) != 1:
            message = f"cannot tell which column of {source.file} holds the number to learn"
            raise missing_column(source, message, "data.label", found)
        return (found[0],)

    def normalise_labels(self, rows: Rows) -> tuple[Rows, list[Violation]]:
        if not self.labelled:
            return rows, []
        column = rows.user_column("label")
        style = self._decimal_style(rows)

        def parsed(batch: pa.RecordBatch) -> pa.Array:
            return pa.array([parse_number(text or "", style) for text in batch["label"].to_pylist()], pa.float64())

        def explain(index: int) -> Example:
            text = rows.record(index, ["label"])["label"]
            return rows.example(index, column, text, f"{column} is {shorten(text)}")

        numbers = rows.with_column("label", style, parsed)
        unlabelled = self.options.data.unlabelled
        wanted = np.ones(len(rows), bool) if unlabelled is None else ~has_label(rows, [unlabelled])
        values = numbers.measure("label", lambda array: array.fill_null(0), "or zero")
        too_large = numbers.mask("too large", lambda: ~(np.abs(values) < _LARGEST))
        violations = violations_at(_NO_NUMBER, rows, ~numbers.filled("label") & wanted, explain) + self.unlabelled(rows)
        violations += violations_at(_NOT_FINITE, rows, too_large & wanted, explain)
        return numbers, violations + violations_at(_TOTAL, rows, _is_total(values), explain)

    def _decimal_style(self, rows: Rows) -> str:
        column = rows.user_column("label")
        if not any(isinstance(cell, str) for cell in rows.source.sample(column)):
            return "point"
        if self.options.data.decimal != "auto":
            return self.options.data.decimal
        style = rows.fact("decimal style", lambda: decimal_style(rows.cells("label")))
        if style is None:
            first, text = next((index, text) for index, text in enumerate(rows.cells("label")) if "," in text)
            where = rows.example(first, column, text, f"{column} is {text}")
            message = f"the commas in the column {column} may mark decimals or thousands"
            raise refusal("unreadable-data", message, "data.decimal=comma, or data.decimal=point", at=where)
        return style

    def fit_head(self, splits: Mapping[str, Rows]) -> list[Finding]:
        if self.spec.settings.config.get("num_labels", 1) != 1:
            raise usage_error("regression has one output", "remove model.config.num_labels")
        if "train" not in splits:
            set_classes(self.spec, self.spec.class_names[:1])
            return []
        column = splits["train"].user_column("label")
        values = splits["train"].values("label")
        set_classes(self.spec, [column])
        if values.min() == values.max():
            message = f"every training row has the same label, {values[0]:g}"
            return [Finding("suspicious-labels", "error", message, "set data.label to the column to learn")]
        self.spec.prior = (float(values.mean()),)
        if values.std() > WITHIN_REACH:
            message = f"the labels run from {values.min():g} to {values.max():g}"
            why = "a new head starts at their mean, and a usual run moves it by far less than that"
            return [Finding("suspicious-labels", "warning", message, "scale them to about 1, or take logarithms", why)]
        return []

    def encode(self, rows: Rows) -> tuple[Rows, list[Violation]]:
        encoded, violations = super().encode(rows)

        def as_lists(batch: pa.RecordBatch) -> pa.Array:
            return pa.FixedSizeListArray.from_arrays(batch["label"].fill_null(0), 1)

        return encoded.with_column("labels", "lists", as_lists) if self.labelled else encoded, violations

    def score(self, model: HfModel, batch: Batch, rows: Rows, in_lockstep: bool) -> Scored:
        sums, output = self.forward(model, batch)
        return Scored(sums, output.logits[:, 0].float().tolist(), self.row_sums(output, batch))

    def score_split(self, rows: Rows, outputs: Outputs, loss: Statistic) -> Scores:
        indices = list(outputs)
        true = rows.values("label")[indices]
        predicted = np.array(list(outputs.values()))
        return {
            "rmse": mean(indices, (true - predicted) ** 2, "positive").mapped(np.sqrt),
            "mae": mean(indices, np.abs(true - predicted), "positive"),
            **correlations(indices, true, predicted, empty=0.0),
        }

    def trivial_prediction(self, train: Rows) -> float:
        return float(train.values("label").mean())

    def trivial_rules(self, rows: Rows, outputs: Outputs, train: Rows) -> dict[str, Scores]:
        guess = self.trivial_prediction(train)
        loss = mean(list(outputs), (rows.values("label")[list(outputs)] - guess) ** 2, "positive")
        return {"mean label": {"loss": loss, **self.score_split(rows, dict.fromkeys(outputs, guess), loss)}}

    def prediction_and_reference(self, rows: Rows, outputs: Outputs) -> tuple[Any, Any]:
        return only(outputs), rows.record(min(outputs), ["label"])["label"]

    def prediction(self, rows: Rows, outputs: Outputs) -> dict[str, Any]:
        return {"prediction": only(outputs), "score": None}

    def answers(self, rows: Rows, outputs: Outputs) -> Answer:
        true = rows.record(min(outputs), ["label"])["label"]
        return Answer(f"{true:g}", f"{only(outputs):.4g}", abs(true - only(outputs)))

    def preprocessing_config(self) -> dict[str, Any]:
        """The decimal mark belongs to a file, and the next one may have the other."""
        return {key: value for key, value in super().preprocessing_config().items() if key != "decimal"}


def _is_total(values: Any) -> Mask:
    enough = np.count_nonzero(values) >= _ROWS_TO_TELL_A_TOTAL and np.isfinite(values).all()
    is_sum = enough and values[-1] != 0 and np.isclose(values[-1], values[:-1].sum(), rtol=1e-6)
    mask = np.zeros(len(values), bool)
    mask[-1:] = is_sum
    return mask
