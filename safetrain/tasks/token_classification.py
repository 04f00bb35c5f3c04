"""A tag for each word: named entities, parts of speech and the like."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from safetrain.config.metrics import LOSS, Metric
from safetrain.data.cells import INTEGERS
from safetrain.data.columns import Role, find_column, holds_lists, missing_column, one_column, text_columns
from safetrain.data.names import TAG_NAMES, WORD_NAMES, named
from safetrain.data.rows import Ints, Rows
from safetrain.data.source import Source
from safetrain.data.violations import Cause, Violation, violations_at
from safetrain.findings import Example, Finding
from safetrain.models.hub import HfModel
from safetrain.models.spec import Head
from safetrain.scores.statistic import Statistic
from safetrain.tasks.core.base import Answer, BaseTask, Outputs, Scored, Scores, by_record
from safetrain.tasks.core.batch import IGNORED, Batch
from safetrain.tasks.core.labelled import LABEL_FILES
from safetrain.tasks.metrics.classes import label_doubt
from safetrain.tasks.metrics.entities import entities, entity_scores
from safetrain.tasks.preprocessing.class_checks import doubtful_classes, stray_labels
from safetrain.tasks.preprocessing.classes import find_classes, set_classes
from safetrain.tasks.preprocessing.spans import INSIDE_WORD, SPAN_PROBLEM, WORD_OFFSETS, span_column, words_and_tags
from safetrain.tasks.preprocessing.word_windows import NO_TOKEN, WORD_STARTS, WordWindows

_UNEVEN = Cause(
    "malformed-row",
    "row has more or fewer tags than words",
    "rows have more or fewer tags than words",
    advice="give each word one tag",
)
_COUNTING = "offsets count characters from 0, and a span's end is the position after its last character"
_BAD_SPANS = Cause(
    "entity-span-invalid",
    "row has a span that does not fit its text",
    "rows have spans that do not fit their text",
    _COUNTING,
    advice="correct the spans",
)
_INSIDE_WORD = Cause(
    "entity-span-invalid",
    "row has a span that begins or ends inside a word, so the whole word is tagged",
    "rows have spans that begin or end inside a word, so the whole word is tagged",
    _COUNTING,
    advice="correct the spans, if their offsets are off",
    severity="warning",
)
_SHOWN_TOKENS = 24


class _Output(NamedTuple):
    """Each has an entry for each word of a window."""

    tags: Ints
    scores: NDArray[np.float32]
    probabilities: NDArray[np.float32] | None


class TokenClassification(BaseTask):
    """A word's tag is trained on, and read from, its first token."""

    name = "token_classification"
    head = Head("AutoModelForTokenClassification", "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING", "tags")
    own_settings = frozenset({"label", "labels", *LABEL_FILES})
    reported = (LOSS, Metric("f1"), Metric("precision"), Metric("recall"), Metric("accuracy"))

    def choose_columns(self, source: Source) -> dict[str, Any]:
        data = self.options.data
        chosen = {}
        spans = None if self.tokenised else span_column(source, data.label if self.labelled else None)
        has_words = any(holds_lists(source, column, str) for column in named(source.columns, WORD_NAMES))
        self._has_spans = bool(spans) and (not has_words or data.text is not None or data.label is not None)
        if not self.labelled and not self.tokenised:
            self._has_spans = self.spec.preprocessing_config.get("spans", self._has_spans)
        if self._has_spans:
            text = text_columns(source, one_column("data.text", data.text), (spans or "",))[0]
            return {"data.text": text, "data.label": spans if self.labelled else None}
        if not self.tokenised:
            given = one_column("data.text", data.text) or next(iter(named(source.columns, WORD_NAMES)), None)
            chosen["data.text"] = text_columns(source, given, tuple(named(source.columns, TAG_NAMES)))[0]
        if not self.labelled:
            return chosen
        given = one_column("data.label", data.label)
        if given is not None:
            return {**chosen, "data.label": find_column(source, "data.label", given)}
        free = [column for column in source.columns if column not in (*chosen.values(), *self.input_names[:2])]
        found = named(free, TAG_NAMES) or [column for column in free if holds_lists(source, column)]
        if len(found) != 1:
            raise missing_column(
                source, f"cannot tell which column of {source.file} holds the tags", "data.label", found
            )
        return {**chosen, "data.label": found[0]}

    def roles(self, source: Source) -> dict[str, Role]:
        data = self.options.data
        if self.tokenised or self._has_spans:
            roles = super().roles(source)
        else:
            roles = {"words": Role(text_columns(source, data.text), "words")}
        if self.labelled:
            column = find_column(source, "data.label", str(data.label))
            roles["label"] = Role((column,), "json" if self._has_spans else "words")
        return roles

    def normalise_labels(self, rows: Rows) -> tuple[Rows, list[Violation]]:
        if self._has_spans:
            return self._from_spans(rows)
        if not self.labelled:
            return rows, []
        words = rows.lengths("input_ids" if self.tokenised else "words")
        tags = rows.lengths("label")

        def explain(index: int) -> Example:
            return rows.example(
                index, rows.user_column("label"), detail=f"has {words[index]} words and {tags[index]} tags"
            )

        return rows, violations_at(_UNEVEN, rows, words != tags, explain)

    def _from_spans(self, given: Rows) -> tuple[Rows, list[Violation]]:
        tokenizer = self.spec.require_offsets("tagging spans")
        rows = given.derive((self.tokenizer_key, "spans"), partial(words_and_tags, tokenizer))
        column = rows.user_column("label")

        def violations(cause: Cause, name: str) -> list[Violation]:
            def explain(index: int) -> Example:
                return rows.example(index, column, detail=f"{column} {rows.record(index, [name])[name]}")

            return violations_at(cause, rows, rows.filled(name), explain)

        if not self.labelled or not len(rows):
            return rows, []
        return rows, violations(_BAD_SPANS, SPAN_PROBLEM) + violations(_INSIDE_WORD, INSIDE_WORD)

    def configure(self, splits: Mapping[str, Rows]) -> list[Finding]:
        if not self.tokenised:
            self.spec.require_offsets("tagging words")
        self.classes = find_classes(splits, self.options.data.labels, self.spec, self.head, self.tokenised)
        self.labels = self.classes.names
        set_classes(self.spec, self.labels)
        if "train" not in splits:
            return []
        trained = self.classes.sizes("train")
        if len(trained) == 1:
            message = f"every word of the training rows has the same tag, {next(iter(trained))!r}"
            return [Finding("suspicious-labels", "error", message, "set data.label to the column that holds the tags")]
        numbered = not self.tokenised and all(name.isdigit() for name in self.labels)
        message = "the tags are numbers with no names, so entities cannot be told and each word is scored by itself"
        unnamed = Finding("suspicious-labels", "warning", message, "list the tags' names in data.labels")
        return [*doubtful_classes(splits, self.classes), *([unnamed] if numbered else [])]

    def encode(self, rows: Rows) -> tuple[Rows, list[Violation]]:
        ids = self.classes.ids_for(rows)

        def tag_ids(batch: pa.RecordBatch) -> pa.Array:
            return pa.array(
                [[ids.get(tag, IGNORED) for tag in tags or ()] for tags in batch["label"].to_pylist()], INTEGERS
            )

        if not self.tokenised:
            windows = WordWindows(self.budget.source, ids)
            tokenizer = self.spec.tokenizer
            rows = rows.derive((self.tokenizer_key, windows), lambda chunk: windows.encode(tokenizer, chunk))
        elif self.labelled:
            rows = rows.with_column("labels", ids, tag_ids)
        return rows, stray_labels(rows, self.classes) if self.labelled else []

    def show(self, rows: Rows) -> str | None:
        if not self.labelled or self.spec.tokenizer is None:
            return None
        ids, labels = (each[:_SHOWN_TOKENS].tolist() for each in rows.record(0, ["input_ids", "labels"]).values())
        tags = [f"⟦{self.classes.names[label]}⟧" if label >= 0 else "" for label in labels]
        return " ".join(self.spec.tokenizer.decode([token]).strip() + tag for token, tag in zip(ids, tags, strict=True))

    def score(self, model: HfModel, batch: Batch, rows: Rows, in_lockstep: bool) -> Scored:
        sums, output = self.forward(model, batch)
        outputs = []
        for index, tokens in zip(batch.indices, output.logits.float().softmax(-1).cpu().numpy(), strict=False):
            starts = self._starts(rows, int(index))
            words = tokens[starts]
            tags = np.where(starts == NO_TOKEN, NO_TOKEN, words.argmax(-1))
            outputs.append(_Output(tags, words.max(-1), words if self.keeps_probabilities else None))
        return Scored(sums, outputs, self.row_sums(output, batch))

    def _starts(self, rows: Rows, index: int) -> Any:
        if not self.tokenised:
            return rows.record(index, [WORD_STARTS])[WORD_STARTS]
        row = self.example(rows, index, ())
        return np.flatnonzero(row["labels"] >= 0 if self.labelled else row.get("attention_mask", row["input_ids"] >= 0))

    def _tags(self, outputs: Outputs) -> list[str]:
        """A word that the tokenizer drops, such as a lone zero-width space, is outside any entity."""
        return [self.classes.names[tag] if tag != NO_TOKEN else "O" for each in outputs.values() for tag in each.tags]

    def score_split(self, rows: Rows, outputs: Outputs, loss: Statistic) -> Scores:
        records = by_record(rows, outputs).values()
        return entity_scores(list(map(min, records)), (self._both_tags(rows, windows) for windows in records))

    def trivial_rules(self, rows: Rows, outputs: Outputs, train: Rows) -> dict[str, Scores]:
        [(tag, _)] = self.classes.sizes(train.split).most_common(1)
        records = by_record(rows, outputs).values()
        true = (self._both_tags(rows, windows)[0] for windows in records)
        return {"majority tag": entity_scores(list(map(min, records)), ((tags, [tag] * len(tags)) for tags in true))}

    def prediction_and_reference(self, rows: Rows, outputs: Outputs) -> tuple[Any, Any]:
        true, predicted = self._both_tags(rows, outputs)
        return predicted, true

    def _labelled_words(self, rows: Rows, windows: Outputs) -> list[tuple[int, str]]:
        """Returns the position in the outputs and the text of each word that has a tag."""
        ids = self.classes.ids_for(rows)
        is_labelled = [ids[tag] >= 0 for index in windows for tag in rows.record(index, ["label"])["label"]]
        if self.tokenised:
            return list(enumerate(f"token {at}" for at in np.flatnonzero(is_labelled)))
        words = (word for index in windows for word in rows.record(index, ["words"])["words"])
        return [(at, word) for at, word in enumerate(words) if is_labelled[at]]

    def doubt(self, rows: Rows, outputs: Outputs) -> Answer | None:
        """For `audit`. A sentence is as doubtful as its most doubtful word."""
        tags = np.concatenate([each.tags for each in outputs.values()])
        probabilities = np.concatenate([each.probabilities for each in outputs.values()])
        words = zip(self._labelled_words(rows, outputs), *self._both_tags(rows, outputs), strict=True)
        doubts = [
            Answer(
                f"{word}: {true}", f"{word}: {given}", label_doubt(probabilities[at], self.classes.names.index(true))
            )
            for (at, word), true, given in words
            if tags[at] != NO_TOKEN
        ]
        return max(doubts, key=lambda each: each.error, default=None)

    def _both_tags(self, rows: Rows, windows: Outputs) -> tuple[list[str], list[str]]:
        """A sentence's true and predicted tags."""
        ids = self.classes.ids_for(rows)
        predicted = self._tags(windows)
        true = [ids[tag] for index in windows for tag in rows.record(index, ["label"])["label"]]
        # Only in tokenised rows are the unlabelled positions left out already.
        kept = predicted if self.tokenised else [tag for tag, i in zip(predicted, true, strict=True) if i >= 0]
        return [self.classes.names[i] for i in true if i >= 0], kept

    def answers(self, rows: Rows, outputs: Outputs) -> Answer:
        wanted, found = (
            frozenset((kind, (a, b)) for kind, a, b in entities(tags)) for tags in self._both_tags(rows, outputs)
        )
        words = [word for _, word in self._labelled_words(rows, outputs)]
        expected, given = (
            ", ".join(f"{' '.join(words[a:b])} ({kind})" for kind, (a, b) in sorted(each, key=lambda pair: pair[1]))
            for each in (wanted, found)
        )
        return Answer(expected, given, len(wanted ^ found), wanted, found)

    def prediction(self, rows: Rows, outputs: Outputs) -> dict[str, Any]:
        answer = self._prediction(rows, outputs)
        if self.keeps_probabilities:
            words = (word for each in outputs.values() for word in zip(each.tags, each.probabilities, strict=True))
            names = self.classes.names
            answer["scores"] = [
                None if tag == NO_TOKEN else dict(zip(names, own.tolist(), strict=True)) for tag, own in words
            ]
        return answer

    def _prediction(self, rows: Rows, outputs: Outputs) -> dict[str, Any]:
        tags = self._tags(outputs)
        pairs = (pair for each in outputs.values() for pair in zip(each.tags, each.scores, strict=True))
        scores = [None if tag == NO_TOKEN else float(score) for tag, score in pairs]
        if self.tokenised:
            return {"prediction": tags, "score": scores}
        words = [word for index in outputs for word in rows.record(index, ["words"])["words"]]
        if self._has_spans:
            return self._predicted_spans(rows, outputs, tags, words, scores)
        found = [{"type": k, "start": a, "end": b, "text": " ".join(words[a:b])} for k, a, b in entities(tags)]
        return {"prediction": tags, "score": scores, "words": words, "entities": found}

    def _predicted_spans(
        self, rows: Rows, outputs: Outputs, tags: list[str], words: list[str], scores: list[float | None]
    ) -> dict[str, Any]:
        """The prediction has the form of the labels. A span's score is that of its least certain word."""
        text = rows.record(min(outputs), ["text"])["text"]
        offsets = [int(at) for index in outputs for at in rows.record(index, [WORD_OFFSETS])[WORD_OFFSETS]]
        found = []
        least = []
        for kind, first, after in entities(tags):
            start = offsets[first]
            end = offsets[after - 1] + len(words[after - 1])
            found.append({"type": kind, "start": start, "end": end, "text": text[start:end]})
            least.append(min(score or 0.0 for score in scores[first:after]))
        spans = [[each["start"], each["end"], each["type"]] for each in found]
        return {"prediction": spans, "score": least, "entities": found}

    def preprocessing_config(self) -> dict[str, Any]:
        return {**super().preprocessing_config(), "spans": self._has_spans}
