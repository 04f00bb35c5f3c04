"""`safetrain.Task`: the base class of a user's own task, which `task=module.Class` names."""

import json
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor, nn

from safetrain.config.metrics import LOSS, Metric
from safetrain.data.columns import Role, find_column
from safetrain.data.rows import ORIGIN, Ints, Rows
from safetrain.data.source import Source
from safetrain.data.violations import Cause, Violation, rows_with_problem
from safetrain.findings import Finding, refusal, usage_error
from safetrain.findings.text import describe_error
from safetrain.models.hub import HfModel
from safetrain.models.spec import Head
from safetrain.scores.statistic import Statistic
from safetrain.tasks.core.base import BaseTask, Outputs, Scored, Scores, lengths_of, only
from safetrain.tasks.core.batch import FIRST_PASS, IGNORED, Batch, Encoded, stack
from safetrain.tasks.metrics.extra import resampled

_HEADS = {
    "AutoModel": ("MODEL_MAPPING", "span"),
    "AutoModelForSequenceClassification": ("MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING", "class"),
    "AutoModelForTokenClassification": ("MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING", "tags"),
    "AutoModelForMaskedLM": ("MODEL_FOR_MASKED_LM_MAPPING", "words"),
    "AutoModelForCausalLM": ("MODEL_FOR_CAUSAL_LM_MAPPING", "words"),
}
_NOT_ENCODED = Cause(
    "malformed-row", "row cannot be encoded", "rows cannot be encoded", advice="correct the rows, or encode_row"
)
_PROBLEM = "problem"
# Each holds its columns' cells as one JSON object.
_ROLES: tuple[str, ...] = ("inputs", "targets")


class Task(BaseTask):
    """Set `auto_class` and `columns`, and write `encode_row` and `compute`. The other methods below are optional.

    safetrain reads and holds out the rows, checks every encoded one, batches them, and averages the loss over each
    step.
    """

    # The name of transformers' Auto class for the model.
    auto_class: ClassVar[str]
    # The columns that are the model's input, and those that `predict` can do without.
    columns: ClassVar[Sequence[str]]
    label_columns: ClassVar[Sequence[str]] = ()
    # What `compute_metrics` returns.
    metrics: ClassVar[Sequence[Metric]] = ()

    def configure_model(self, config: Any) -> None:
        """Changes the model's transformers config before it is built, as to set `num_labels`."""

    @abstractmethod
    def encode_row(self, row: dict[str, Any]) -> Mapping[str, Any]:
        """Turns a row's cells into numbers and lists of numbers, with `self.tokenizer` and `self.max_length`.

        Each entry whose name ends in `input_ids` is a sequence. It is padded by itself and gets an `attention_mask`
        under the same prefix. A row for which this raises is a bad row.
        """

    @abstractmethod
    def compute(self, model: Any, inputs: dict[str, Tensor]) -> tuple[Tensor | None, Tensor]:
        """Returns a loss and a prediction for each row of a batch. The loss may be None for rows without labels."""

    def compute_metrics(self, predictions: list[Any], rows: list[dict[str, Any]]) -> Mapping[str, float]:
        """Scores the predictions of a whole split against its rows' cells."""
        return {}

    def first_pass(self, model: Any, inputs: dict[str, Tensor]) -> Tensor:
        """If overridden, runs without gradients on all rows of a step before any is trained on.

        It returns a tensor with a row for each row. `compute` finds its batch's part in `inputs["first_pass"]`.
        """
        raise NotImplementedError

    def couple_rows(self, outputs: Tensor) -> Tensor:
        """Gets the first pass of the whole step, from all ranks, and returns what `compute` is to get in its place."""
        return outputs

    @property
    def tokenizer(self) -> Any:
        return self.spec.require_tokenizer()

    @property
    def max_length(self) -> int | None:
        return self.budget.source

    # What follows fits the methods above into a run.

    own_settings = frozenset()
    uses_models_loss = False
    suits_fast_paths = False
    can_be_cropped = False
    generates = True

    def __setattr__(self, name: str, value: Any) -> None:
        _refuse_weights(type(self), name, value)
        super().__setattr__(name, value)

    def __init_subclass__(cls) -> None:
        for name, value in vars(cls).items():
            _refuse_weights(cls, name, value)
            if name in _RESERVED:
                raise usage_error(f"{cls.__name__}.{name} has a name that safetrain.Task uses itself", "rename it")
        if hasattr(cls, "auto_class"):
            if cls.auto_class not in _HEADS:
                raise usage_error(f"auto_class cannot be {cls.auto_class}", f"choose from {', '.join(_HEADS)}")
            mapping, targets = _HEADS[cls.auto_class]
            cls.head = Head(cls.auto_class, mapping, targets)  # type: ignore[arg-type]
        cls.name = f"{cls.__module__}.{cls.__qualname__}"
        cls.reported = (LOSS, *cls.metrics)
        cls.has_first_pass = cls.first_pass is not Task.first_pass

    def choose_columns(self, source: Source) -> dict[str, Any]:
        self.tokenised = False
        return {}

    def roles(self, source: Source) -> dict[str, Role]:
        wanted = {"inputs": self.columns, "targets": self.label_columns if self.labelled else ()}
        return {
            role: Role(tuple(find_column(source, f"{type(self).__name__}.columns", name) for name in names), "json")
            for role, names in wanted.items()
            if names
        }

    def configure(self, splits: Mapping[str, Rows]) -> list[Finding]:
        self.configure_model(self.spec.config)
        if self.head.targets == "class" and self.spec.config.num_labels == 1:
            self.head = replace(self.head, targets="scores")  # type: ignore[misc]
        return []

    @property
    def has_decoder_labels(self) -> bool:
        return False

    def _cells(self, record: Mapping[str, str]) -> dict[str, Any]:
        """Names the cells as the task does, however the file spells its columns."""
        names = [*self.columns, *(self.label_columns if "targets" in record else ())]
        values = [value for role in _ROLES if role in record for value in json.loads(record[role]).values()]
        return dict(zip(names, values, strict=True))

    def encode(self, rows: Rows) -> tuple[Rows, list[Violation]]:
        roles = [role for role in _ROLES if role in rows.columns]
        template = self._first_encoded(rows, roles)

        def encode_chunk(chunk: pa.RecordBatch) -> pa.RecordBatch:
            results = [self._encoded_like(template, record) for record in chunk.select(roles).to_pylist()]
            columns = {name: pa.array([row[name] for row, _ in results], each.type) for name, each in template.items()}
            problems = pa.array([problem for _, problem in results], pa.large_string())
            return pa.record_batch({**{name: chunk[name] for name in (*ORIGIN, *roles)}, **columns, _PROBLEM: problems})

        # encode_row may depend on any code or file, so only its results can say whether the cache still holds.
        digest = xxhash.xxh3_128()
        for chunk in rows.chunks():
            digest.update(encode_chunk(chunk).serialize())
        encoded = rows.alone().derive(digest.hexdigest(), encode_chunk)

        return encoded, rows_with_problem(_NOT_ENCODED, encoded, _PROBLEM)

    def _first_encoded(self, rows: Rows, roles: list[str]) -> dict[str, pa.Scalar]:
        """The first row that can be encoded gives all others their names and types."""
        problems = []
        for record in next(rows.chunks(*roles)).to_pylist():
            try:
                template = {name: pa.scalar(value) for name, value in self.encode_row(self._cells(record)).items()}
            except Exception as error:  # The user's code may raise anything.
                problems.append(describe_error(error))
                continue
            if not any(name.endswith("input_ids") for name in template):
                raise usage_error(f"{self.name} encodes no sequence", "return an entry whose name ends in input_ids")
            return template
        at = rows.example(0, detail=problems[0])
        raise refusal("malformed-row", f"{self.name} can encode none of the first rows", "correct encode_row", at=at)

    def _encoded_like(
        self, template: Mapping[str, pa.Scalar], record: Mapping[str, str]
    ) -> tuple[Mapping[str, pa.Scalar], str | None]:
        """Returns the encoded row, or else the template and what went wrong."""
        try:
            encoded = self.encode_row(self._cells(record))
            # A safe cast refuses a fraction where the first row had an integer.
            return {name: pa.scalar(encoded[name]).cast(each.type) for name, each in template.items()}, None
        except Exception as error:  # The user's code may raise anything.
            return template, describe_error(error)

    def show(self, rows: Rows) -> str | None:
        sequences = rows.record(0, self.sequences(rows))
        return "; ".join(f"{name}: {self.tokenizer.decode(ids.tolist())[:160]}" for name, ids in sequences.items())

    def sequences(self, rows: Rows) -> list[str]:
        return [name for name in rows.columns if name.endswith("input_ids")]

    def input_columns(self, rows: Rows) -> list[str]:
        return [name for name in rows.columns if name not in (*ORIGIN, *_ROLES, _PROBLEM)]

    def per_token(self, lists: Sequence[str]) -> list[str]:
        return []

    def lengths(self, rows: Rows) -> Ints:
        return lengths_of(rows, self.sequences(rows))

    def pad(self, examples: list[Encoded]) -> tuple[dict[str, NDArray[Any]], Ints]:
        arrays = {}
        tokens = np.zeros(len(examples), np.int64)
        for name in examples[0]:
            cells = [example[name] for example in examples]
            if not name.endswith("input_ids"):
                arrays[name] = stack(cells, IGNORED if name.endswith("labels") else 0)
                continue
            arrays[name] = stack(cells, self.spec.config.pad_token_id)
            mask = stack([np.ones(len(cell), np.int64) for cell in cells])
            arrays.setdefault(name.replace("input_ids", "attention_mask"), mask)
            tokens += mask.sum(axis=1)
        return arrays, tokens

    def count_targets(self, arrays: Mapping[str, NDArray[Any]]) -> NDArray[Any] | None:
        return np.ones(len(next(iter(arrays.values())))) if self.labelled else None

    def model_inputs(self, batch: Batch) -> dict[str, Any]:
        """The first sequence, on which the export is compared with the trained model."""
        ids = next(name for name in batch.inputs if name.endswith("input_ids"))
        return {
            "input_ids": batch.inputs[ids],
            "attention_mask": batch.inputs[ids.replace("input_ids", "attention_mask")],
        }

    def run_first_pass(self, model: Any, batch: Batch) -> Tensor:
        return self.first_pass(model, dict(batch.inputs))

    def couple_step(self, outputs: Tensor, row_values: Mapping[str, NDArray[Any]]) -> Tensor:
        return self.couple_rows(outputs)

    def forward(self, model: Callable[..., Any], batch: Batch) -> tuple[dict[str, Tensor], Any]:
        terms, predictions = self._computed(model, batch)
        return {name: batch.weighted_sum(each) for name, each in terms.items()}, predictions

    def _computed(self, model: Callable[..., Any], batch: Batch) -> tuple[dict[str, Tensor], Tensor]:
        """Returns each row's loss, if the rows have labels, and its prediction."""
        inputs = dict(batch.inputs)
        if self.has_first_pass and FIRST_PASS not in inputs:  # Outside a step, a batch stands alone.
            with torch.no_grad():
                outputs = self.run_first_pass(model, batch).float()
            with torch.enable_grad():
                inputs[FIRST_PASS] = self.couple_rows(outputs.cpu()).detach().to(outputs.device)
        losses, predictions = self.compute(model, inputs)
        if not batch.row_weights:
            return {}, predictions
        weights = batch.row_weights["labels"]
        if losses is None or losses.shape != weights.shape:
            shape = "no loss" if losses is None else f"a loss of shape {tuple(losses.shape)}"
            message = f"{self.name} computes {shape} for {len(weights)} rows"
            raise refusal("task-mismatch", message, 'return one loss for each row, as with reduction="none"')
        return {"labels": losses}, predictions

    def score(self, model: HfModel, batch: Batch, rows: Rows, in_lockstep: bool) -> Scored:
        terms, predictions = self._computed(model, batch)
        return Scored({name: batch.weighted_sum(each) for name, each in terms.items()}, predictions.tolist(), terms)

    def score_split(self, rows: Rows, outputs: Outputs, loss: Statistic) -> Scores:
        cells = [self._cells_at(rows, index) for index in outputs]
        return resampled(self.compute_metrics, list(outputs), list(outputs.values()), cells)

    def prediction_and_reference(self, rows: Rows, outputs: Outputs) -> tuple[Any, Any]:
        return only(outputs), self._cells_at(rows, min(outputs))

    def _cells_at(self, rows: Rows, index: int) -> dict[str, Any]:
        return self._cells(rows.record(index, [role for role in _ROLES if role in rows.columns]))

    def prediction(self, rows: Rows, outputs: Outputs) -> dict[str, Any]:
        return {"prediction": only(outputs), "score": None}


_OVERRIDABLE = {"configure_model", "encode_row", "compute", "compute_metrics", "metrics", "label_columns"}
_OVERRIDABLE |= {"first_pass", "couple_rows"}
_RESERVED = {name for name in [*dir(Task), *BaseTask.__annotations__] if not name.startswith("_")} - _OVERRIDABLE


def _refuse_weights(task: type, name: str, value: Any) -> None:
    tensors = value.parameters() if isinstance(value, nn.Module) else [value]
    if any(isinstance(each, Tensor) and each.requires_grad for each in tensors):
        message = f"{task.__name__}.{name} has weights, and only the model's are trained and saved"
        raise usage_error(message, "move it into a model class (model._target_), or freeze it")
