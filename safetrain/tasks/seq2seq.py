"""Writing a target text for a source text: translation, summaries and the like."""

from collections.abc import Mapping
from typing import Any

import sacrebleu

from safetrain.data.cache import Cache
from safetrain.data.columns import SOURCES_AND_TARGETS, Role, find_column, named_pair, text_columns
from safetrain.data.faults import Fault
from safetrain.data.rows import Rows
from safetrain.data.source import Source
from safetrain.findings import Finding, refusal
from safetrain.findings.text import listed, override
from safetrain.models.hub import HfModel
from safetrain.models.limits import Limits
from safetrain.models.spec import Head
from safetrain.models.special_tokens import settle_start_and_end
from safetrain.tasks.base import Scored, Task, token_accuracy, token_hits
from safetrain.tasks.batch import Batch
from safetrain.tasks.budget import too_long
from safetrain.tasks.languages import language_columns, set_languages
from safetrain.tasks.tokenise import FULL_TARGET_LENGTH, overlong_rows

# Generation may run this much longer than the longest training target.
_GENERATION_SLACK = 1.25


class Seq2Seq(Task):
    name = "seq2seq"
    head = Head("AutoModelForSeq2SeqLM", "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING", True)
    own_settings = frozenset(
        {"target", "target_file", "validation_target_file", "source_lang", "target_lang", "prefix", "max_target_length"}
    )
    metric_names = ("loss", "token_accuracy", "bleu", "chrf")

    def choose_columns(self, source: Source) -> dict[str, Any]:
        data = self.config.data
        if self.tokenised:
            return {"data.target": data.target or "labels"}
        if data.text is None and data.target is None:
            if not (pair := language_columns(source, data) or named_pair(source, SOURCES_AND_TARGETS)):
                raise self._unclear(source)
            return {"data.text": pair[0], "data.target": pair[1]}
        target = find_column(source, "data.target", data.target) if data.target else None
        text = text_columns(source, data.text, (target or "",))
        others = [column for column in source.columns if column not in text]
        named = [second for _, second in SOURCES_AND_TARGETS if second in others]
        if target is None and len(set(named or others)) != 1:
            raise self._unclear(source)
        return {"data.text": text[0] if len(text) == 1 else list(text), "data.target": target or (named or others)[0]}

    def _unclear(self, source: Source) -> Exception:
        columns = source.columns
        fix = "give the targets in a second file with data.target_file"
        if len(columns) > 1:
            fix = f"name them, as in {override('data.text', columns[-2])} {override('data.target', columns[-1])}"
        message = f"cannot tell which columns of {source.file} hold the source and the target"
        return refusal("missing-column", message, fix, f"its columns are {listed(columns, 20)}")

    def roles(self, source: Source) -> dict[str, Role]:
        roles = super().roles(source)
        if self.tokenised:
            roles["labels"] = Role((find_column(source, "data.target", self.config.data.target or ""),), "integers")
        return roles

    def configure(self, splits: Mapping[str, Rows]) -> list[Finding]:
        settle_start_and_end(self.spec)
        self._first_token, findings = (None, []) if self.tokenised else set_languages(self.spec, self.config.data)
        return findings

    def fit_budget(self, limits: Limits) -> list[Finding]:
        asked = self.config.generate.max_new_tokens
        return super().fit_budget(limits) + too_long("generate.max_new_tokens", asked, limits.target_length, limits)

    def encode(self, rows: Rows, cache: Cache) -> tuple[Rows, list[Fault]]:
        encoded, faults = super().encode(rows, cache)
        if not self.tokenised:
            faults += overlong_rows(encoded, FULL_TARGET_LENGTH, self.budget.target, self.config.data.overlong)
        return encoded, faults

    def begin(self, train: Rows, limits: Limits) -> None:
        if self.config.generate.max_new_tokens == "auto":
            wanted = int(_GENERATION_SLACK * train.lengths("labels").max()) + 1
            self.config = self.config.updated(
                {"generate.max_new_tokens": min(wanted, limits.max_target_length or wanted)}
            )

    @property
    def generation(self) -> dict[str, Any]:
        forced = {} if self._first_token is None else {"forced_bos_token_id": self._first_token}
        return {**self.config.generate.model_dump(), **forced, "do_sample": False}

    def score(self, model: HfModel, batch: Batch, in_lockstep: bool) -> Scored:
        sums, output = self.forward(model, batch)
        hits = token_hits(output.logits, batch.inputs["labels"])
        del output
        texts: list[str | None] = [None] * len(hits)
        if (tokenizer := self.spec.tokenizer) is not None:
            sources = {name: ids for name, ids in batch.inputs.items() if not name.startswith(("labels", "decoder_"))}
            generated = model.generate(**sources, **self.generation, synced_gpus=in_lockstep)
            texts = tokenizer.batch_decode(generated, skip_special_tokens=True)
        return Scored(sums, list(zip(hits, texts, strict=True)))

    def metrics(self, rows: Rows, predictions: Mapping[int, Any], loss: float) -> dict[str, float]:
        scores = {"token_accuracy": token_accuracy([hits for hits, _ in predictions.values()])}
        if self.spec.tokenizer is None:
            return scores
        written = [text for _, text in predictions.values()]
        references = [[self._reference(rows, index) for index in predictions]]
        splitter = "zh" if (self.config.data.target_lang or "").startswith("zh") else "13a"
        bleu = sacrebleu.corpus_bleu(written, references, force=True, tokenize=splitter)
        return {**scores, "bleu": bleu.score, "chrf": sacrebleu.corpus_chrf(written, references).score}

    def _reference(self, rows: Rows, index: int) -> str:
        if not self.tokenised:
            return str(rows.record(index, ["target"])["target"])
        labels = rows.record(index, ["labels"])["labels"]
        return str(self.spec.require_tokenizer().decode(labels[labels >= 0].tolist(), skip_special_tokens=True))
