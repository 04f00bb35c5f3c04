"""What a task provides. The methods stand in the order in which a run calls them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from safetrain.config.schema import Config
from safetrain.data.cache import Cache
from safetrain.data.columns import Role, find_column, is_tokenised, text_columns
from safetrain.data.faults import Fault
from safetrain.data.rows import Ints, Rows
from safetrain.data.source import Source
from safetrain.findings import Finding
from safetrain.models.hub import HfModel
from safetrain.models.limits import Limits
from safetrain.models.spec import Head, ModelSpec
from safetrain.tasks.batch import Batch, Encoded, pad
from safetrain.tasks.budget import Budget, find_budget
from safetrain.tasks.tokenise import FULL_LENGTH, TextEncoding, fingerprint, overlong_rows
from safetrain.tasks.tokenised import input_roles


@dataclass(frozen=True)
class Scored:
    """A batch's loss terms as sums, and one small prediction a row. Logits are never kept."""

    sums: Mapping[str, Tensor]
    predictions: Sequence[Any]


class Task(ABC):
    name: ClassVar[str]
    head: ClassVar[Head]
    # The keys under `data.` that mean something to this task and not to all.
    own_settings: ClassVar[frozenset[str]]
    metric_names: ClassVar[tuple[str, ...]]

    def __init__(self, config: Config, spec: ModelSpec, source: Source) -> None:
        """`source` is the training file. Its columns are recorded in `self.config`, and other splits must match."""
        self.spec, self.tokenised = spec, is_tokenised(source) and config.data.text is None
        self.input_names = spec.input_names(self.head)
        self.config = config
        self.config = config.updated({"task": self.name, **self.choose_columns(source)})
        self.budget = Budget()
        self.labels: list[str] | None = None

    @abstractmethod
    def choose_columns(self, source: Source) -> dict[str, Any]:
        """The settings, such as data.text, that name the columns."""

    def roles(self, source: Source) -> dict[str, Role]:
        data = self.config.data
        if self.tokenised:
            return input_roles(source, [name for name in self.input_names if name != "labels"])
        roles = {"text": Role(text_columns(source, data.text), "text")}
        for name in ("text_pair", "target"):
            if column := getattr(data, name):
                roles[name] = Role((find_column(source, f"data.{name}", column),), "text")
        return roles

    def sift(self, rows: Rows) -> list[Fault]:
        """Rows to leave out before any are held out for validation."""
        return []

    @abstractmethod
    def configure(self, splits: Mapping[str, Rows]) -> list[Finding]:
        """Fit the model's config and tokenizer to the data. The limits are probed afterwards."""

    def fit_budget(self, limits: Limits) -> list[Finding]:
        self.budget, findings = find_budget(self.config.data, limits, self.has_targets)
        return findings

    @property
    def has_targets(self) -> bool:
        """Whether `labels` is a sequence of its own, with its own length."""
        return self.head.labels_per_token and bool(self.spec.config.is_encoder_decoder)

    @cached_property
    def tokenizer_key(self) -> str:
        return fingerprint(self.spec.require_tokenizer())

    def encode(self, rows: Rows, cache: Cache) -> tuple[Rows, list[Fault]]:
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
        encoded = rows.derive(cache, (self.tokenizer_key, encoding), lambda raw: encoding.encode(tokenizer, raw))
        return encoded, overlong_rows(encoded, FULL_LENGTH, self.budget.source, data.overlong)

    def begin(self, train: Rows, limits: Limits) -> None:  # noqa: B027
        """Settle whatever depends on the final training rows."""

    def input_columns(self, rows: Rows) -> list[str]:
        return [name for name in rows.columns if name in self.input_names or name in ("input_ids", "labels")]

    def lengths(self, rows: Rows) -> Ints:
        """A row for each row, and a column for each side that is padded separately."""
        return np.stack([rows.lengths(name) for name in ("input_ids", "labels")[: 1 + self.has_targets]], axis=1)

    def example(self, rows: Rows, index: int, seed: Sequence[int]) -> Encoded:
        """One row's inputs. Anything random must come from `seed` and `index` alone."""
        return rows.record(index, self.input_columns(rows))

    def collate(self, rows: Rows, indices: Ints, seed: Sequence[int]) -> Batch:
        return pad([self.example(rows, int(index), seed) for index in indices], indices, self.spec.config.pad_token_id)

    def forward(self, model: Callable[..., Any], batch: Batch) -> tuple[dict[str, Tensor], Any]:
        """The loss terms as sums, and the model's output.

        The model's own mean loss is scaled back to a sum, so whatever it adds to it, such as a router's loss, stays.
        """
        inputs: dict[str, Any] = dict(batch.inputs)
        if not batch.weights["labels"]:
            # The mean over no targets is NaN, and NaN times zero is NaN.
            inputs["labels"] = inputs["labels"].clamp(min=0)
        if "use_cache" in self.input_names:
            inputs["use_cache"] = False
        output = model(**inputs)
        return {"labels": output.loss.float() * batch.weights["labels"]}, output

    def loss_terms(self, model: Callable[..., Any], batch: Batch) -> dict[str, Tensor]:
        return self.forward(model, batch)[0]

    @abstractmethod
    def score(self, model: HfModel, batch: Batch, in_lockstep: bool) -> Scored:
        """`in_lockstep` says that every forward pass is a collective, which matters to generation."""

    @abstractmethod
    def metrics(self, rows: Rows, predictions: Mapping[int, Any], loss: float) -> dict[str, float]:
        """Scores besides the loss, from the predictions for the rows at those indices."""

    def recipe(self) -> dict[str, Any]:
        """What the export needs to encode new rows as these were."""
        chosen = self.config.data.model_dump(include={"text", *self.own_settings}, exclude_defaults=True)
        budget = {"max_length": self.budget.source, "max_target_length": self.budget.target}
        kept = {key: value for key, value in chosen.items() if not key.endswith("_file")}
        return {"task": self.name, **kept, **budget, "labels": self.labels, "tokenised": self.tokenised}


def token_hits(logits: Tensor, labels: Tensor) -> list[tuple[int, int]]:
    """For each row, how many of its targets were the top prediction, and how many it has."""
    hits, targets = (logits.argmax(-1) == labels).sum(1), (labels >= 0).sum(1)
    return list(zip(hits.tolist(), targets.tolist(), strict=True))


def token_accuracy(hits: Sequence[tuple[int, int]]) -> float:
    return sum(right for right, _ in hits) / max(sum(total for _, total in hits), 1)
