"""One score for a query and a document that are read together."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from scipy.special import expit

from safetrain.config.metrics import LOSS
from safetrain.config.schema import DataConfig
from safetrain.data.columns import Role, named_labels
from safetrain.data.names import QUERY_NAMES, TEXT_PAIRS, named, named_pair
from safetrain.data.rows import Rows
from safetrain.data.source import Source
from safetrain.data.violations import Cause, Violation, violations_at
from safetrain.findings import Finding
from safetrain.models.hub import HfModel, Tokenizer
from safetrain.models.spec import Head, ModelSpec
from safetrain.scores.statistic import Statistic, constant
from safetrain.tasks.core.base import BaseTask, Outputs, Scored, Scores
from safetrain.tasks.core.batch import Batch
from safetrain.tasks.core.labelled import SEQUENCE_HEAD
from safetrain.tasks.metrics.ranking import RANKING, ranking_scores
from safetrain.tasks.preprocessing.tokenise import FULL_LENGTH, TextEncoding, origins, overlong_rows
from safetrain.tasks.retrieval.mining import Mined, mine
from safetrain.tasks.retrieval.queries import (
    Query,
    has_positives,
    labelled_columns,
    list_columns,
    pair_columns,
    problem_column,
    queries_in,
    query_roles,
    unusable_queries,
)

_QUERY = "query_key"
_DOCUMENT = "document_key"
_PASSED_OVER = "passed_over"
_NEARLY_POSITIVE = Cause(
    "false-negatives",
    "query has a document that is nearly its positive, and it is not mined as a negative",
    "queries have a document that is nearly their positive, and it is not mined as a negative",
    advice="nothing, or give your own negatives in data.negative",
    severity="note",
)


class Reranking(BaseTask):
    """The loss is binary cross-entropy on one logit. A head of that width is kept."""

    name = "reranking"
    head = Head(*SEQUENCE_HEAD, "scores")
    own_settings = frozenset({"text_pair", "negative", "label", "prefix"})
    reported = (LOSS, *RANKING)
    shares_labels = False

    @classmethod
    def is_suggested(cls, data: DataConfig, spec: ModelSpec, source: Source) -> bool:
        if not spec.has_head(cls.head) or spec.config.num_labels != 1:
            return False
        labels = named_labels(source) if data.label is None else [each for each in source.columns if each == data.label]
        values = {
            str(cell).lower() for column in labels if column not in source.class_names for cell in source.sample(column)
        }
        is_pair = data.text_pair or named(source.columns, QUERY_NAMES) or named_pair(source.columns, TEXT_PAIRS)
        is_binary = values and values <= {"0", "1", "0.0", "1.0", "true", "false"}
        return has_positives(data, source) or bool(is_pair and is_binary)

    def choose_columns(self, source: Source) -> dict[str, Any]:
        self.grouped_by = ["text"]
        self._first_source = source
        return (labelled_columns if self.labelled else pair_columns)(self.options.data, source)

    def roles(self, source: Source) -> dict[str, Role]:
        return query_roles(self.options.data, source, self.labelled, source is self._first_source)

    def configure(self, splits: Mapping[str, Rows]) -> list[Finding]:
        self.spec.config.num_labels = 1
        self.spec.config.problem_type = "multi_label_classification"
        return []

    def encode(self, rows: Rows) -> tuple[Rows, list[Violation]]:
        data = self.options.data
        texts = TextEncoding(
            self.budget.source,
            data.overlong == "truncate_left",
            "token_type_ids" in self.input_names,
            data.prefix or "",
        )
        mined = self.options.reranking.negatives if self.labelled and "label" not in rows.roles else 0
        encoding = _Encoding(texts, mined, self.labelled, list_columns(rows), self.spec.require_tokenizer())
        # Negatives are mined within a split, so that no held-out document is trained on.
        encoded = rows.alone().derive((self.tokenizer_key, encoding), encoding.encode)
        violations = unusable_queries(encoded) + overlong_rows(encoded, FULL_LENGTH, self.budget.source, data.overlong)
        return encoded, violations + violations_at(
            _NEARLY_POSITIVE, encoded, encoded.flagged(_PASSED_OVER), encoded.example
        )

    def check_rows(self, rows: Rows) -> list[Finding]:
        labels = rows.measure("labels", lambda array: array.flatten(), "only")
        if np.ptp(labels):
            return []
        message = f"every training pair has the label {labels[0]:g}"
        return [
            Finding("suspicious-labels", "error", message, "add negatives, or remove the column so that they are mined")
        ]

    def score(self, model: HfModel, batch: Batch, rows: Rows, in_lockstep: bool) -> Scored:
        sums, output = self.forward(model, batch)
        return Scored(sums, output.logits[:, 0].tolist(), self.row_sums(output, batch))

    def score_split(self, rows: Rows, outputs: Outputs, loss: Statistic) -> Scores:
        """Each query ranks its own documents, each once. One that has a single document says nothing."""
        keys = rows.values(_QUERY)
        labels = rows.measure("labels", lambda array: array.flatten(), "only")
        documents = rows.values(_DOCUMENT)
        by_query: dict[int, dict[int, int]] = defaultdict(dict)
        for index in outputs:
            by_query[keys[index]].setdefault(documents[index], index)
        ranked = (list(own.values()) for own in by_query.values() if len(own) > 1)
        return ranking_scores((own[0], np.array([outputs[index] for index in own]), labels[own]) for own in ranked)

    def trivial_rules(self, rows: Rows, outputs: Outputs, train: Rows) -> dict[str, Scores]:
        noise = dict(zip(outputs, np.random.default_rng(0).random(len(outputs)), strict=True))
        return {"random order": self.score_split(rows, noise, constant(0))}

    def prediction_and_reference(self, rows: Rows, outputs: Outputs) -> tuple[Any, Any]:
        return list(outputs.values()), [float(rows.record(index, ["labels"])["labels"][0]) for index in outputs]

    def prediction(self, rows: Rows, outputs: Outputs) -> dict[str, Any]:
        logits = np.array(list(outputs.values())).squeeze()
        return {"prediction": logits.tolist(), "score": expit(logits).tolist()}

    def preprocessing_config(self) -> dict[str, Any]:
        return super().preprocessing_config() | {"reranking": self.options.reranking.model_dump()}


@dataclass(frozen=True)
class _Encoding:
    """Everything besides the tokenizer that decides how rows are encoded; its repr is part of the cache key."""

    texts: TextEncoding
    mined: int
    labelled: bool
    lists: tuple[str, ...]
    tokenizer: Tokenizer = field(repr=False)

    def encode(self, chunk: pa.RecordBatch) -> pa.RecordBatch:
        """Each document of a query becomes a row."""
        queries = list(map(_with_checked_label, queries_in(chunk, self.lists)))
        needs_mining = self.mined and not all(each.negatives for each in queries)
        found = mine(queries, self.mined) if needs_mining else [Mined([])] * len(queries)
        rows = []
        for parent, (query, mined) in enumerate(zip(queries, found, strict=True)):
            own = Mined(query.negatives) if query.negatives or query.problem else mined
            documents = [*((text, query.label) for text in query.positives), *((text, 0.0) for text in own.negatives)]
            rows += [(parent, query, text, label, own.passed_over) for text, label in documents]
        parents, owners, documents, labels, passed_over = map(list, zip(*rows, strict=True))
        pairs = {"text": pa.array([each.text for each in owners]), "text_pair": pa.array(documents)}
        encoded = self.texts.encode(self.tokenizer, pa.record_batch(origins(chunk, parents) | pairs))
        columns = dict(zip(encoded.schema.names, encoded.columns, strict=True)) | problem_column(owners)
        for name, texts in zip((_QUERY, _DOCUMENT), pairs.values(), strict=True):
            columns[name] = pa.array(
                [xxhash.xxh3_64_intdigest(text.encode()) for text in texts.to_pylist()], pa.uint64()
            )
        columns[_PASSED_OVER] = pa.array(passed_over, pa.bool_())
        if self.labelled:
            columns["labels"] = pa.array([[label] for label in labels], pa.large_list(pa.float32()))
        return pa.record_batch(columns)


def _with_checked_label(query: Query) -> Query:
    if 0 <= query.label <= 1:
        return query
    return replace(query, label=0.0, problem=f"has the label {query.label:g}, and a relevance lies between 0 and 1")
