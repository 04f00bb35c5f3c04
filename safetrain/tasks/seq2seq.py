"""Writing a target text for a source text: translation, summaries and the like."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import sacrebleu

from safetrain.config.metrics import LOSS, Metric
from safetrain.data.columns import Role, find_column
from safetrain.data.rows import Rows
from safetrain.data.source import Source
from safetrain.data.violations import Violation
from safetrain.findings import Finding
from safetrain.models.hub import HfModel, Tokenizer
from safetrain.models.limits import Limits
from safetrain.models.probing.prober import Prober
from safetrain.models.spec import Head
from safetrain.models.special_tokens import as_ids, settle_start_and_end
from safetrain.scores.statistic import Statistic, mean
from safetrain.tasks.core.base import Answer, BaseTask, Outputs, Scored, Scores, as_setting, only
from safetrain.tasks.core.batch import Batch
from safetrain.tasks.core.language_model import (
    marked,
    new_tokens,
    source_alone,
    source_and_target,
    token_accuracy,
    token_frequencies,
    token_hits,
)
from safetrain.tasks.metrics.texts import TEXT_METRICS, bleu, text_scores
from safetrain.tasks.preprocessing.budget import too_long
from safetrain.tasks.preprocessing.languages import language_columns, set_languages
from safetrain.tasks.preprocessing.tokenise import FULL_TARGET_LENGTH, overlong_rows


class _Output(NamedTuple):
    """`written` is None where the task does not generate, and holds ids where it has no tokenizer."""

    hits: tuple[int, int]
    written: Any
    ended: bool


class Seq2Seq(BaseTask):
    name = "seq2seq"
    head = Head("AutoModelForSeq2SeqLM", "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING", "words")
    own_settings = frozenset(
        {"target", "target_file", "validation_target_file", "source_lang", "target_lang", "prefix", "max_target_length"}
    )
    reported = (LOSS, Metric("bleu"), Metric("token_accuracy"), *TEXT_METRICS)
    generates = True

    def choose_columns(self, source: Source) -> dict[str, Any]:
        data = self.options.data
        if self.tokenised:
            return {"data.target": data.target or "labels"}
        if data.text is None and data.target is None and (pair := language_columns(source, data)):
            return {"data.text": pair[0], "data.target": pair[1]}
        if not self.labelled:
            return {"data.text": as_setting(source_alone(source, data.text))}
        text, target = source_and_target(source, data.text, data.target)
        return {"data.text": as_setting(text), "data.target": target}

    def roles(self, source: Source) -> dict[str, Role]:
        roles = super().roles(source)
        if self.tokenised and self.labelled:
            roles["labels"] = Role((find_column(source, "data.target", self.options.data.target or ""),), "integers")
        return roles

    def configure(self, splits: Mapping[str, Rows]) -> list[Finding]:
        settle_start_and_end(self.spec)
        self._first_token, findings = (None, []) if self.tokenised else set_languages(self.spec, self.options.data)
        return findings

    def resolve_max_lengths(self, limits: Limits, prober: Prober) -> list[Finding]:
        asked = self.options.generate.max_new_tokens
        return super().resolve_max_lengths(limits, prober) + too_long(
            "generate.max_new_tokens", asked, limits.target_length, limits
        )

    def encode(self, rows: Rows) -> tuple[Rows, list[Violation]]:
        encoded, violations = super().encode(rows)
        if not self.tokenised:
            violations += overlong_rows(
                encoded, FULL_TARGET_LENGTH, self.budget.target, self.options.data.overlong, "target"
            )
        return encoded, violations

    def begin(self, rows: Rows, limits: Limits) -> None:
        if self.options.generate.max_new_tokens == "auto":
            longest = int(rows.lengths("labels").max()) if self.labelled else None
            self.options = self.options.updated(
                {"generate.max_new_tokens": new_tokens(longest, limits.max_target_length)}
            )

    def show(self, rows: Rows) -> str | None:
        if not self.labelled:
            return None
        sides = rows.record(0, ["input_ids", "labels"]).items()
        return " -> ".join(
            marked(self.spec.tokenizer, ids[ids >= 0], ids[ids >= 0] * 0 + (n == "labels")) for n, ids in sides
        )

    @property
    def generation(self) -> dict[str, Any]:
        forced = {} if self._first_token is None else {"forced_bos_token_id": self._first_token}
        return self.options.generate.arguments(predicts=not self.labelled) | forced

    @property
    def scores_text(self) -> bool:
        return self.spec.tokenizer is not None and self.options.eval.generate is not False

    def score(self, model: HfModel, batch: Batch, rows: Rows, in_lockstep: bool) -> Scored:
        sums: Mapping[str, Any] = {}
        row_sums = {}
        hits = [(0, 0)] * len(batch.row_tokens)
        if self.labelled:
            sums, output = self.forward(model, batch)
            hits = token_hits(output, batch.inputs["labels"])
            row_sums = self.row_sums(output, batch)
            del output
        if self.labelled and not self.scores_text:
            return Scored(sums, [_Output(own, None, False) for own in hits], row_sums)
        sources = {name: ids for name, ids in batch.inputs.items() if not name.startswith(("labels", "decoder_"))}
        generated = model.generate(**sources, **self.generation, synced_gpus=in_lockstep).tolist()
        # A config may force an end token into the last place, and that is no ending by itself.
        is_forced = getattr(self.spec.generation, "forced_eos_token_id", None) is not None
        room = int(self.options.generate.max_new_tokens) - is_forced
        ends = {*as_ids(self.spec.config.eos_token_id)}
        outputs = [
            _Output(own, self._written(ids), not ends.isdisjoint(ids[1 : room + 1]))
            for own, ids in zip(hits, generated, strict=True)
        ]
        return Scored(sums, outputs, row_sums)

    def _written(self, ids: list[int]) -> Any:
        if self.spec.tokenizer is None:
            return [token for token in ids[1:] if token != self.spec.config.pad_token_id]
        return self.spec.tokenizer.decode(ids, skip_special_tokens=True)

    def score_split(self, rows: Rows, outputs: Outputs, loss: Statistic) -> Scores:
        scores = {"token_accuracy": token_accuracy({index: each.hits for index, each in outputs.items()})}
        if not self.scores_text:
            return scores
        scores |= self._text_scores(rows, {index: each.written for index, each in outputs.items()})
        return scores | {"ended": mean(list(outputs), [each.ended for each in outputs.values()])}

    def _text_scores(self, rows: Rows, written: Mapping[int, str]) -> Scores:
        texts = (list(written), list(written.values()), [self._reference(rows, index) for index in written])
        splitter = "zh" if (self.options.data.target_lang or "").startswith("zh") else "13a"
        return {"bleu": bleu(*texts, splitter), **text_scores(*texts, self.options.eval.answer_pattern)}

    def trivial_rules(self, rows: Rows, outputs: Outputs, train: Rows) -> dict[str, Scores]:
        rules = token_frequencies(self, rows, list(outputs), train, "token_accuracy")
        if self.scores_text and "text" in rows.columns:
            sources = {index: rows.record(index, ["text"])["text"] for index in outputs}
            rules["copy of the source"] = self._text_scores(rows, sources)
        return rules

    def prediction_and_reference(self, rows: Rows, outputs: Outputs) -> tuple[Any, Any]:
        output = only(outputs)
        return (output.written, self._reference(rows, min(outputs))) if self.scores_text else output.hits

    def prediction(self, rows: Rows, outputs: Outputs) -> dict[str, Any]:
        return {"prediction": only(outputs).written, "score": None}

    def answers(self, rows: Rows, outputs: Outputs) -> Answer | None:
        if not self.scores_text:
            return None
        expected = self._reference(rows, min(outputs))
        given = only(outputs).written
        return Answer(expected, given, 100 - sacrebleu.sentence_chrf(given, [expected]).score)

    def served_ids(self, tokenizer: Tokenizer, raw: Rows, index: int) -> list[int]:
        return self._plain_call(tokenizer, raw, index)

    def preprocessing_config(self) -> dict[str, Any]:
        return {**super().preprocessing_config(), "generate": self.options.generate.for_scores}

    def _reference(self, rows: Rows, index: int) -> str:
        if not self.tokenised:
            return str(rows.record(index, ["target"])["target"])
        labels = rows.record(index, ["labels"])["labels"]
        return str(self.spec.require_tokenizer().decode(labels[labels >= 0].tolist(), skip_special_tokens=True))
