"""What a task provides. The methods stand in the order in which a run calls them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from safetrain.config.schema import Config
from safetrain.data.cache import Cache
from safetrain.data.columns import Role, find_column, is_tokenised, text_columns
from safetrain.data.rows import Ints, Rows
from safetrain.data.source import Source
from safetrain.data.violations import Violation
from safetrain.findings import Finding
from safetrain.models.hub import HfModel
from safetrain.models.limits import Limits
from safetrain.models.probing.prober import Prober
from safetrain.models.spec import Head, ModelSpec
from safetrain.tasks.core.batch import IGNORED, Batch, Encoded, pad
from safetrain.tasks.preprocessing.budget import Budget, find_budget
from safetrain.tasks.preprocessing.tokenise import FULL_LENGTH, TextEncoding, fingerprint, overlong_rows
from safetrain.tasks.preprocessing.tokenised import input_roles

Purpose = Literal["train", "eval", "predict"]
# What `score` gave for each row, by the row's index.
Outputs = Mapping[int, Any]


@dataclass(frozen=True)
class Scored:
    """A batch's loss terms as sums, and one small output a row. Logits are never kept."""

    sums: Mapping[str, Tensor]
    outputs: Sequence[Any]


@dataclass(frozen=True)
class Answer:
    """`fault` is 0 for a right answer, and larger for a worse one. `wanted` and `found` are pairs of a class and a
    thing of that class, from which each class is scored."""

    expected: str
    given: str
    fault: float
    wanted: frozenset[tuple[str, Any]] = frozenset()
    found: frozenset[tuple[str, Any]] = frozenset()


class Task(ABC):
    name: ClassVar[str]
    head: ClassVar[Head]
    # The keys under `data.` that mean something to this task and not to all.
    own_settings: ClassVar[frozenset[str]]
    metric_names: ClassVar[tuple[str, ...]]
    # The columns whose equal values stay on one side of a held-out split, if not all of the model's inputs.
    grouped_by: ClassVar[list[str] | None] = None
    # Whether the label at each position is the target of the position before it.
    predicts_next: ClassVar[bool] = False

    def __init__(self, config: Config, spec: ModelSpec, source: Source, purpose: Purpose = "train") -> None:
        """`source` is the first split. Its columns are recorded in `self.config`, and other splits must match."""
        self.spec, self.tokenised = spec, is_tokenised(source) and config.data.text is None
        self.purpose, self.labelled = purpose, purpose != "predict"
        self.input_names = spec.input_names(self.head)
        self.budget = Budget()
        self.labels: list[str] | None = None
        self.config = config
        self.config = config.updated({"task": self.name, **self.choose_columns(source)})

    @abstractmethod
    def choose_columns(self, source: Source) -> dict[str, Any]:
        """The settings, such as data.text, that name the columns."""

    def roles(self, source: Source) -> dict[str, Role]:
        data = self.config.data
        if self.tokenised:
            return input_roles(source, [name for name in self.input_names if name != "labels"])
        roles = {"text": Role(text_columns(source, data.text), "text")}
        for name in ("text_pair", "target")[: 1 + self.labelled]:
            if column := getattr(data, name):
                roles[name] = Role((find_column(source, f"data.{name}", column),), "text")
        return roles

    def sift(self, rows: Rows, cache: Cache) -> tuple[Rows, list[Violation]]:
        """The rows with their labels in final form, and faults to leave out before any are held out."""
        return rows, []

    @abstractmethod
    def configure(self, splits: Mapping[str, Rows]) -> list[Finding]:
        """Fit the model's config and tokenizer to the data. The limits are probed afterwards."""

    def fit_budget(self, limits: Limits, prober: Prober) -> list[Finding]:
        self.budget, findings = find_budget(self.config.data, limits, self.has_targets)
        return findings

    @property
    def has_targets(self) -> bool:
        """Whether `labels` is a sequence of its own, with its own length."""
        return self.head.writes_words and bool(self.spec.config.is_encoder_decoder)

    @cached_property
    def tokenizer_key(self) -> str:
        return fingerprint(self.spec.require_tokenizer())

    def encode(self, rows: Rows, cache: Cache) -> tuple[Rows, list[Violation]]:
        """Rows with the model's input columns, and faults in those. Tokenised rows are never cut or repaired."""
        if self.tokenised:
            return rows, []
        data, tokenizer = self.config.data, self.spec.require_tokenizer()
        encoding = TextEncoding(
            self.budget.source,
            cut_left=data.overlong == "truncate_left",
            takes_segments="token_type_ids" in self.input_names,
            prefix=data.prefix or "",
            max_target_length=self.budget.target,
        )
        encoded = rows.derive(cache, (self.tokenizer_key, encoding), lambda chunk: encoding.encode(tokenizer, chunk))
        return encoded, overlong_rows(encoded, FULL_LENGTH, self.budget.source, data.overlong)

    def begin(self, rows: Rows, limits: Limits) -> None:  # noqa: B027
        """Settle whatever depends on the final rows of the first split."""

    def show(self, rows: Rows) -> str | None:
        """One encoded row for people, where it is not plain what is trained."""
        return None

    def input_columns(self, rows: Rows) -> list[str]:
        return [name for name in rows.columns if name in self.input_names or name in ("input_ids", "labels")]

    def per_token(self, lists: Sequence[str]) -> list[str]:
        """Those of the columns of lists that hold a value for each token."""
        return [name for name in lists if name != "labels" or self.head.labels_per_token]

    def lengths(self, rows: Rows) -> Ints:
        """A row for each row, and a column for each side that is padded separately."""
        sides = ("input_ids", "labels")[: 1 + (self.has_targets and "labels" in rows.columns)]
        return np.stack([rows.lengths(name) for name in sides], axis=1)

    def shapes(self, rows: Rows) -> Ints:
        """A number for each row. Where padding would change a row's output, only rows with equal ones share a batch."""
        return np.zeros(len(rows), np.int64)

    def example(self, rows: Rows, index: int, seed: Sequence[int]) -> Encoded:
        """One row's inputs. Anything random must come from `seed` and `index` alone."""
        return rows.record(index, self.input_columns(rows))

    def pad(self, examples: list[Encoded]) -> tuple[dict[str, NDArray[Any]], Ints]:
        """The examples as arrays, and each one's tokens."""
        arrays = pad(examples, self.spec.config.pad_token_id)
        return arrays, arrays["attention_mask"].sum(axis=1)

    def weigh(self, labels: NDArray[Any], split: str) -> NDArray[Any]:
        """What each row weighs in the loss: how many things the model's mean runs over."""
        if self.head.targets in ("scores", "span"):
            return np.ones(len(labels))
        return np.asarray((labels != IGNORED).reshape(len(labels), -1).sum(axis=1))

    def collate(self, rows: Rows, indices: Ints, seed: Sequence[int]) -> Batch:
        return self.batch_of(*self.pad([self.example(rows, int(index), seed) for index in indices]), rows, indices)

    def batch_of(self, arrays: Mapping[str, NDArray[Any]], tokens: Ints, rows: Rows, indices: Ints) -> Batch:
        weights = {"labels": self.weigh(arrays["labels"], rows.split).astype(np.float64)} if "labels" in arrays else {}
        return Batch({name: torch.from_numpy(array) for name, array in arrays.items()}, indices, weights, tokens)

    def model_inputs(self, batch: Batch) -> dict[str, Any]:
        inputs: dict[str, Any] = dict(batch.inputs)
        if "labels" in inputs and not batch.weights["labels"]:
            # The mean over no targets is NaN, and NaN times zero is NaN.
            inputs["labels"] = inputs["labels"].clamp(min=0)
        return inputs | ({"use_cache": False} if "use_cache" in self.input_names else {})

    def forward(self, model: Callable[..., Any], batch: Batch) -> tuple[dict[str, Tensor], Any]:
        """The loss terms as sums, and the model's output.

        The model's own mean loss is scaled back to a sum, so whatever it adds to it, such as a router's loss, stays.
        """
        output = model(**self.model_inputs(batch))
        return {name: output.loss.float() * weight for name, weight in batch.weights.items()}, output

    def loss_terms(self, model: Callable[..., Any], batch: Batch) -> dict[str, Tensor]:
        return self.forward(model, batch)[0]

    @abstractmethod
    def score(self, model: HfModel, batch: Batch, rows: Rows, in_lockstep: bool) -> Scored:
        """`in_lockstep` says that every forward pass is a collective, which matters to generation."""

    @abstractmethod
    def metrics(self, rows: Rows, outputs: Outputs, loss: float) -> dict[str, float]:
        """Scores besides the loss."""

    @abstractmethod
    def prediction(self, rows: Rows, outputs: Outputs) -> dict[str, Any]:
        """`prediction`, `score` and any more for one record, from the outputs of the rows that it became."""

    def answers(self, rows: Rows, outputs: Outputs) -> Answer | None:
        """What one record's answer should be and what it was, where the task has such a thing."""
        return None

    def preprocessing_config(self) -> dict[str, Any]:
        """What the export needs to encode new rows as these were."""
        chosen = self.config.data.model_dump(include={"text", "overlong", *self.own_settings}, exclude_defaults=True)
        budget = {"max_length": self.budget.source, "max_target_length": self.budget.target}
        own = {"model_class": self.config.model.target} if self.config.model.target else {}
        kept = {key: value for key, value in chosen.items() if not key.endswith("_file")}
        return {"task": self.name, **kept, **budget, "labels": self.labels, "tokenised": self.tokenised, **own}


def as_setting(columns: Sequence[str]) -> str | list[str]:
    return columns[0] if len(columns) == 1 else list(columns)


def by_record(rows: Rows, outputs: Outputs) -> dict[int, dict[int, Any]]:
    """The outputs grouped by the place of the record that their rows came from."""
    groups: dict[int, dict[int, Any]] = {}
    for index, output in outputs.items():
        groups.setdefault(int(rows.places[index]), {})[index] = output
    return groups


def only(outputs: Outputs) -> Any:
    [output] = outputs.values()
    return output
