"""Losses that are computed from the logits, where rows are weighted or labels are smoothed."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from safetrain.tasks.core.batch import IGNORED


@dataclass(frozen=True)
class TokenScores:
    """Stands in for a model's output when its logits are not kept. `loss` is the weighted mean over the targets.

    Outside training, `best_tokens` and `losses` have the likeliest token and the loss at each position with a target.
    """

    loss: Tensor
    best_tokens: Tensor | None = None
    losses: Tensor | None = None


@dataclass(frozen=True)
class TokenLogProbabilities:
    """Stands in for a model's output likewise. Each position has that of its target, or zero if it has none."""

    values: Tensor


def token_log_probabilities(logits: Tensor, labels: Tensor) -> Tensor:
    """For a model that predicts the next token."""
    targets = F.pad(labels[:, 1:], (0, 1), value=IGNORED)
    losses = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
    return -losses.view_as(targets)


def cross_entropy_by_row(logits: Tensor, labels: Tensor, shifts: bool, smoothing: float) -> Tensor:
    """Sums each row's loss over its one class, or over its tokens."""
    if shifts:
        labels = F.pad(labels[:, 1:], (0, 1), value=IGNORED)
        logits = logits[:, : labels.shape[1]]
    flat = logits.reshape(-1, logits.shape[-1]).float()
    losses = F.cross_entropy(flat, labels.flatten(), reduction="none", label_smoothing=smoothing)
    return losses.view(len(labels), -1).sum(1)


def score_loss_by_row(logits: Tensor, labels: Tensor, is_regression: bool) -> Tensor:
    """Averages each row's loss over its outputs, as transformers' heads do."""
    loss = F.mse_loss if is_regression else F.binary_cross_entropy_with_logits
    return loss(logits.float(), labels.float().view_as(logits), reduction="none").mean(1)
