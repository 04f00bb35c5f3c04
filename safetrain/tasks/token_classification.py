"""A tag for each word: named entities, parts of speech and the like."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from safetrain.config.metrics import LOSS, Metric
from safetrain.data.cache import Cache
from safetrain.data.cells import INTEGERS
from safetrain.data.columns import Role, find_column, holds_lists, missing_column, one_column, text_columns
from safetrain.data.names import TAG_NAMES, WORD_NAMES, named
from safetrain.data.rows import Rows
from safetrain.data.source import Source
from safetrain.data.violations import Cause, Violation, violations_at
from safetrain.findings import Example, Finding
from safetrain.models.hub import HfModel
from safetrain.models.spec import Head
from safetrain.tasks.core.base import Answer, BaseTask, Outputs, Scored, by_record
from safetrain.tasks.core.batch import IGNORED, Batch
from safetrain.tasks.metrics.entities import entities, entity_scores
from safetrain.tasks.preprocessing.class_checks import doubtful_classes, stray_labels
from safetrain.tasks.preprocessing.classes import find_classes, set_classes
from safetrain.tasks.preprocessing.word_windows import NO_TOKEN, WORD_STARTS, WordWindows

_UNEVEN = Cause(
    "malformed-row",
    "row has more or fewer tags than words",
    "rows have more or fewer tags than words",
    advice="give each word one tag",
)
_SHOWN_TOKENS = 24


class TokenClassification(BaseTask):
    """A word's tag is trained on, and read from, its first token."""

    name = "token_classification"
    head = Head("AutoModelForTokenClassification", "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING", "tags")
    own_settings = frozenset({"label", "labels"})
    reported = (LOSS, Metric("f1"), Metric("precision"), Metric("recall"), Metric("accuracy"))

    def choose_columns(self, source: Source) -> dict[str, Any]:
        data = self.options.data
        chosen = {}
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
        roles = super().roles(source) if self.tokenised else {"words": Role(text_columns(source, data.text), "words")}
        if self.labelled:
            roles["label"] = Role((find_column(source, "data.label", str(data.label)),), "words")
        return roles

    def normalise_labels(self, rows: Rows, cache: Cache) -> tuple[Rows, list[Violation]]:
        if not self.labelled:
            return rows, []
        words = rows.lengths("input_ids" if self.tokenised else "words")
        tags = rows.lengths("label")

        def explain(index: int) -> Example:
            return rows.example(
                index, rows.user_column("label"), detail=f"has {words[index]} words and {tags[index]} tags"
            )

        return rows, violations_at(_UNEVEN, rows, words != tags, explain)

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

    def encode(self, rows: Rows, cache: Cache) -> tuple[Rows, list[Violation]]:
        ids = self.classes.valid_ids(rows.split)

        def tag_ids(batch: pa.RecordBatch) -> pa.Array:
            return pa.array(
                [[ids.get(tag, IGNORED) for tag in tags or ()] for tags in batch["label"].to_pylist()], INTEGERS
            )

        if not self.tokenised:
            windows = WordWindows(self.budget.source, ids)
            tokenizer = self.spec.tokenizer
            rows = rows.derive(cache, (self.tokenizer_key, windows), lambda chunk: windows.encode(tokenizer, chunk))
        elif self.labelled:
            rows = rows.with_column("labels", tag_ids)
        return rows, stray_labels(rows, self.classes) if self.labelled else []

    def show(self, rows: Rows) -> str | None:
        if not self.labelled or self.spec.tokenizer is None:
            return None
        ids, labels = (each[:_SHOWN_TOKENS].tolist() for each in rows.record(0, ["input_ids", "labels"]).values())
        tags = [f"⟦{self.classes.names[label]}⟧" if label >= 0 else "" for label in labels]
        return " ".join(self.spec.tokenizer.decode([token]).strip() + tag for token, tag in zip(ids, tags, strict=True))

    def score(self, model: HfModel, batch: Batch, rows: Rows, in_lockstep: bool) -> Scored:
        sums, output = self.forward(model, batch)
        best = output.logits.float().softmax(-1).max(-1)
        tags = best.indices.cpu().numpy()
        scores = best.values.cpu().numpy()
        outputs = []
        for nth, index in enumerate(batch.indices):
            starts = self._starts(rows, int(index))
            outputs.append((np.where(starts == NO_TOKEN, NO_TOKEN, tags[nth, starts]), scores[nth, starts]))
        return Scored(sums, outputs)

    def _starts(self, rows: Rows, index: int) -> Any:
        if not self.tokenised:
            return rows.record(index, [WORD_STARTS])[WORD_STARTS]
        row = self.example(rows, index, ())
        return np.flatnonzero(row["labels"] >= 0 if self.labelled else row.get("attention_mask", row["input_ids"] >= 0))

    def _tags(self, outputs: Outputs) -> list[str]:
        """A word that the tokenizer drops, such as a lone zero-width space, is outside any entity."""
        return [self.classes.names[tag] if tag != NO_TOKEN else "O" for tags, _ in outputs.values() for tag in tags]

    def score_split(self, rows: Rows, outputs: Outputs, loss: float) -> dict[str, float]:
        return entity_scores(self._both_tags(rows, windows) for windows in by_record(rows, outputs).values())

    def _both_tags(self, rows: Rows, windows: Outputs) -> tuple[list[str], list[str]]:
        """A sentence's true and predicted tags."""
        ids = self.classes.valid_ids(rows.split)
        predicted = self._tags(windows)
        true = [ids[tag] for index in windows for tag in rows.record(index, ["label"])["label"]]
        # Only in tokenised rows are the unlabelled positions left out already.
        kept = predicted if self.tokenised else [tag for tag, i in zip(predicted, true, strict=True) if i >= 0]
        return [self.classes.names[i] for i in true if i >= 0], kept

    def answers(self, rows: Rows, outputs: Outputs) -> Answer:
        wanted, found = (
            frozenset((kind, (a, b)) for kind, a, b in entities(tags)) for tags in self._both_tags(rows, outputs)
        )
        expected, given = (
            ", ".join(f"{kind} at words {a} to {b - 1}" for kind, (a, b) in sorted(each)) for each in (wanted, found)
        )
        return Answer(expected, given, len(wanted ^ found), wanted, found)

    def prediction(self, rows: Rows, outputs: Outputs) -> dict[str, Any]:
        tags = self._tags(outputs)
        scores = [None if t == NO_TOKEN else float(s) for each in outputs.values() for t, s in zip(*each, strict=True)]
        if self.tokenised:
            return {"prediction": tags, "score": scores}
        words = [word for index in outputs for word in rows.record(index, ["words"])["words"]]
        found = [{"type": k, "start": a, "end": b, "text": " ".join(words[a:b])} for k, a, b in entities(tags)]
        return {"prediction": tags, "score": scores, "words": words, "entities": found}
