"""Making a language model prefer some answers to others: DPO, ORPO, SimPO and KTO."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from safetrain.config.metrics import LOSS, Metric
from safetrain.config.overrides import exists
from safetrain.config.schema import DataConfig
from safetrain.data.columns import Role, column_for, label_column, named_labels, one_column
from safetrain.data.names import COMPLETION_NAMES, PROMPT_NAMES, named
from safetrain.data.rows import Ints, Rows
from safetrain.data.source import Source
from safetrain.findings import Finding, refusal, usage_error
from safetrain.models.hub import HfModel, resolved_commit
from safetrain.models.limits import Limits
from safetrain.models.spec import ModelSpec
from safetrain.scores.statistic import Statistic, constant, mean, ratio, roc_auc
from safetrain.tasks.causal_lm import CausalLM
from safetrain.tasks.core.base import Answer, BaseTask, Outputs, Purpose, Scored, Scores, only
from safetrain.tasks.core.batch import FIRST_PASS, IGNORED, Batch, Encoded, pad, to_device
from safetrain.tasks.core.language_model import marked, new_tokens
from safetrain.tasks.core.losses import TokenLogProbabilities, token_log_probabilities
from safetrain.tasks.core.several import cells_at
from safetrain.tasks.preferences import losses
from safetrain.tasks.preferences.checks import longer_wins, win_rate
from safetrain.tasks.preferences.compared_answers import ComparedAnswers, has_pairs
from safetrain.tasks.preferences.encoding import ANSWER_TOKENS, DESIRABLE, THUMBS

_USUAL_BETA = {"dpo": 0.1, "orpo": 0.1, "simpo": 2.0, "kto": 0.1}
# KTO estimates the KL divergence on each prompt with another row's answer. Its inputs have this prefix.
_MISMATCHED = "mismatched_"
# How far away that row is, as a share of the split. Neighbours often have one prompt, and so do rows half the split
# apart where all good answers come first. The golden section is near no such simple fraction.
_MISMATCH_DISTANCE = 0.382
# ORPO also learns the chosen answer's prompt. This input marks those targets.
_IS_PROMPT = "is_prompt"
# The chosen answers have collapsed once each of their tokens has lost this much log-probability.
_COLLAPSE = 1.0


class _Output(NamedTuple):
    """For each answer of a row."""

    rewards: list[float]
    log_probabilities: list[float]


class Preference(ComparedAnswers):
    name = "preference"
    head = CausalLM.head
    own_settings = frozenset({"chosen", "rejected", "target", "label", "prefix", "separator", "system"})
    reported = (LOSS, Metric("reward_accuracy"), Metric("reward_margin"), Metric("longer_wins"))
    predicts_next = True
    generates = True

    @classmethod
    def for_run(cls, spec: ModelSpec, purpose: Purpose) -> type[BaseTask]:
        return _Generation if purpose == "predict" else cls

    @classmethod
    def is_suggested(cls, data: DataConfig, spec: ModelSpec, source: Source) -> bool:
        if has_pairs(data, source):
            return True
        labels = named_labels(source)
        has_answers = named(source.columns, PROMPT_NAMES[:1]) and named(source.columns, COMPLETION_NAMES)
        has_thumbs = len(labels) == 1 and all(str(cell).lower() in THUMBS for cell in source.sample(labels[0]))
        return bool(spec.is_decoder and has_answers and has_thumbs and not data.label and not data.target)

    def choose_columns(self, source: Source) -> dict[str, Any]:
        data = self.options.data
        asked = self.options.preference
        if not self.spec.is_decoder:
            message = f"a {self.spec.config.model_type} model does not write answers token by token"
            raise refusal("task-mismatch", message, "task=reward, or choose a decoder model")
        # For each split, the reference model's log-probabilities of each row's sequences.
        self.references: dict[str, NDArray[np.float32]] = {}
        if has_pairs(data, source) or not (data.label or named_labels(source)):
            self.loss = "dpo" if asked.loss == "auto" else asked.loss
            columns = self.with_prompt(source, self.pair_columns(source))
        else:
            self.loss = "kto"
            if asked.loss not in ("auto", "kto"):
                message = f"{asked.loss} needs pairs, and each row of {source.file} has one answer"
                raise usage_error(message, "preference.loss=kto, or set data.chosen and data.rejected")
            answer = column_for(source, "data.target", data.target, COMPLETION_NAMES, "the answer")
            columns = self.with_prompt(source, {"target": answer}) | {"data.label": label_column(source, data.label)}
        self.beta = _USUAL_BETA[self.loss] if asked.beta == "auto" else asked.beta
        self.unpairs = self.has_first_pass = self.loss == "kto"
        if self.has_reference and self.purpose == "eval" and not asked.reference:
            message = f"{self.loss} is scored against a reference model, and {self.spec.settings.name} names none"
            raise usage_error(message, "set preference.reference to the model that its training started from")
        return columns | {"preference.loss": self.loss, "preference.beta": self.beta}

    @property
    def has_reference(self) -> bool:
        return self.loss in ("dpo", "kto")

    def roles(self, source: Source) -> dict[str, Role]:
        label = one_column("data.label", self.options.data.label)
        return super().roles(source) | ({"label": Role((label_column(source, label),), "class")} if label else {})

    def configure(self, splits: Mapping[str, Rows]) -> list[Finding]:
        findings = super().configure(splits)
        # Another source may have been chats.
        ends = [self._template.end_of_turn] if self._template else self.spec.stop_ids[:-1]
        self.spec.stop_ids = tuple(
            token for token in [*ends, self.spec.require_tokenizer().eos_token_id] if token is not None
        )
        return findings

    def begin(self, rows: Rows, limits: Limits) -> None:
        if self.options.generate.max_new_tokens == "auto":
            longest = int(rows.values(ANSWER_TOKENS).max())
            self.options = self.options.updated({"generate.max_new_tokens": new_tokens(longest, limits.max_length)})

    def show(self, rows: Rows) -> str:
        row = rows.record(0, ["input_ids", "labels"])
        return marked(self.spec.tokenizer, row["input_ids"], row["labels"] != IGNORED)

    def collate(self, rows: Rows, indices: Ints, seed: Sequence[int]) -> Batch:
        arrays, tokens = self.pad([self.example(rows, index, seed) for index in indices.tolist()])
        if self.loss == "orpo":
            is_prompt = (arrays["labels"] == IGNORED) & (arrays["attention_mask"] != 0)
            is_prompt[1::2] = is_prompt[:, 0] = False
            arrays |= {"labels": np.where(is_prompt, arrays["input_ids"], arrays["labels"]), _IS_PROMPT: is_prompt}
        if self.loss == "kto" and rows.split == "train":
            others = pad([self._mismatched(rows, index) for index in indices.tolist()], self.spec.config.pad_token_id)
            arrays |= {_MISMATCHED + name: each for name, each in others.items()}
        return self.batch_of(arrays, tokens, rows, indices)

    def _mismatched(self, rows: Rows, index: int) -> Encoded:
        names = ["input_ids", "labels"]
        far = (index + round(_MISMATCH_DISTANCE * len(rows))) % len(rows)
        own, other = (rows.record(at, names) for at in (index, far))
        end, start = (int(np.argmax(each["labels"] != IGNORED)) for each in (own, other))
        return {name: np.concatenate([own[name][:end], other[name][start:]])[: self.budget.source] for name in names}

    def batch_of(self, arrays: Mapping[str, NDArray[Any]], tokens: Ints, rows: Rows, indices: Ints) -> Batch:
        batch = super().batch_of(arrays, tokens, rows, indices)
        if self.loss != "orpo":
            return batch
        targets = (arrays["labels"][::2, 1:] != IGNORED).sum(axis=1)
        return replace(batch, row_weights={**batch.row_weights, "tokens": batch.row_weights["labels"] * targets})

    def row_values(self, rows: Rows, indices: Ints) -> dict[str, NDArray[Any]]:
        values = {DESIRABLE: cells_at(rows, indices, [DESIRABLE])[:, 0]}
        return values | ({"reference": self.references[rows.split][indices]} if rows.split in self.references else {})

    def _token_scores(self, model: Callable[..., Any], batch: Batch) -> tuple[Tensor, Any]:
        """Returns the log-probability of each position's target, and the model's output."""
        output = model(**self.model_inputs(batch))
        if isinstance(output, TokenLogProbabilities):
            return output.values, output
        return token_log_probabilities(output.logits, batch.inputs["labels"]), output

    def _answer_scores(self, scores: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns the sum and the mean over each answer, with the shape (rows, answers)."""
        is_answer = batch.inputs["labels"] != IGNORED
        is_answer = (is_answer & ~batch.inputs[_IS_PROMPT].bool() if _IS_PROMPT in batch.inputs else is_answer)[:, 1:]
        sums = (scores[:, :-1] * is_answer).sum(dim=1)
        by_row = (len(batch.row_tokens), -1)
        return sums.view(by_row), (sums / is_answer.sum(dim=1).clamp(min=1)).view(by_row)

    def log_probabilities(self, model: Callable[..., Any], batch: Batch) -> Tensor:
        return self._answer_scores(self._token_scores(model, batch)[0], batch)[0]

    def reference_batches(self, batch: Batch) -> list[Batch]:
        """The batches whose `log_probabilities`, side by side, are the rows' `references`."""
        return [batch, self.for_first_pass(batch)] if f"{_MISMATCHED}labels" in batch.inputs else [batch]

    def for_first_pass(self, batch: Batch) -> Batch:
        own = {name.removeprefix(_MISMATCHED): each for name, each in batch.inputs.items() if _MISMATCHED in name}
        return replace(batch, inputs={**batch.inputs, **own})

    def run_first_pass(self, model: Any, batch: Batch) -> Tensor:
        return self.log_probabilities(model, batch)

    def couple_step(self, outputs: Tensor, row_values: Mapping[str, NDArray[Any]]) -> Tensor:
        """Gives every row the step's estimate of the KL divergence."""
        reference = torch.from_numpy(row_values["reference"][:, 1:]) if "reference" in row_values else outputs
        return (outputs - reference).mean().clamp(min=0).expand(len(outputs))

    def _rewards(self, sums: Tensor, means: Tensor, batch: Batch) -> Tensor:
        """The dry run comes before the reference pass, and has SimPO's rewards in the place of DPO's."""
        if not self.has_reference or "reference" not in batch.row_values:
            return self.beta * means
        return self.beta * (sums - to_device(batch.row_values["reference"][:, : sums.shape[1]].copy(), sums.device))

    def _compute(self, model: Callable[..., Any], batch: Batch) -> tuple[dict[str, Tensor], Any, Tensor, Tensor]:
        """Returns each row's terms of the loss, the model's output, the rewards and the log-probabilities."""
        settings = self.options.preference
        scores, output = self._token_scores(model, batch)
        sums, means = self._answer_scores(scores, batch)
        rewards = self._rewards(sums, means, batch)
        terms = {}
        if self.loss == "kto":
            is_desirable = to_device(batch.row_values[DESIRABLE], rewards.device)
            baseline = self.beta * batch.inputs.get(FIRST_PASS, 0.0)
            each = losses.kto(rewards[:, 0], baseline, is_desirable, settings.undesirable_weight)
        elif self.loss == "orpo":
            each = self.beta * losses.odds_ratio(means)
            terms["tokens"] = -scores[::2].sum(dim=1)
        else:
            each = losses.pairwise(rewards, settings.gamma if self.loss == "simpo" else 0)
        if getattr(output, "aux_loss", None) is not None:
            each = each + self.spec.config.router_aux_loss_coef * output.aux_loss
        return {"labels": each, **terms}, output, rewards, sums

    def forward(self, model: Callable[..., Any], batch: Batch) -> tuple[dict[str, Tensor], Any]:
        terms, output, _, _ = self._compute(model, batch)
        return _summed(terms, batch), output

    def check_step(self, step: int, loss: float, is_half: bool) -> list[Finding]:
        """Before its first update the model is its own reference, so every margin is zero."""
        is_known = step == 1 and self.loss == "dpo" and not self.options.preference.reference
        has_own_term = getattr(self.spec.config, "output_router_logits", False)
        if not is_known or has_own_term or abs(loss - math.log(2)) < (0.1 if is_half else 0.002):
            return []
        message = f"the first DPO loss is {loss:.4f}, where it should be ln 2 = 0.6931"
        why = "the model does not repeat what it computed as the reference, so every reward holds that noise"
        fix = "set its remaining dropout or noise to 0 under model.config, or try train.precision=fp32"
        return [Finding("reference-mismatch", "warning", message, fix, why)]

    def score(self, model: HfModel, batch: Batch, rows: Rows, in_lockstep: bool) -> Scored:
        terms, _, rewards, sums = self._compute(model, batch)
        return Scored(_summed(terms, batch), list(map(_Output, rewards.tolist(), sums.tolist())), terms)

    def score_split(self, rows: Rows, outputs: Outputs, loss: Statistic) -> Scores:
        indices = list(outputs)
        rewards = np.array([each.rewards for each in outputs.values()])
        if self.loss != "kto":
            margins = rewards[:, 0] - rewards[:, 1]
            scores = {"reward_accuracy": win_rate(indices, margins), "reward_margin": mean(indices, margins, "any")}
            return scores | {"longer_wins": longer_wins(rows, indices)}
        desirable = rows.flagged(DESIRABLE)[indices]
        if desirable.all() or not desirable.any() or not np.isfinite(rewards).all():
            return dict.fromkeys(("reward_accuracy", "reward_margin", "longer_wins"), constant(math.nan))
        good, bad = (ratio(indices, rewards[:, 0] * side, side).compute for side in (desirable, ~desirable))
        return {
            "reward_accuracy": roc_auc(indices, desirable, rewards[:, 0]),
            "reward_margin": Statistic(indices, lambda counts: good(counts) - bad(counts)),
            "longer_wins": roc_auc(indices, desirable, rows.values(ANSWER_TOKENS)[indices]),
        }

    def trivial_rules(self, rows: Rows, outputs: Outputs, train: Rows) -> dict[str, Scores]:
        return {"longer answer": {"reward_accuracy": self.score_split(rows, outputs, constant(0))["longer_wins"]}}

    def check_scores(self, step: int, rows: Rows, outputs: Outputs) -> list[Finding]:
        is_chosen = rows.flagged(DESIRABLE)
        chosen = [index for index in outputs if is_chosen[index]]
        if not chosen or rows.split not in self.references:
            return []
        lost = self.references[rows.split][chosen, 0].sum() - sum(outputs[i].log_probabilities[0] for i in chosen)
        per_token = lost / rows.values(ANSWER_TOKENS)[chosen].sum()
        if not per_token > _COLLAPSE:
            return []
        message = f"after {step:,} steps the chosen answers have lost {per_token:.2f} of log-probability a token"
        why = "the loss asks only that the rejected ones lose more, and such a model writes neither"
        return [Finding("likelihood-collapsed", "warning", message, "lower train.lr, or raise preference.beta", why)]

    def prediction(self, rows: Rows, outputs: Outputs) -> dict[str, Any]:
        return {"prediction": only(outputs).rewards, "score": None}

    def answers(self, rows: Rows, outputs: Outputs) -> Answer | None:
        if self.loss == "kto":
            return None
        chosen, rejected = only(outputs).rewards
        return self.compared(chosen - rejected)

    def preprocessing_config(self) -> dict[str, Any]:
        settings = self.options.preference
        name = settings.reference or self.spec.settings.name
        place = str(Path(name).expanduser().resolve()) if exists(name) else name
        return super().preprocessing_config() | {
            "generate": self.options.generate.for_scores,
            "preference": settings.model_dump() | {"reference": place if self.has_reference else None},
            "reference_revision": None if settings.reference else resolved_commit(self.spec.settings),
        }


def _summed(terms: Mapping[str, Tensor], batch: Batch) -> dict[str, Tensor]:
    return {name: batch.weighted_sum(each) for name, each in terms.items()}


class _Generation(CausalLM):
    """For `predict`, which has the model answer each prompt."""

    name = Preference.name
    own_settings = CausalLM.own_settings | Preference.own_settings
