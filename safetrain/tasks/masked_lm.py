"""Predicting hidden tokens, as BERT was trained."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc

from safetrain.data.cache import Cache
from safetrain.data.columns import Role, text_columns
from safetrain.data.faults import Cause, Fault, faults_at
from safetrain.data.rows import Rows
from safetrain.data.source import Source
from safetrain.findings import Finding, usage_error
from safetrain.models.hub import HfModel
from safetrain.models.limits import Limits
from safetrain.models.spec import Head
from safetrain.tasks.base import Scored, Task, token_accuracy, token_hits
from safetrain.tasks.batch import IGNORED, Batch, Encoded
from safetrain.tasks.blocks import encode_blocks
from safetrain.tasks.budget import too_long

_LARGEST_AUTO_BLOCK = 2048
_BLANK = Cause("rows-skipped", "blank text is left out", "blank texts are left out", severity="note")


class MaskedLM(Task):
    name = "masked_lm"
    head = Head("AutoModelForMaskedLM", "MODEL_FOR_MASKED_LM_MAPPING", True)
    own_settings = frozenset({"block_size", "mask_token_id", "mask_probability"})
    metric_names = ("loss", "perplexity", "accuracy")

    def choose_columns(self, source: Source) -> dict[str, Any]:
        data = self.config.data
        if self.tokenised:
            if data.block_size not in ("auto", 0):
                raise usage_error("tokenised rows are never joined or cut", "remove data.block_size")
            return {}
        text = text_columns(source, data.text)
        block_size = 0 if data.block_size == "auto" and not source.is_plain_text else data.block_size
        return {"data.text": text[0] if len(text) == 1 else list(text), "data.block_size": block_size}

    def roles(self, source: Source) -> dict[str, Role]:
        roles = super().roles(source)
        if not self.tokenised:
            return {"text": Role(roles["text"].columns, "any text")}
        for name in ("labels", "special_tokens_mask"):
            roles[name] = Role((name,), "integers" if name in source.columns else "absent")
        return roles

    def sift(self, rows: Rows) -> list[Fault]:
        if self.tokenised:
            return []
        blank = rows.measure("text", lambda array: pc.equal(pc.utf8_trim_whitespace(array), "").fill_null(False))
        return faults_at(_BLANK, rows, blank, rows.example, drops=True)

    def configure(self, splits: Mapping[str, Rows]) -> list[Finding]:
        tokenizer, self.mask_id = self.spec.tokenizer, self.config.data.mask_token_id
        if self.mask_id is None and tokenizer is not None:
            self.mask_id = tokenizer.mask_token_id
        self.masks_rows = any("labels" not in rows.columns for rows in splits.values())
        if self.masks_rows and self.mask_id is None:
            fix = "set data.mask_token_id to an id that no text uses"
            return [Finding("special-token-mismatch", "error", "there is no mask token to hide tokens with", fix)]
        return []

    def fit_budget(self, limits: Limits) -> list[Finding]:
        data = self.config.data
        findings = super().fit_budget(limits) + too_long("data.block_size", data.block_size, limits.length, limits)
        if not self.tokenised and data.block_size == "auto":
            size = min(self.budget.source or _LARGEST_AUTO_BLOCK, _LARGEST_AUTO_BLOCK)
            self.config = self.config.updated({"data.block_size": size})
        words = limits.values.get("input_ids")
        if self.masks_rows and words and self.mask_id is not None and self.mask_id >= words.limit:
            message = f"the mask token has id {self.mask_id}, and the word table has {words.limit} rows"
            if data.mask_token_id is None:
                findings.append(
                    Finding("tokenizer-larger-than-model", "error", message, "model.resize_embeddings=true")
                )
            else:
                findings.append(Finding("token-id-out-of-range", "error", message, "lower data.mask_token_id"))
        self._block_size = (
            min(int(self.config.data.block_size), limits.max_length or 2**62) if not self.tokenised else 0
        )
        return findings

    def encode(self, rows: Rows, cache: Cache) -> tuple[Rows, list[Fault]]:
        if not self._block_size:
            return super().encode(rows, cache)
        tokenizer, size = self.spec.require_tokenizer(), self._block_size
        return rows.derive(
            cache, (self.tokenizer_key, "blocks", size), lambda raw: encode_blocks(tokenizer, raw, size)
        ), []

    def begin(self, train: Rows, limits: Limits) -> None:
        spec = self.spec
        special = [spec.config.pad_token_id, self.mask_id, *(spec.tokenizer.all_special_ids if spec.tokenizer else ())]
        words = limits.values["input_ids"].limit if "input_ids" in limits.values else spec.tokenizer_size
        self._is_word = np.ones(max(words, spec.tokenizer_size), bool)
        self._is_word[[i for i in special if i is not None and i < len(self._is_word)]] = False
        # Random stand-ins must be in both the table and the tokenizer, either of which may be the larger.
        self._stand_ins = np.flatnonzero(self._is_word[: min(words, spec.tokenizer_size or words)])

    def example(self, rows: Rows, index: int, seed: Sequence[int]) -> Encoded:
        row = super().example(rows, index, seed)
        if "labels" in row:
            return row
        ids = row["input_ids"].astype(np.int64)
        eligible = self._is_word[ids] & (row.get("attention_mask", 1) != 0)
        if "special_tokens_mask" in rows.columns:
            eligible &= rows.record(index, ["special_tokens_mask"])["special_tokens_mask"] == 0
        random = np.random.default_rng([*seed, index])
        draw, fate = random.random((2, len(ids)))
        chosen = eligible & (draw < self.config.data.mask_probability)
        if eligible.any() and not chosen.any():
            chosen[np.where(eligible, draw, 1).argmin()] = True  # A short row still teaches something.
        # BERT's recipe: of the chosen tokens 80% are masked, 10% replaced at random and 10% kept.
        hidden = np.where(
            fate < 0.8, self.mask_id or 0, np.where(fate < 0.9, random.choice(self._stand_ins, len(ids)), ids)
        )
        return {**row, "input_ids": np.where(chosen, hidden, ids), "labels": np.where(chosen, ids, IGNORED)}

    def score(self, model: HfModel, batch: Batch, in_lockstep: bool) -> Scored:
        sums, output = self.forward(model, batch)
        return Scored(sums, token_hits(output.logits, batch.inputs["labels"]))

    def metrics(self, rows: Rows, predictions: Mapping[int, Any], loss: float) -> dict[str, float]:
        return {"perplexity": math.exp(min(loss, 700)), "accuracy": token_accuracy(list(predictions.values()))}
