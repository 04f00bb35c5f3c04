"""A scalar score for an answer, learnt from pairs."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from safetrain.config.metrics import LOSS, Metric
from safetrain.config.schema import DataConfig
from safetrain.data.columns import column_for
from safetrain.data.names import COMPLETION_NAMES, TEXT_NAMES
from safetrain.data.rows import Rows
from safetrain.data.source import Source
from safetrain.findings import Finding
from safetrain.models.hub import HfModel
from safetrain.models.spec import Head, ModelSpec
from safetrain.scores.statistic import Statistic, mean
from safetrain.tasks.core.base import Answer, Outputs, Scored, Scores, only
from safetrain.tasks.core.batch import Batch, pad
from safetrain.tasks.core.labelled import SEQUENCE_HEAD
from safetrain.tasks.preferences.checks import longer_wins, win_rate
from safetrain.tasks.preferences.compared_answers import ComparedAnswers, has_pairs
from safetrain.tasks.preferences.losses import pairwise

_PADDING_TRIED = 8


class Reward(ComparedAnswers):
    name = "reward"
    head = Head(*SEQUENCE_HEAD, "scores")
    own_settings = frozenset({"chosen", "rejected", "target", "prefix", "separator", "system"})
    reported = (LOSS, Metric("accuracy"), Metric("margin"), Metric("longer_wins"))

    @classmethod
    def is_suggested(cls, data: DataConfig, spec: ModelSpec, source: Source) -> bool:
        return has_pairs(data, source) and (spec.has_head(cls.head) or not spec.is_decoder)

    def choose_columns(self, source: Source) -> dict[str, Any]:
        data = self.options.data
        if self.labelled or (has_pairs(data, source) and data.target is None):
            return self.with_prompt(source, self.pair_columns(source))
        names = (*COMPLETION_NAMES, ("messages",), *TEXT_NAMES)
        return self.with_prompt(source, {"target": column_for(source, "data.target", data.target, names, "the answer")})

    def configure(self, splits: Mapping[str, Rows]) -> list[Finding]:
        self.spec.config.num_labels = 1
        self.spec.config.problem_type = "regression"  # So that `pipeline` gives the score as it is.
        return super().configure(splits)

    def forward(self, model: Callable[..., Any], batch: Batch) -> tuple[dict[str, Tensor], Any]:
        output = model(**self.model_inputs(batch))
        return {"labels": batch.weighted_sum(pairwise(_scores(output, batch)))} if self.labelled else {}, output

    def check_model(self, run: Callable[[Mapping[str, Tensor]], Any], rows: Rows, is_half: bool) -> list[Finding]:
        """Scores the shortest sequence alone, and padded as in a batch."""
        lengths = rows.lengths("input_ids")
        short = rows.record(int(lengths.argmin()), ["input_ids"])
        width = min(len(short["input_ids"]) + _PADDING_TRIED, self.budget.source or np.iinfo(np.int64).max)
        scores = []
        for batch in ([short], [short, {"input_ids": np.resize(short["input_ids"], width)}]):
            inputs = {name: torch.from_numpy(each) for name, each in pad(batch, self.spec.config.pad_token_id).items()}
            scores.append(run(inputs).logits[0, 0].item())
        alone, padded = scores
        if abs(padded - alone) <= (0.1 if is_half else 1e-3) * (1 + abs(alone)):
            return []
        message = f"an answer's score is {alone:.4g} alone and {padded:.4g} with padding after it"
        why = "the head reads its score at a padding position, so the score would tell the length of the answer"
        fix = "have the head read the last real token, or choose another model"
        return [Finding("padding-changes-output", "error", message, fix, why)]

    def score(self, model: HfModel, batch: Batch, rows: Rows, in_lockstep: bool) -> Scored:
        sums, output = self.forward(model, batch)
        scores = _scores(output, batch)
        return Scored(sums, scores.tolist(), {"labels": pairwise(scores)} if self.labelled else {})

    def score_split(self, rows: Rows, outputs: Outputs, loss: Statistic) -> Scores:
        indices = list(outputs)
        margins = np.array([chosen - rejected for chosen, rejected in outputs.values()])
        scores = {"accuracy": win_rate(indices, margins), "margin": mean(indices, margins, "any")}
        return scores | {"longer_wins": longer_wins(rows, indices)}

    def trivial_rules(self, rows: Rows, outputs: Outputs, train: Rows) -> dict[str, Scores]:
        return {"longer answer": {"accuracy": longer_wins(rows, list(outputs))}}

    def prediction(self, rows: Rows, outputs: Outputs) -> dict[str, Any]:
        scores = only(outputs)
        return {"prediction": scores if len(scores) > 1 else scores[0], "score": None}

    def answers(self, rows: Rows, outputs: Outputs) -> Answer:
        chosen, rejected = only(outputs)
        return self.compared(chosen - rejected)


def _scores(output: Any, batch: Batch) -> Tensor:
    scores: Tensor = output.logits.float().view(len(batch.row_tokens), -1)
    return scores
