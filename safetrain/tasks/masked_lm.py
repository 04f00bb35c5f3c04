"""Predicting hidden tokens, as BERT was trained."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from safetrain.config.metrics import LOSS, PERPLEXITY, Metric
from safetrain.data.columns import Role, text_columns
from safetrain.data.rows import Rows
from safetrain.data.source import Source
from safetrain.data.violations import Violation
from safetrain.findings import Finding, usage_error
from safetrain.models.hub import HfModel
from safetrain.models.limits import Limits
from safetrain.models.probing.prober import Prober
from safetrain.models.spec import Head
from safetrain.scores.statistic import Statistic
from safetrain.tasks.core.base import Answer, BaseTask, Outputs, Scored, Scores, as_setting, only
from safetrain.tasks.core.batch import IGNORED, Batch, Encoded
from safetrain.tasks.core.language_model import (
    blank_texts,
    hits_and_targets,
    missed_tokens,
    perplexity,
    token_accuracy,
    token_frequencies,
    token_hits,
)
from safetrain.tasks.preprocessing.blocks import Blocks, block_setting, block_size
from safetrain.tasks.preprocessing.budget import too_long
from safetrain.tasks.preprocessing.tokenise import special_tokens


class MaskedLM(BaseTask):
    name = "masked_lm"
    head = Head("AutoModelForMaskedLM", "MODEL_FOR_MASKED_LM_MAPPING", "words")
    own_settings = frozenset({"block_size", "mask_token_id", "mask_probability"})
    reported = (LOSS, PERPLEXITY, Metric("accuracy"))

    def choose_columns(self, source: Source) -> dict[str, Any]:
        data = self.options.data
        if self.tokenised:
            if data.block_size not in ("auto", 0):
                raise usage_error("tokenised rows are never joined or cut", "remove data.block_size")
            return {}
        return {"data.text": as_setting(text_columns(source, data.text)), **block_setting(data, source, self.labelled)}

    def roles(self, source: Source) -> dict[str, Role]:
        roles = super().roles(source)
        if not self.tokenised:
            return {"text": Role(roles["text"].columns, "any text")}
        for name in ("labels", "special_tokens_mask") if self.labelled else ():
            roles[name] = Role((name,), "integers" if name in source.columns else "absent")
        return roles

    def normalise_labels(self, rows: Rows) -> tuple[Rows, list[Violation]]:
        return rows, [] if self.tokenised else blank_texts(rows)

    def configure(self, splits: Mapping[str, Rows]) -> list[Finding]:
        tokenizer = self.spec.tokenizer
        self.mask_id = self.options.data.mask_token_id
        if self.mask_id is None and tokenizer is not None:
            self.mask_id = tokenizer.mask_token_id
        self.masks_rows = not self.options.has_custom_collator and any(
            "labels" not in rows.columns for rows in splits.values()
        )
        if self.masks_rows and self.mask_id is None:
            fix = "set data.mask_token_id to an id that no text uses"
            return [Finding("special-token-mismatch", "error", "there is no mask token to hide tokens with", fix)]
        return []

    def resolve_max_lengths(self, limits: Limits, prober: Prober) -> list[Finding]:
        data = self.options.data
        findings = super().resolve_max_lengths(limits, prober)
        findings += too_long("data.block_size", data.block_size, limits.length, limits)
        self._block_size = 0 if self.tokenised else block_size(data, self.budget.source, limits)
        if not self.tokenised and data.block_size == "auto":
            self.options = self.options.updated({"data.block_size": self._block_size})
        words = limits.values.get("input_ids")
        if self.masks_rows and words and self.mask_id is not None and self.mask_id >= words.limit:
            message = f"the mask token has id {self.mask_id}, and the embedding matrix has {words.limit} rows"
            if data.mask_token_id is None:
                findings.append(
                    Finding("tokenizer-larger-than-model", "error", message, "model.resize_embeddings=true")
                )
            else:
                findings.append(Finding("token-id-out-of-range", "error", message, "lower data.mask_token_id"))
        return findings

    def encode(self, rows: Rows) -> tuple[Rows, list[Violation]]:
        if not self._block_size:
            return super().encode(rows)
        tokenizer = self.spec.require_tokenizer()
        return Blocks(self._block_size, *special_tokens(tokenizer)).encode(rows, tokenizer, self.tokenizer_key), []

    def begin(self, rows: Rows, limits: Limits) -> None:
        spec = self.spec
        special = [spec.config.pad_token_id, self.mask_id, *(spec.tokenizer.all_special_ids if spec.tokenizer else ())]
        words = limits.values["input_ids"].limit if "input_ids" in limits.values else spec.tokenizer_size
        self._is_word = np.ones(max(words, spec.tokenizer_size), bool)
        self._is_word[[i for i in special if i is not None and i < len(self._is_word)]] = False
        # Random stand-ins must be in both the table and the tokenizer, either of which may be the larger.
        self._stand_ins = np.flatnonzero(self._is_word[: min(words, spec.tokenizer_size or words)])

    def example(self, rows: Rows, index: int, seed: Sequence[int]) -> Encoded:
        row = super().example(rows, index, seed)
        if "labels" in row or not self.labelled or self.options.has_custom_collator:
            return row
        ids = row["input_ids"].astype(np.int64)
        eligible = self._is_word[ids] & (row.get("attention_mask", 1) != 0)
        if "special_tokens_mask" in rows.columns:
            eligible &= rows.record(index, ["special_tokens_mask"])["special_tokens_mask"] == 0
        random = np.random.default_rng([*seed, index])
        draw, fate = random.random((2, len(ids)))
        chosen = eligible & (draw < self.options.data.mask_probability)
        if eligible.any() and not chosen.any():
            chosen[np.where(eligible, draw, 1).argmin()] = True  # A short row still teaches something.
        # BERT's recipe: of the chosen tokens 80% are masked, 10% replaced at random and 10% kept.
        hidden = np.where(
            fate < 0.8, self.mask_id or 0, np.where(fate < 0.9, random.choice(self._stand_ins, len(ids)), ids)
        )
        return {**row, "input_ids": np.where(chosen, hidden, ids), "labels": np.where(chosen, ids, IGNORED)}

    def score(self, model: HfModel, batch: Batch, rows: Rows, in_lockstep: bool) -> Scored:
        sums, output = self.forward(model, batch)
        if self.labelled:
            return Scored(sums, token_hits(output, batch.inputs["labels"]), self.row_sums(output, batch))
        hidden = zip(output.logits, batch.inputs["input_ids"].eq(self.mask_id or 0), strict=True)
        best = [logits[masks].float().softmax(-1).max(-1) for logits, masks in hidden]
        return Scored(sums, [(each.indices.tolist(), each.values.tolist()) for each in best])

    def score_split(self, rows: Rows, outputs: Outputs, loss: Statistic) -> Scores:
        return {"perplexity": perplexity(loss), "accuracy": token_accuracy(outputs)}

    def trivial_rules(self, rows: Rows, outputs: Outputs, train: Rows) -> dict[str, Scores]:
        return token_frequencies(self, rows, list(outputs), train, "accuracy")

    def prediction_and_reference(self, rows: Rows, outputs: Outputs) -> tuple[Any, Any]:
        return hits_and_targets(outputs.values())

    def answers(self, rows: Rows, outputs: Outputs) -> Answer:
        return missed_tokens(outputs.values())

    def prediction(self, rows: Rows, outputs: Outputs) -> dict[str, Any]:
        """The likeliest token for each mask token in the text."""
        (ids, scores) = only(outputs)
        tokenizer = self.spec.tokenizer
        if not ids:
            return {"prediction": None, "score": None, "reason": "the row has no mask token to fill in"}
        return {"prediction": [tokenizer.decode([i]).strip() for i in ids] if tokenizer else ids, "score": scores}
