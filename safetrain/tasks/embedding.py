"""One vector for each text, so that a query lies near its positives."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from safetrain.config.metrics import LOSS, Metric
from safetrain.config.schema import DataConfig
from safetrain.data.columns import Role, text_columns
from safetrain.data.names import QUERY_NAMES, named
from safetrain.data.rows import Ints, Rows
from safetrain.data.source import Source
from safetrain.data.violations import Violation
from safetrain.findings import Finding, refusal, usage_error
from safetrain.findings.commands import override
from safetrain.models.hub import HfModel, Tokenizer
from safetrain.models.limits import Limits
from safetrain.models.probing.prober import Prober
from safetrain.models.sentence_model import SentenceModel
from safetrain.models.spec import BARE, ModelSpec
from safetrain.scores.statistic import Statistic, correlations, mean
from safetrain.tasks.core.base import Outputs, Scored, Scores, as_setting, only
from safetrain.tasks.core.batch import FIRST_PASS, Batch, to_device
from safetrain.tasks.core.several import SeveralSequences, cells_at, key_of
from safetrain.tasks.metrics.ranking import RANKING, ranking_scores
from safetrain.tasks.preprocessing.budget import Budget
from safetrain.tasks.preprocessing.tokenise import FULL_LENGTH, TextEncoding, origins, overlong_rows
from safetrain.tasks.retrieval import losses
from safetrain.tasks.retrieval.checks import collapsed, missing_prefixes, shared_positives
from safetrain.tasks.retrieval.queries import (
    has_positives,
    labelled_columns,
    list_columns,
    problem_column,
    queries_in,
    query_roles,
    unusable_queries,
)

_PREFIXES = ("", "positive_", "negative_")
_CORRELATIONS = (Metric("spearman"), Metric("pearson"))
_OVERLAP_WIDTH = 2048
_QUERIES_AT_ONCE = 256


class Embedding(SeveralSequences):
    """The loss spans the step. Where that takes several passes, a first one finds each vector's gradient."""

    name = "embedding"
    head = BARE
    own_settings = frozenset({"text_pair", "negative", "label", "prefix"})
    reported = (LOSS, *RANKING, *_CORRELATIONS)
    prefixes = _PREFIXES
    has_first_pass = couples_in_batch = True
    takes_row_weights = False

    @classmethod
    def is_suggested(cls, data: DataConfig, spec: ModelSpec, source: Source) -> bool:
        return has_positives(data, source)

    def choose_columns(self, source: Source) -> dict[str, Any]:
        data = self.options.data
        self.grouped_by = ["text"]
        self._model = self._sentence_model()
        self._first_source = source
        settings = {"embedding.pooling": self._model.pooling}
        if not self.labelled:
            text = text_columns(source, data.text or named(source.columns, QUERY_NAMES)[:1] or None)
            return settings | {"data.text": as_setting(text), "data.text_pair": None}
        columns = labelled_columns(data, source)
        names = [each.name for each in (LOSS, *(_CORRELATIONS if columns["data.label"] else RANKING))]
        metric = self.options.eval.metric
        if metric not in names and self.objective in self.reported:
            raise usage_error(f"these rows have no metric {metric}", f"choose from {', '.join(names)}")
        return settings | columns

    def _sentence_model(self) -> SentenceModel:
        """The checkpoint's own, with what the user has set."""
        asked = self.options.embedding
        config = self.spec.config
        if config.is_encoder_decoder:
            raise refusal(
                "task-mismatch", f"a {config.model_type} model has a decoder too", "choose an encoder or a decoder"
            )
        self._width = int(config.get_text_config().hidden_size)
        if asked.dims and max(asked.dims) > self._width:
            message = f"embedding.dims has {max(asked.dims)}, and the model's vectors have {self._width} numbers"
            raise usage_error(message, override("embedding.dims", [min(each, self._width) for each in asked.dims]))
        model = SentenceModel.load(self.spec.settings)
        usual = model.pooling or ("lasttoken" if self.spec.is_decoder else "mean")
        given = {"query": self.options.data.prefix, "document": asked.document_prefix}
        own = {"query": model.query_prompt, "document": model.document_prompt}
        prompts = {name: own[name] or "" if text is None else text for name, text in given.items()}
        return replace(
            model, pooling=usual if asked.pooling == "auto" else asked.pooling, prompts={**model.prompts, **prompts}
        )

    def roles(self, source: Source) -> dict[str, Role]:
        return query_roles(self.options.data, source, self.labelled, source is self._first_source)

    def configure(self, splits: Mapping[str, Rows]) -> list[Finding]:
        is_set = self._model.prompts["query"] or self.options.data.prefix is not None
        found = [] if is_set else missing_prefixes(self.spec.settings, next(iter(splits.values())))
        return found + shared_positives(splits)

    @property
    def pooling(self) -> str:
        return str(self._model.pooling)

    def unread_weights(self, model: HfModel) -> set[str]:
        return {name for name, _ in model.named_parameters() if name.startswith("pooler.")}

    def resolve_max_lengths(self, limits: Limits, prober: Prober) -> list[Finding]:
        findings = super().resolve_max_lengths(limits, prober)
        own = self._model.max_length
        if own and self.options.data.max_length == "auto":
            self.budget = Budget(min(own, self.budget.source or own))
        self.spec.extra_files = replace(self._model, max_length=self.budget.source).files(self._width)
        return findings

    def encode(self, rows: Rows) -> tuple[Rows, list[Violation]]:
        policy = self.options.data.overlong
        prompts = self._model.prompts
        encoding = _Encoding(
            TextEncoding(self.budget.source, cut_left=policy == "truncate_left", takes_segments=False),
            (prompts["query"], prompts["document"], prompts["document"]),
            self._model.lowers_case,
            list_columns(rows),
            self.spec.require_tokenizer(),
        )
        encoded = rows.derive((self.tokenizer_key, encoding), encoding.encode)
        return encoded, unusable_queries(encoded) + overlong_rows(encoded, FULL_LENGTH, self.budget.source, policy)

    def check_rows(self, rows: Rows) -> list[Finding]:
        if self.options.batch_size > 1 or "negative_input_ids" in rows.columns:
            return []
        message = "a step of one pair has nothing to compare it with, so its loss is always zero"
        return [Finding("no-gradient", "error", message, "train.batch_size=32, or more")]

    def show(self, rows: Rows) -> str:
        sequences = rows.record(0, self.sequences(rows)).values()
        return " | ".join(self.spec.require_tokenizer().decode(ids.tolist())[:160] for ids in sequences)

    def row_values(self, rows: Rows, indices: Ints) -> dict[str, NDArray[Any]]:
        keys = cells_at(rows, indices, [name.replace("input_ids", "key") for name in self.sequences(rows)])
        return {"keys": keys} | ({"label": cells_at(rows, indices, ["label"])[:, 0]} if "label" in rows.columns else {})

    def _vectors(self, model: Callable[..., Any], batch: Batch) -> tuple[Tensor, Any]:
        """Returns them with the shape (rows, texts of a row, width), and the model's output."""
        output = model(**self.model_inputs(batch))
        vectors = self._model.pooled(output.last_hidden_state, batch.inputs["attention_mask"])
        return torch.unflatten(vectors, 0, (len(batch.row_tokens), -1)), output

    def _losses(self, vectors: Tensor, row_values: Mapping[str, NDArray[Any]]) -> Tensor:
        """Returns each row's loss among the given rows."""
        settings = self.options.embedding
        name = "label" if "label" in row_values else "keys"
        loss = losses.cosent if name == "label" else losses.in_batch_negatives
        values = to_device(row_values[name].astype(np.float32 if name == "label" else np.int64), vectors.device)
        with torch.autocast(vectors.device.type, enabled=False):
            each = [loss(vectors[..., :width], values, settings.scale) for width in settings.dims or [self._width]]
        return torch.stack(each).sum(dim=0)

    def run_first_pass(self, model: Any, batch: Batch) -> Tensor:
        return self._vectors(model, batch)[0]

    def couple_step(self, outputs: Tensor, row_values: Mapping[str, NDArray[Any]]) -> Tensor:
        """Gives each row its loss, followed by the gradient of the step's summed loss by its vectors."""
        with torch.enable_grad():
            vectors = outputs.detach().requires_grad_()
            each = self._losses(vectors, row_values)
            [gradient] = torch.autograd.grad(each.sum(), vectors)
        return torch.cat([each.detach()[:, None], gradient.flatten(1)], dim=1)

    def forward(self, model: Callable[..., Any], batch: Batch) -> tuple[dict[str, Tensor], Any]:
        vectors, output = self._vectors(model, batch)
        if batch.is_whole_step:
            each = self._losses(vectors, batch.row_values)
        elif FIRST_PASS in batch.inputs:
            loss, gradient = batch.inputs[FIRST_PASS].tensor_split([1], dim=1)
            # The second term is zero, and gives the vectors that gradient.
            each = loss[:, 0] + ((vectors - vectors.detach()).flatten(1) * gradient).sum(dim=1)
        else:  # The checks before step 1 need a loss that each row has by itself.
            each = (vectors[:, 0] - vectors[:, 1]).square().mean(dim=-1)
        return {"labels": batch.weighted_sum(each)}, output

    def score(self, model: HfModel, batch: Batch, rows: Rows, in_lockstep: bool) -> Scored:
        vectors = self._vectors(model, batch)[0]
        return Scored({}, list((F.normalize(vectors, dim=-1) if self._model.normalises else vectors).cpu().numpy()))

    def score_split(self, rows: Rows, outputs: Outputs, loss: Statistic) -> Scores:
        """The loss is that of steps of the rows in their order, however they were batched."""
        indices = list(outputs)
        vectors = torch.from_numpy(np.stack(list(outputs.values())))
        values = self.row_values(rows, np.array(indices))
        size = self.spec.preprocessing_config.get("batch_size") if self.purpose != "train" else None
        steps = torch.arange(len(vectors)).split(size or self.options.batch_size)
        each = [
            self._losses(vectors[step], {name: own[step.numpy()] for name, own in values.items()}) for step in steps
        ]
        measure = _correlations if "label" in values else _retrieval
        scores = {"loss": mean(indices, torch.cat(each).numpy(), "positive"), **measure(indices, vectors, values)}
        for width in (width for width in self.options.embedding.dims or () if width < self._width):
            name, score = next(iter(measure(indices, vectors[..., :width], values).items()))
            scores[f"{name}_width_{width}"] = score
        return scores

    def trivial_rules(self, rows: Rows, outputs: Outputs, train: Rows) -> dict[str, Scores]:
        """A text's vector counts its distinct tokens, hashed into a fixed width."""
        indices = list(outputs)
        sides = self.sequences(rows)
        vectors = np.zeros((len(indices), len(sides), _OVERLAP_WIDTH), np.float32)
        for own, index in zip(vectors, indices, strict=True):
            for vector, ids in zip(own, rows.record(index, sides).values(), strict=True):
                vector[ids % _OVERLAP_WIDTH] = 1
        values = self.row_values(rows, np.array(indices))
        measure = _correlations if "label" in values else _retrieval
        return {"token overlap": measure(indices, torch.from_numpy(vectors), values)}

    def prediction_and_reference(self, rows: Rows, outputs: Outputs) -> tuple[Any, Any]:
        first = min(outputs)
        return outputs[first].tolist(), rows.record(first, ["label"])["label"] if "label" in rows.columns else None

    def check_scores(self, step: int, rows: Rows, outputs: Outputs) -> list[Finding]:
        return collapsed(step, np.stack([vectors[0] for vectors in outputs.values()]))

    def prediction(self, rows: Rows, outputs: Outputs) -> dict[str, Any]:
        return {"prediction": only(outputs)[0].tolist(), "score": None}

    def preprocessing_config(self) -> dict[str, Any]:
        own = {"embedding": self.options.embedding.model_dump(), "batch_size": self.options.batch_size}
        return super().preprocessing_config() | own


def _correlations(indices: list[int], vectors: Tensor, values: Mapping[str, NDArray[Any]]) -> Scores:
    similarities = F.cosine_similarity(vectors[:, 0], vectors[:, 1], dim=-1).numpy()
    scores = correlations(indices, similarities, values["label"], empty=np.nan)
    return {name: scores[name] for name in ("spearman", "pearson")}


def _retrieval(indices: list[int], vectors: Tensor, values: Mapping[str, NDArray[Any]]) -> Scores:
    """Each query searches every document of the split."""
    keys = values["keys"]
    unit = F.normalize(vectors, dim=-1)
    documents, firsts = np.unique(keys[:, 1:], return_index=True)
    corpus = unit[:, 1:].flatten(0, 1)[firsts]
    queries = np.unique(keys[:, 0], return_index=True)[1]
    blocks = np.split(queries, range(_QUERIES_AT_ONCE, len(queries), _QUERIES_AT_ONCE))
    return ranking_scores(
        (indices[query], scores, np.isin(documents, keys[keys[:, 0] == keys[query, 0], 1]).astype(float))
        for block in blocks
        for query, scores in zip(block, (unit[block, 0] @ corpus.T).numpy(), strict=True)
    )


@dataclass(frozen=True)
class _Encoding:
    """Everything besides the tokenizer that decides how rows are encoded; its repr is part of the cache key."""

    texts: TextEncoding
    prompts: tuple[str, str, str]
    lowers_case: bool
    lists: tuple[str, ...]
    tokenizer: Tokenizer = field(repr=False)

    def encode(self, chunk: pa.RecordBatch) -> pa.RecordBatch:
        """A query with several positives or negatives becomes as many rows. A missing negative repeats the positive."""
        rows = []
        for parent, query in enumerate(queries_in(chunk, self.lists)):
            for nth in range(max(len(query.positives), len(query.negatives))):
                positive = query.positives[nth % len(query.positives)]
                negative = query.negatives[nth % len(query.negatives)] if query.negatives else positive
                rows.append((parent, query, (query.text, positive, negative)))
        parents, queries, texts = zip(*rows, strict=True)
        places = origins(chunk, parents)
        columns = places | problem_column(list(queries))
        lengths = []
        for side in range(sum(name in chunk.schema.names for name in ("text", "text_pair", "negative"))):
            given = pa.array([self._prompted(own[side], self.prompts[side]) for own in texts])
            encoded = self.texts.encode(self.tokenizer, pa.record_batch({**places, "text": given}))
            columns[f"{_PREFIXES[side]}input_ids"] = encoded["input_ids"]
            columns[f"{_PREFIXES[side]}key"] = pa.array(map(key_of, encoded["input_ids"].to_pylist()), pa.int64())
            lengths.append(encoded[FULL_LENGTH].to_numpy())
        columns |= {"label": pa.array([each.label for each in queries])} if "label" in chunk.schema.names else {}
        return pa.record_batch(columns | {FULL_LENGTH: pa.array(np.max(lengths, axis=0))})

    def _prompted(self, text: str, prompt: str) -> str:
        text = text if text.startswith(prompt) else prompt + text
        return text.lower() if self.lowers_case else text
