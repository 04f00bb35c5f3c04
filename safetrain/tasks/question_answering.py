"""Finding the answer to a question in its context, or finding that there is none."""

import json
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import torch.nn.functional as F
from torch import Tensor

from safetrain.config.metrics import LOSS, Metric
from safetrain.data.columns import Role, find_column, missing_column, text_columns
from safetrain.data.names import QUESTIONS_AND_CONTEXTS, named, named_pair
from safetrain.data.readers.bounds import CONTEXT_CHARACTERS
from safetrain.data.rows import Mask, Rows
from safetrain.data.source import Source
from safetrain.data.violations import Cause, Violation, violations_at
from safetrain.findings import Example, Finding
from safetrain.models.hub import HfModel
from safetrain.models.limits import Limits
from safetrain.models.spec import Head
from safetrain.models.special_tokens import settle_start_and_end
from safetrain.scores.statistic import Statistic, mean
from safetrain.tasks.core.base import Answer, BaseTask, Outputs, Scored, Scores, as_setting, by_record
from safetrain.tasks.core.batch import Batch, to_device
from safetrain.tasks.core.language_model import marked
from safetrain.tasks.metrics.answers import Answers, BadAnswerError, match
from safetrain.tasks.preprocessing.context_windows import (
    ANSWER_LOST,
    CHARACTER_ENDS,
    CHARACTER_STARTS,
    OUTSIDE,
    ContextWindows,
    null_position,
)
from safetrain.tasks.preprocessing.long_texts import in_groups
from safetrain.tasks.preprocessing.tokenise import FULL_LENGTH, overlong_rows

_POSITIONS = ("start_positions", "end_positions")
_ANSWER_NAMES = (("answers.text",), ("answers", "answer", "answertext", "answer.text"))
_START_NAMES = (("answers.answerstart", "answer.answerstart", "answerstart", "start"),)
_USUAL_STRIDE = 128
_USUAL_LONGEST_ANSWER = 30
_INVALID = Cause(
    "answer-span-invalid",
    "answer is not where its offsets say",
    "answers are not where their offsets say",
    advice="correct the offsets, which count characters from 0",
)
_LOST = Cause(
    "rows-truncated",
    "answer fits in no window, and is trained as absent",
    "answers fit in no window, and are trained as absent",
    advice="raise data.stride or data.max_length",
    severity="warning",
)


class _Best(NamedTuple):
    """A window's best span, with its logits' sum and its probability, and the same for "no answer"."""

    first: int
    last: int
    logit: float
    probability: float
    null_logit: float
    null_probability: float


class QuestionAnswering(BaseTask):
    name = "question_answering"
    head = Head("AutoModelForQuestionAnswering", "MODEL_FOR_QUESTION_ANSWERING_MAPPING", "span")
    own_settings = frozenset({"text_pair", "label", "stride"})
    reported = (LOSS, Metric("exact_match"), Metric("f1"))
    grouped_by = ["text_pair", "input_ids"]  # noqa: RUF012

    def choose_columns(self, source: Source) -> dict[str, Any]:
        data = self.options.data
        if self.tokenised:
            return {"data.label": data.label or list(_POSITIONS)}
        usual = named_pair(source.columns, QUESTIONS_AND_CONTEXTS) or (None, None)
        wanted = data.text_pair or usual[1] or next(iter(named(source.columns, (("context",),))), None)
        if wanted is None:
            message = f"cannot tell which column of {source.file} holds the context"
            raise missing_column(source, message, "data.text_pair", source.columns)
        context = find_column(source, "data.text_pair", wanted)
        question = text_columns(source, data.text or usual[0], (context,))
        answers = as_setting(self._answer_columns(source)) if self.labelled else None
        return {"data.text": as_setting(question), "data.text_pair": context, "data.label": answers}

    def _answer_columns(self, source: Source) -> tuple[str, ...]:
        """The answers, and their offsets where those have a column of their own."""
        given = self.options.data.label
        if isinstance(given, list):
            return tuple(find_column(source, "data.label", name) for name in given[:2])
        if given is not None and f"{given}.text" in source.columns:
            return tuple(name for name in (f"{given}.text", f"{given}.answer_start") if name in source.columns)
        texts = [find_column(source, "data.label", given)] if given else named(source.columns, _ANSWER_NAMES)
        if not texts:
            message = f"cannot tell which column of {source.file} holds the answers"
            raise missing_column(source, message, "data.label", source.columns)
        return (texts[0], *named(source.columns, _START_NAMES)[:1])

    def roles(self, source: Source) -> dict[str, Role]:
        roles = {name: role for name, role in super().roles(source).items() if name not in _POSITIONS}
        return roles | ({"label": Role(self._answer_columns(source), "json")} if self.labelled else {})

    def normalise_labels(self, rows: Rows) -> tuple[Rows, list[Violation]]:
        too_long = [] if self.tokenised else _too_long(rows)
        if not self.labelled:
            return rows, too_long
        context = "input_ids" if self.tokenised else "text_pair"

        def find_wrong() -> Mask:
            pairs = zip(rows.cells("label"), rows.cells(context), strict=True)
            return np.fromiter((self._problem(*pair) is not None for pair in pairs), bool, len(rows))

        def explain(index: int) -> Example:
            problem = self._problem(*rows.record(index, ["label", context]).values())
            return rows.example(index, rows.user_column("label"), detail=f"the answer {problem}")

        return rows, too_long + violations_at(_INVALID, rows, rows.mask("wrong answers", find_wrong), explain)

    def _problem(self, cell: str, context: Any) -> str | None:
        try:
            _token_span(cell, len(context)) if self.tokenised else Answers.read(cell, context)
        except BadAnswerError as error:
            return str(error)
        return None

    def configure(self, splits: Mapping[str, Rows]) -> list[Finding]:
        if not self.tokenised:
            self.spec.require_offsets("finding answers")
        if self.spec.config.is_encoder_decoder:
            settle_start_and_end(self.spec)
        self.spec.config.num_labels = 2  # The head's outputs: start and end.
        return []

    def encode(self, rows: Rows) -> tuple[Rows, list[Violation]]:
        if self.tokenised:
            return rows.with_column("labels", "spans", _token_spans) if self.labelled else rows, []
        data = self.options.data
        budget = self.budget.source
        tokenizer = self.spec.tokenizer
        stride = min(_USUAL_STRIDE, (budget or 3 * _USUAL_STRIDE) // 3) if data.stride == "auto" else data.stride
        windows = ContextWindows(budget, stride, "token_type_ids" in self.input_names)
        rows = _in_windows(rows, (self.tokenizer_key, windows), partial(windows.encode, tokenizer))
        violations = overlong_rows(rows, FULL_LENGTH, windows.longest_question, data.overlong)
        return rows, violations + violations_at(_LOST, rows, rows.flagged(ANSWER_LOST), rows.example)

    def begin(self, rows: Rows, limits: Limits) -> None:
        """A model says "no answer" only if it was trained to, and picks no span far longer than it has seen."""
        preprocessing_config = self.spec.preprocessing_config if self.purpose != "train" else {}
        self._longest = preprocessing_config.get("longest_answer", _USUAL_LONGEST_ANSWER)
        self._may_abstain = preprocessing_config.get("abstains")
        if self.labelled and not preprocessing_config:
            longest = rows.fact("longest answer", lambda: max(last - first for first, last in rows.cells("labels")))
            self._longest = max(self._longest, longest + 1 if self.purpose == "train" else 0)
            answers = (self._accepted(rows, index) for index in range(len(rows)))
            self._may_abstain = rows.fact(
                ("abstains", getattr(self.spec.tokenizer, "cls_token_id", None)), lambda: not all(answers)
            )

    def show(self, rows: Rows) -> str | None:
        if not self.labelled:
            return None
        ids, (first, last) = rows.record(0, ["input_ids", "labels"]).values()
        return marked(self.spec.tokenizer, ids, (first <= at <= last for at in range(len(ids))))

    def model_inputs(self, batch: Batch) -> dict[str, Any]:
        return {name: each for name, each in super().model_inputs(batch).items() if name != "labels"}

    def forward(self, model: Callable[..., Any], batch: Batch) -> tuple[dict[str, Tensor], Any]:
        """The stock loss counts padding among the positions, and so depends on a row's batch. This one does not."""
        takes_models_loss = self.keeps_custom_loss and bool(batch.term_weights)
        output = model(**self.model_inputs(batch), **(_positions(batch) if takes_models_loss else {}))
        logits = _span_logits(output, batch)
        if takes_models_loss or not batch.term_weights:
            return {name: output.loss.float() * weight for name, weight in batch.term_weights.items()}, logits
        weights = to_device(batch.row_weights["labels"].astype(np.float32), logits.device)
        return {"labels": (_span_losses(logits, batch.inputs["labels"]) * weights).sum()}, logits

    def models_and_usual_loss(self, model: Callable[..., Any], batch: Batch) -> tuple[float | None, float]:
        output = model(**self.model_inputs(batch), **_positions(batch))
        usual = _span_losses(_span_logits(output, batch), batch.inputs["labels"]).mean()
        return None if output.get("loss") is None else float(output.loss), float(usual)

    def score(self, model: HfModel, batch: Batch, rows: Rows, in_lockstep: bool) -> Scored:
        sums, logits = self.forward(model, batch)
        pairs = zip(logits.cpu(), batch.indices.tolist(), strict=False)
        is_known = batch.term_weights and not self.keeps_custom_loss
        row_sums = {"labels": _span_losses(logits, batch.inputs["labels"])} if is_known else {}
        return Scored(sums, [self._best(each, rows, index) for each, index in pairs], row_sums)

    def _best(self, logits: Tensor, rows: Rows, index: int) -> _Best:
        row = rows.record(index, ["input_ids", *([] if self.tokenised else [CHARACTER_STARTS])])
        logits = logits[: len(row["input_ids"])]
        null = null_position(row["input_ids"], self.spec.tokenizer)
        places = torch.arange(len(logits))
        allowed = places != null if self.tokenised else torch.from_numpy(row[CHARACTER_STARTS] != OUTSIDE)
        starts, ends = logits.masked_fill(~allowed[:, None], -torch.inf).unbind(-1)
        # A row for each start, and a column for each length.
        spans = starts[:, None] + F.pad(ends, (0, self._longest - 1), value=-torch.inf).unfold(0, self._longest, 1)
        first, more = divmod(int(spans.argmax()), self._longest)
        total = logits[allowed | (places == null)].logsumexp(0).sum()
        best = spans[first, more]
        none = logits[null].sum()
        return _Best(
            first, first + more, float(best), float((best - total).exp()), float(none), float((none - total).exp())
        )

    def _text(self, rows: Rows, index: int, first: int, last: int) -> dict[str, Any]:
        if self.tokenised:
            ids = rows.record(index, ["input_ids"])["input_ids"][first : last + 1].tolist()
            tokenizer = self.spec.tokenizer
            text = tokenizer.decode(ids) if tokenizer else " ".join(map(str, ids))
            return {"prediction": text, "start": first, "end": last + 1}
        context, starts, ends = rows.record(index, ["text_pair", CHARACTER_STARTS, CHARACTER_ENDS]).values()
        text = context[starts[first] : ends[last]]
        start = int(starts[first]) + len(text) - len(text.lstrip())
        return {"prediction": text.strip(), "start": start, "end": start + len(text.strip())}

    def _accepted(self, rows: Rows, index: int) -> list[str]:
        if not self.tokenised:
            return Answers.read(*rows.record(index, ["label", "text_pair"]).values()).texts
        ids, (first, last) = rows.record(index, ["input_ids", "labels"]).values()
        is_null = first == last == null_position(ids, self.spec.tokenizer)
        return [] if is_null else [self._text(rows, index, first, last)["prediction"]]

    def score_split(self, rows: Rows, outputs: Outputs, loss: Statistic) -> Scores:
        questions = by_record(rows, outputs).values()
        return _matches({min(own): self.prediction_and_reference(rows, own) for own in questions})

    def trivial_rules(self, rows: Rows, outputs: Outputs, train: Rows) -> dict[str, Scores]:
        firsts = map(min, by_record(rows, outputs).values())
        return {"no answer": _matches({index: ("", self._accepted(rows, index)) for index in firsts})}

    def prediction_and_reference(self, rows: Rows, outputs: Outputs) -> tuple[Any, Any]:
        return self.prediction(rows, outputs)["prediction"], self._accepted(rows, min(outputs))

    def prediction(self, rows: Rows, outputs: Outputs) -> dict[str, Any]:
        index = max(outputs, key=lambda index: outputs[index].logit)
        best = outputs[index]
        surest = min(outputs.values(), key=lambda each: each.null_logit)
        if best.logit == -np.inf or (self._may_abstain and surest.null_logit > best.logit):
            return {"prediction": "", "score": surest.null_probability, "start": None, "end": None}
        return {"prediction": None, "score": best.probability} | self._text(rows, index, best.first, best.last)

    def answers(self, rows: Rows, outputs: Outputs) -> Answer:
        accepted = self._accepted(rows, min(outputs))
        found = self.prediction(rows, outputs)
        error = (1 - match(found["prediction"], accepted)[1]) * (1 + found["score"])
        return Answer(" | ".join(map(str, accepted)), str(found["prediction"]), error)

    def preprocessing_config(self) -> dict[str, Any]:
        return {**super().preprocessing_config(), "longest_answer": self._longest, "abstains": self._may_abstain}


def _token_span(cell: str | None, length: int) -> list[int]:
    span = list(json.loads(cell or "{}").values())
    if len(span) != 2 or not all(isinstance(at, int) for at in span) or not 0 <= span[0] <= span[1] < length:
        raise BadAnswerError(f"has the positions {span}, in a row of {length} tokens")
    return span


def _token_spans(batch: pa.RecordBatch) -> pa.Array:
    """Bad rows have been left out, and only keep their place here."""
    spans = (list(json.loads(cell or "{}").values()) for cell in batch["label"].to_pylist())
    return pa.array([span if set(map(type, span)) == {int} else [0, 0] for span in spans], pa.large_list(pa.int64()))


def _positions(batch: Batch) -> dict[str, Tensor]:
    starts, ends = batch.inputs["labels"].unbind(1)
    return {"start_positions": starts, "end_positions": ends}


def _span_logits(output: Any, batch: Batch) -> Tensor:
    logits = torch.stack([output.start_logits, output.end_logits], dim=-1).float()
    return logits.masked_fill(batch.inputs["attention_mask"][..., None] == 0, torch.finfo(logits.dtype).min)


def _matches(questions: Mapping[int, tuple[str, list[str]]]) -> Scores:
    """Takes each question's guess and accepted answers, by the index of its first window."""
    exact, f1 = np.array([match(*pair) for pair in questions.values()]).T
    return {"exact_match": mean(list(questions), exact), "f1": mean(list(questions), f1)}


def _span_losses(logits: Tensor, labels: Tensor) -> Tensor:
    # Starts and ends are rows of their own, since CUDA's loss over a third dimension is not deterministic.
    losses = F.cross_entropy(logits.transpose(1, 2).flatten(0, 1), labels.flatten(), reduction="none")
    return losses.view(-1, 2).mean(1)


def _too_long(rows: Rows) -> list[Violation]:
    sizes = rows.measure("text", pc.utf8_length, "characters") + rows.measure("text_pair", pc.utf8_length, "characters")
    what = f"a question and context of more than {CONTEXT_CHARACTERS:,} characters"
    cause = Cause("malformed-row", f"row has {what}", f"rows have {what}", advice="split the contexts")
    return violations_at(
        cause, rows, sizes > CONTEXT_CHARACTERS, lambda i: rows.example(i, detail=f"has {sizes[i]:,.0f}")
    )


def _in_windows(rows: Rows, parameters: object, encode: Callable[[pa.RecordBatch], pa.RecordBatch]) -> Rows:
    """Long contexts are encoded a few at a time."""

    def build(own: Rows, done: int) -> Iterator[pa.RecordBatch]:
        sized = ((chunk, pc.utf8_length(chunk["text_pair"]).to_pylist()) for chunk in own.chunks())
        parts = (chunk[group] for chunk, sizes in sized for group in in_groups(sizes))
        return map(encode, islice(parts, done, None))

    return rows.derive_shards(parameters, build)
