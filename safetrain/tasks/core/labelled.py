"""What the tasks share that give a whole text, or a pair of texts, its label."""

from abc import abstractmethod
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, ClassVar

from safetrain.data.columns import (
    Kind,
    Role,
    find_column,
    has_no_names,
    holds_sentences,
    label_column,
    named_labels,
    text_columns,
)
from safetrain.data.names import TEXT_PAIRS, named_pair
from safetrain.data.rows import Rows
from safetrain.data.source import Source
from safetrain.data.violations import Cause, Violation, violations_at
from safetrain.findings import Finding, usage_error
from safetrain.findings.commands import override
from safetrain.models.hub import Tokenizer
from safetrain.models.special_tokens import settle_start_and_end
from safetrain.tasks.core.base import BaseTask, as_setting
from safetrain.tasks.preprocessing.class_checks import has_label

LABEL_FILES = ("label_file", "validation_label_file")
SEQUENCE_HEAD = ("AutoModelForSequenceClassification", "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING")


class Labelled(BaseTask):
    label_kind: ClassVar[Kind]
    # What transformers calls the loss.
    problem_type: ClassVar[str]
    # For `predict.thresholds`: the probability above which each class is chosen.
    thresholds: Mapping[str, float] = MappingProxyType({})

    def choose_columns(self, source: Source) -> dict[str, Any]:
        data = self.options.data
        if self.tokenised:
            return {"data.label": as_setting(self.label_columns(source, ()))} if self.labelled else {}
        given = data.label is not None and self.labelled
        label = self.label_columns(source, ()) if given else named_labels(source)
        pair = find_column(source, "data.text_pair", data.text_pair) if data.text_pair else None
        prose = [column for column in source.columns if column not in label and holds_sentences(source, column)]
        text: tuple[str, ...]
        if data.text is None and pair is None and (named := named_pair(source.columns, TEXT_PAIRS)):
            text = named[:1]
            pair = named[1]
        elif data.text is None and pair is None and has_no_names(source) and len(prose) == 2:
            text = (prose[0],)
            pair = prose[1]
        else:
            text = text_columns(source, data.text, (*label, pair or ""), takes_pair=pair is None)
        chosen = self.label_columns(source, (*text, pair or "")) if self.labelled else ()
        both = {*text, pair} & set(chosen)
        if both:
            raise usage_error(f"the column {both.pop()} is both the text and the label", "set data.text and data.label")
        return {"data.text": as_setting(text), "data.text_pair": pair, "data.label": as_setting(chosen) or None}

    def label_columns(self, source: Source, taken: tuple[str, ...]) -> tuple[str, ...]:
        return (label_column(source, self.options.data.label, taken),)

    def roles(self, source: Source) -> dict[str, Role]:
        label = {"label": Role(self.label_columns(source, ()), self.label_kind)} if self.labelled else {}
        return super().roles(source) | label

    def unlabelled(self, rows: Rows) -> list[Violation]:
        value = self.options.data.unlabelled
        if value is None or not self.labelled:
            return []
        why = override("data.unlabelled", value)
        column = rows.user_column("label")
        one = "unlabelled row is left out"
        many = "unlabelled rows are left out"
        cause = Cause("rows-skipped", one, many, why, severity="note")
        return violations_at(
            cause, rows, has_label(rows, [value]), lambda i: rows.example(i, column, value), drops=True
        )

    def configure(self, splits: Mapping[str, Rows]) -> list[Finding]:
        config = self.spec.config
        if self.spec.settings.config.get("problem_type", self.problem_type) != self.problem_type:
            raise usage_error(f"model.config.problem_type={config.problem_type} is another task", "remove that setting")
        findings = self.fit_head(splits)
        config.problem_type = self.problem_type
        if config.is_encoder_decoder and self.head.reads_text:
            settle_start_and_end(self.spec)
        return findings

    def served_ids(self, tokenizer: Tokenizer, raw: Rows, index: int) -> list[int] | None:
        return self._plain_call(tokenizer, raw, index) if self.head.reads_text else None

    @abstractmethod
    def fit_head(self, splits: Mapping[str, Rows]) -> list[Finding]:
        """Give the config the head's width and names."""
