"""What a task provides. The methods go from reading rows, through batches and the loss, to scores."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from safetrain.config.metrics import Metric
from safetrain.config.schema import DataConfig
from safetrain.data.columns import Role, find_column, is_tokenised, text_columns
from safetrain.data.rows import Ints, Rows
from safetrain.data.source import Source
from safetrain.data.violations import Violation
from safetrain.findings import Finding
from safetrain.models.hub import HfModel, Tokenizer
from safetrain.models.limits import Bound, Limits
from safetrain.models.probing.prober import Prober
from safetrain.models.spec import Head, ModelSpec
from safetrain.scores.statistic import Statistic
from safetrain.tasks.core.batch import IGNORED, Batch, Encoded, pad, to_device
from safetrain.tasks.core.losses import TokenScores, cross_entropy_by_row, score_loss_by_row
from safetrain.tasks.core.options import TaskOptions
from safetrain.tasks.metrics.extra import extra_metrics
from safetrain.tasks.preprocessing.budget import Budget, find_budget
from safetrain.tasks.preprocessing.record_numbers import WEIGHT, RecordNumbers
from safetrain.tasks.preprocessing.tokenise import FULL_LENGTH, TextEncoding, fingerprint, overlong_rows
from safetrain.tasks.preprocessing.tokenised import input_roles

Purpose = Literal["train", "eval", "predict"]
# What `score` gave for each row, by the row's index.
Outputs = Mapping[int, Any]
Scores = dict[str, Statistic]
# No training step has the number 0. Every evaluation hides the same tokens, so scores compare across runs too.
EVALUATION_SEED = (0, 0)


@dataclass(frozen=True)
class Scored:
    """A batch's loss terms as sums, and one small output a row. Logits are never kept.

    `row_sums` has each row's part of those sums, where that is known. The loss's interval needs it.
    """

    sums: Mapping[str, Tensor]
    outputs: Sequence[Any]
    row_sums: Mapping[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Answer:
    """One prediction beside its reference. `error` is 0 for a right one, and larger for a worse one.

    `wanted` and `found` are the reference's and the prediction's (class, item) pairs, for the scores of each class.
    """

    expected: str
    given: str
    error: float
    wanted: frozenset[tuple[str, Any]] = frozenset()
    found: frozenset[tuple[str, Any]] = frozenset()


class BaseTask(ABC):
    """Says what a row is and what its loss is. Every built-in task, and the public `Task`, derives from it."""

    name: ClassVar[str]
    head: ClassVar[Head]
    # The keys under `data.` that mean something to this task and not to all.
    own_settings: ClassVar[frozenset[str]]
    # After the loss comes the score that a report leads with.
    reported: ClassVar[tuple[Metric, ...]]
    # The columns whose equal values stay on one side of a held-out split, if not all of the model's inputs.
    grouped_by: list[str] | None = None
    # Whether the label at each position is the target of the position before it.
    predicts_next: ClassVar[bool] = False
    # Whether the loss is the model's own, or one that is equal to it.
    uses_models_loss: ClassVar[bool] = True
    # Whether the model is called once for a batch, on its `input_ids`. The fast paths rely on that.
    suits_fast_paths: ClassVar[bool] = True
    # Whether a batch that is cut short, to verify or to plan with, still runs.
    can_be_cropped: ClassVar[bool] = True
    has_dropout: ClassVar[bool] = True
    # Whether the sequences of one row always begin alike.
    sequences_share_a_prompt: ClassVar[bool] = False
    takes_row_weights: ClassVar[bool] = True
    generates: ClassVar[bool] = False
    # Whether each step begins with `run_first_pass` and `couple_step`.
    has_first_pass: bool = False
    # Whether that pass is needless for a batch that `is_whole_step`.
    couples_in_batch: ClassVar[bool] = False

    @classmethod
    def for_run(cls, spec: ModelSpec, purpose: Purpose) -> type["BaseTask"]:
        """Returns the class that does this task with such a model and for such a command."""
        return cls

    @classmethod
    def is_suggested(cls, data: DataConfig, spec: ModelSpec, source: Source) -> bool:
        """Whether the columns are unmistakably this task's. Otherwise `infer_task` weighs the general tasks."""
        return False

    def __init__(self, options: TaskOptions, spec: ModelSpec, source: Source, purpose: Purpose = "train") -> None:
        """`source` is the first split. Its columns are recorded in `self.options`, and other splits must match."""
        self.spec = spec
        self.tokenised = is_tokenised(source) and options.data.text is None
        self.purpose = purpose
        self.labelled = purpose != "predict"
        self.input_names = spec.input_names(self.head)
        self.budget = Budget()
        self.labels: list[str] | None = None
        # Set where the model's class turns out to have a loss of its own, which the task would otherwise replace.
        self.keeps_custom_loss = False
        weight_column = options.data.weight if purpose == "train" else None
        self.numbers = RecordNumbers(weight_column, self.input_names if spec.custom_class else ())
        if purpose != "train" and "model_class" in spec.preprocessing_config:
            self.numbers.inputs = spec.preprocessing_config.get("extra_inputs", [])
        self.extra_metrics = extra_metrics(options.eval.metrics if self.labelled else (), self.name, self.reported)
        # The scores that those functions have returned so far, each with its function's direction.
        self.returned_metrics: dict[str, Metric] = {}
        # Whether a classifier's outputs hold the probability of every class.
        self.keeps_probabilities = False
        self.options = options
        self.options = options.updated(self.choose_columns(source))

    @abstractmethod
    def choose_columns(self, source: Source) -> dict[str, Any]:
        """The settings, such as data.text, that name the columns."""

    def roles(self, source: Source) -> dict[str, Role]:
        """Says which of the source's columns are read, under which name and as what type."""
        data = self.options.data
        if self.tokenised:
            return input_roles(source, [name for name in self.input_names if name != "labels"])
        roles = {"text": Role(text_columns(source, data.text), "text")}
        for name in ("text_pair", "target")[: 1 + self.labelled]:
            column = getattr(data, name)
            if column:
                found = find_column(source, f"data.{name}", column)
                roles[name] = Role((found,), "one text" if name == "target" else "text")
        return roles

    @property
    def shares_labels(self) -> bool:
        """Whether the labels of a mixture are settled once, so that one task encodes all of its sources."""
        return "label" in self.own_settings

    def is_running_text(self, source: Source) -> bool:
        """Whether the rows are lines of one text, which is cut into blocks."""
        return source.is_plain_text and "block_size" in self.own_settings and self.options.data.block_size != 0

    def normalise_labels(self, rows: Rows) -> tuple[Rows, list[Violation]]:
        """Returns the rows with their final labels, and those to drop before the validation split is held out."""
        return rows, []

    @abstractmethod
    def configure(self, splits: Mapping[str, Rows]) -> list[Finding]:
        """Fit the model's config and tokenizer to the data. The limits are probed afterwards."""

    def unread_weights(self, model: HfModel) -> set[str]:
        """Names the parameters that have no part in this task. They are frozen, and a checkpoint may lack them."""
        return set()

    def media_limits(self, prober: Prober) -> Limits:
        """The limits of a model that reads no text."""
        return Limits({"labels": Bound(self.spec.config.num_labels)}, None, None, None, None)

    def resolve_max_lengths(self, limits: Limits, prober: Prober) -> list[Finding]:
        self.budget, findings = find_budget(self.options.data, limits, self.has_decoder_labels)
        return findings

    @property
    def has_decoder_labels(self) -> bool:
        """Whether `labels` is a sequence of its own, with its own length."""
        return self.head.is_lm_head and bool(self.spec.config.is_encoder_decoder)

    @cached_property
    def tokenizer_key(self) -> str:
        return fingerprint(self.spec.require_tokenizer())

    def encode(self, rows: Rows) -> tuple[Rows, list[Violation]]:
        """Rows with the model's input columns, and violations in those. Tokenised rows are never cut or repaired."""
        if self.tokenised:
            return rows, []
        data = self.options.data
        tokenizer = self.spec.require_tokenizer()
        encoding = TextEncoding(
            self.budget.source,
            cut_left=data.overlong == "truncate_left",
            takes_segments="token_type_ids" in self.input_names,
            prefix=data.prefix or "",
            max_target_length=self.budget.target,
        )
        encoded = rows.derive((self.tokenizer_key, encoding), lambda chunk: encoding.encode(tokenizer, chunk))
        return encoded, overlong_rows(encoded, FULL_LENGTH, self.budget.source, data.overlong)

    def begin(self, rows: Rows, limits: Limits) -> None:  # noqa: B027
        """Settle whatever depends on the final rows of the first split."""

    def check_rows(self, rows: Rows) -> list[Finding]:
        """Returns what only the final training rows as a whole can show."""
        return []

    def show(self, rows: Rows) -> str | None:
        """Renders one encoded row to show which tokens get a loss, or returns None where that is obvious."""
        return None

    def sequences(self, rows: Rows) -> list[str]:
        """The columns of token ids that go through the model."""
        return ["input_ids"]

    def input_columns(self, rows: Rows) -> list[str]:
        wanted = {*self.input_names, "input_ids", "labels"} - set(self.numbers.inputs or ())
        return [name for name in rows.columns if name in wanted]

    def per_token(self, lists: Sequence[str]) -> list[str]:
        """Those of the columns of lists that hold a value for each token."""
        return [name for name in lists if name != "labels" or self.head.labels_per_token]

    def lengths(self, rows: Rows) -> Ints:
        """Returns the token counts, with shape (rows, sequences that are padded separately)."""
        sides = ("input_ids", "labels")[: 1 + (self.has_decoder_labels and "labels" in rows.columns)]
        return lengths_of(rows, sides)

    def shapes(self, rows: Rows) -> Ints:
        """Returns a group id for each row. Only rows of one group share a batch, for models that padding affects."""
        return np.broadcast_to(np.int64(0), len(rows))

    def example(self, rows: Rows, index: int, seed: Sequence[int]) -> Encoded:
        """One row's inputs. Anything random must come from `seed` and `index` alone."""
        return rows.record(index, self.input_columns(rows))

    def pad(self, examples: list[Encoded]) -> tuple[dict[str, NDArray[Any]], Ints]:
        """The examples as arrays, and each one's tokens."""
        arrays = pad(examples, self.spec.config.pad_token_id)
        return arrays, arrays["attention_mask"].sum(axis=1)

    def count_targets(self, arrays: Mapping[str, NDArray[Any]]) -> NDArray[Any] | None:
        """Returns for each row how many things the model's mean loss runs over, or None without labels."""
        labels = arrays.get("labels")
        if labels is None:
            return None
        if self.head.targets in ("scores", "span"):
            return np.ones(len(labels))
        targets = labels[:, 1:] if self.predicts_next else labels
        return np.asarray((targets != IGNORED).reshape(len(labels), -1).sum(axis=1))

    @property
    def loss_settings(self) -> list[str]:
        """The settings in use that make the training loss another than the plain one."""
        in_use = {
            "train.class_weights": self.options.class_weights != "none",
            "train.label_smoothing": self.options.label_smoothing,
            "data.weight": self.options.data.weight,
        }
        return [key for key, is_used in in_use.items() if is_used and self.purpose == "train"]

    def row_factors(self, arrays: Mapping[str, NDArray[Any]], rows: Rows, indices: Ints) -> NDArray[np.float32]:
        """Returns what each training row's loss is multiplied by."""
        if self.numbers.weight_column is None:
            return np.ones(len(indices), np.float32)
        return self.numbers.of(WEIGHT, rows, indices)

    def collate(self, rows: Rows, indices: Ints, seed: Sequence[int]) -> Batch:
        return self.batch_of(*self.pad([self.example(rows, int(index), seed) for index in indices]), rows, indices)

    def batch_of(self, arrays: Mapping[str, NDArray[Any]], tokens: Ints, rows: Rows, indices: Ints) -> Batch:
        """Builds a `Batch`. Row weights and label smoothing apply only to the train split."""
        extra = {name: self.numbers.of(name, rows, indices) for name in self.numbers.inputs or ()}
        inputs = {name: torch.from_numpy(array) for name, array in (extra | dict(arrays)).items()}
        counts = self.count_targets(arrays)
        if counts is None:
            return Batch(inputs, indices, {}, tokens)
        if rows.split != "train" or not self.loss_settings:
            return Batch(inputs, indices, {"labels": counts.astype(np.float64)}, tokens)
        factors = self.row_factors(arrays, rows, indices)
        weights = {"labels": counts * factors.astype(np.float64)}
        return Batch(inputs, indices, weights, tokens, row_factors=factors, smoothing=self.options.label_smoothing)

    def model_inputs(self, batch: Batch) -> dict[str, Any]:
        inputs: dict[str, Any] = dict(batch.inputs)
        if "labels" in inputs and not batch.term_weights["labels"]:
            # The mean over no targets is NaN, and NaN times zero is NaN.
            inputs["labels"] = inputs["labels"].clamp(min=0)
        return inputs | ({"use_cache": False} if "use_cache" in self.input_names else {})

    def forward(self, model: Callable[..., Any], batch: Batch) -> tuple[dict[str, Tensor], Any]:
        """The loss terms as sums, and the model's output.

        The model's own mean loss is scaled back to a sum, so whatever it adds to it, such as a router's loss, stays.
        """
        output = model(**self.model_inputs(batch))
        if batch.row_factors is None or isinstance(output, TokenScores):
            return {name: output.loss.float() * weight for name, weight in batch.term_weights.items()}, output
        losses = self._usual_losses(output.logits, batch.inputs["labels"], batch.smoothing)
        return {"labels": (losses * to_device(batch.row_factors, losses.device)).sum()}, output

    def _usual_losses(self, logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
        if self.head.targets == "scores":
            return score_loss_by_row(logits, labels, self.spec.config.problem_type == "regression")
        return cross_entropy_by_row(logits, labels, self.predicts_next, smoothing)

    def models_and_usual_loss(self, model: Callable[..., Any], batch: Batch) -> tuple[float | None, float]:
        """Returns the mean loss of a batch as the model computes it, and as it follows from the model's logits."""
        output = model(**self.model_inputs(batch))
        counts = self.count_targets({"labels": batch.inputs["labels"].numpy()})
        if counts is None or not counts.any() or not batch.term_weights["labels"]:
            return None, 0.0
        usual = self._usual_losses(output.logits, batch.inputs["labels"], 0.0).sum() / counts.sum()
        return float(output.loss), float(usual)

    def for_first_pass(self, batch: Batch) -> Batch:
        """Returns the batch that `run_first_pass` gets."""
        return batch

    def run_first_pass(self, model: Any, batch: Batch) -> Tensor:
        """Returns something for each row, computed without gradients."""
        raise NotImplementedError

    def couple_step(self, outputs: Tensor, row_values: Mapping[str, NDArray[Any]]) -> Tensor:
        """Turns the first pass of all rows of a step into each row's input `first_pass`."""
        raise NotImplementedError

    def check_model(self, run: Callable[[Mapping[str, Tensor]], Any], rows: Rows, is_half: bool) -> list[Finding]:
        """Experiments of the dry run. `run` calls the real model without gradients, and on every rank alike."""
        return []

    def check_step(self, step: int, loss: float, is_half: bool) -> list[Finding]:
        """Returns what the loss of a training step says of the run."""
        return []

    def check_scores(self, step: int, rows: Rows, outputs: Outputs) -> list[Finding]:
        """Returns what a validation says of the run."""
        return []

    def loss_terms(self, model: Callable[..., Any], batch: Batch) -> dict[str, Tensor]:
        """Returns each term of the loss as a sum over the batch. The strategy divides it by its weight."""
        return self.forward(model, batch)[0]

    @abstractmethod
    def score(self, model: HfModel, batch: Batch, rows: Rows, in_lockstep: bool) -> Scored:
        """Evaluates a batch. `in_lockstep` says that every forward pass is a collective, as under FSDP."""

    def row_sums(self, output: Any, batch: Batch) -> dict[str, Tensor]:
        """For `Scored`, from the output of `forward`. Nothing is known of the rows' parts in a custom loss."""
        labels = batch.inputs.get("labels")
        if labels is None or self.keeps_custom_loss or labels.is_floating_point() != (self.head.targets == "scores"):
            return {}
        if isinstance(output, TokenScores):
            return {} if output.losses is None else {"labels": output.losses.sum(1)}
        return {"labels": self._usual_losses(output.logits, labels, 0.0)}

    @abstractmethod
    def score_split(self, rows: Rows, outputs: Outputs, loss: Statistic) -> Scores:
        """Scores besides the loss."""

    def trivial_rules(self, rows: Rows, outputs: Outputs, train: Rows) -> dict[str, Scores]:
        """Scores rules that need no model on the rows of `outputs`. They may learn from `train`."""
        return {}

    def trivial_prediction(self, train: Rows) -> Any:
        """What the first of those rules predicts, if that is the same for every row."""
        return None

    @property
    def known_metrics(self) -> list[Metric]:
        return [*self.reported, *(each.metric for each in self.extra_metrics)]

    def metric(self, name: str) -> Metric:
        known = {metric.name: metric for metric in self.known_metrics} | self.returned_metrics
        return known.get(name, Metric(name))

    @property
    def objective(self) -> Metric:
        """The metric that `eval.metric` names."""
        return self.metric(self.options.eval.metric)

    @abstractmethod
    def prediction(self, rows: Rows, outputs: Outputs) -> dict[str, Any]:
        """`prediction`, `score` and any more for one record, from the outputs of the rows that it became."""

    def answers(self, rows: Rows, outputs: Outputs) -> Answer | None:
        """What one record's answer should be and what it was, where the task has such a thing."""
        return None

    def prediction_and_reference(self, rows: Rows, outputs: Outputs) -> tuple[Any, Any] | None:
        """What the functions of `eval.metrics` get for one record. None leaves it out."""
        return self.prediction(rows, outputs)["prediction"], None

    def served_ids(self, tokenizer: Tokenizer, raw: Rows, index: int) -> list[int] | None:
        """Returns the ids that a server's usual call makes of a raw row, or None if no call takes a whole row."""
        return None

    def _plain_call(self, tokenizer: Tokenizer, raw: Rows, index: int) -> list[int]:
        row = raw.record(index, [name for name in ("text", "text_pair") if name in raw.columns])
        text = (self.options.data.prefix or "") + row["text"] + (self.options.data.separator or "")
        return list(tokenizer(text, row.get("text_pair"))["input_ids"])

    def preprocessing_config(self) -> dict[str, Any]:
        """What the export needs to encode new rows as these were."""
        chosen = self.options.data.model_dump(include={"text", "overlong", *self.own_settings}, exclude_defaults=True)
        budget = {"max_length": self.budget.source, "max_target_length": self.budget.target}
        own = (
            {
                "model_class": self.spec.settings.target,
                "model_args": self.spec.settings.args,
                "extra_inputs": self.numbers.inputs or [],
            }
            if self.spec.settings.target
            else {}
        )
        kept = {key: value for key, value in chosen.items() if not key.endswith("_file")}
        return {"task": self.name, **kept, **budget, "labels": self.labels, "tokenised": self.tokenised, **own}


def lengths_of(rows: Rows, columns: Sequence[str]) -> Ints:
    if len(columns) == 1:
        return rows.lengths(columns[0])[:, None]
    return rows.remembered(("sides", columns), lambda: np.stack([rows.lengths(name) for name in columns], axis=1))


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
