"""One class for each text, or pair of texts."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from safetrain.data.cache import Cache
from safetrain.data.columns import TEXT_PAIRS, Role, find_column, label_column, named_labels, named_pair, text_columns
from safetrain.data.faults import Cause, Fault, faults_at
from safetrain.data.rows import Rows
from safetrain.data.source import Source
from safetrain.findings import Finding, usage_error
from safetrain.findings.text import override
from safetrain.models.hub import HfModel
from safetrain.models.spec import Head
from safetrain.models.special_tokens import settle_start_and_end
from safetrain.tasks.base import Scored, Task
from safetrain.tasks.batch import IGNORED, Batch
from safetrain.tasks.class_checks import has_label, stray_labels, suspicious_classes
from safetrain.tasks.classes import find_classes

_PROBLEM_TYPE = "single_label_classification"


class Classification(Task):
    name = "classification"
    head = Head("AutoModelForSequenceClassification", "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING", False)
    own_settings = frozenset({"text_pair", "label", "labels", "unlabelled"})
    metric_names = ("loss", "accuracy", "macro_f1")

    def choose_columns(self, source: Source) -> dict[str, Any]:
        data = self.config.data
        if self.tokenised:
            return {"data.label": label_column(source, data.label)}
        label = [find_column(source, "data.label", data.label)] if data.label else named_labels(source)
        pair = find_column(source, "data.text_pair", data.text_pair) if data.text_pair else None
        text: tuple[str, ...]
        if data.text is None and pair is None and (named := named_pair(source, TEXT_PAIRS)):
            text, pair = named[:1], named[1]
        else:
            text = text_columns(source, data.text, (*label, pair or ""))
        chosen = label_column(source, data.label, (*text, pair or ""))
        if chosen in (*text, pair):
            raise usage_error(f"the column {chosen} is both the text and the label", "set data.text and data.label")
        return {"data.text": text[0] if len(text) == 1 else list(text), "data.text_pair": pair, "data.label": chosen}

    def roles(self, source: Source) -> dict[str, Role]:
        return {**super().roles(source), "label": Role((label_column(source, self.config.data.label),), "class")}

    def sift(self, rows: Rows) -> list[Fault]:
        if (value := self.config.data.unlabelled) is None:
            return []
        why, column = override("data.unlabelled", value), rows.user_column("label")
        cause = Cause(
            "rows-skipped", "unlabelled row is left out", "unlabelled rows are left out", why, severity="note"
        )
        return faults_at(cause, rows, has_label(rows, [value]), lambda i: rows.example(i, column, value), drops=True)

    def configure(self, splits: Mapping[str, Rows]) -> list[Finding]:
        config = self.spec.config
        if self.spec.settings.config.get("problem_type", _PROBLEM_TYPE) != _PROBLEM_TYPE:
            raise usage_error(f"model.config.problem_type={config.problem_type} is another task", "remove that setting")
        self.classes = find_classes(splits, self.config.data.labels, self.spec, self.tokenised)
        self.labels = self.classes.names
        config.id2label = dict(enumerate(self.labels))
        config.label2id = {name: class_id for class_id, name in enumerate(self.labels)}
        config.problem_type = _PROBLEM_TYPE
        if config.is_encoder_decoder:
            settle_start_and_end(self.spec)
        return suspicious_classes(splits["train"], self.classes, declared=self.config.data.labels is not None)

    def encode(self, rows: Rows, cache: Cache) -> tuple[Rows, list[Fault]]:
        encoded, faults = super().encode(rows, cache)
        valid = {label: i for label, i in self.classes.ids[rows.split].items() if self.classes.is_valid(i)}

        def class_ids(batch: pa.RecordBatch) -> pa.Array:
            # Stray labels get their own fault below, which knows more cures than the scan's rule would.
            found = pc.index_in(batch["label"], pa.array(list(valid), batch["label"].type))
            return pa.array(list(valid.values()), pa.int64()).take(found).fill_null(IGNORED)

        encoded = encoded.with_column("labels", class_ids)
        return encoded, [*faults, *stray_labels(encoded, self.classes)]

    def score(self, model: HfModel, batch: Batch, in_lockstep: bool) -> Scored:
        sums, output = self.forward(model, batch)
        pairs = zip(batch.inputs["labels"].tolist(), output.logits.argmax(-1).tolist(), strict=True)
        return Scored(sums, list(pairs))

    def metrics(self, rows: Rows, predictions: Mapping[int, Any], loss: float) -> dict[str, float]:
        from sklearn.metrics import accuracy_score, f1_score  # Takes seconds, and `prepare` never needs it.

        pairs = [pair for pair in predictions.values() if pair[0] != IGNORED]
        if not pairs:
            return {}
        true, predicted = zip(*pairs, strict=True)
        macro_f1 = f1_score(true, predicted, average="macro", zero_division=0)
        return {"accuracy": float(accuracy_score(true, predicted)), "macro_f1": float(macro_f1)}
