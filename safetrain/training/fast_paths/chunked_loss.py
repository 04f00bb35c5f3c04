"""Cross-entropy over a large vocabulary, without ever holding all of the logits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

LOGITS_AT_ONCE = {"cpu": 1 << 24, "cuda": 1 << 27}
# The head's gradient is a sum over a chunk's tokens that no loss scale has touched, and could overflow fp16.
_FP16_HEADROOM = 128


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output: it multiplies by `scale`, and may then apply `cap * tanh(x / cap)`."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        if self.cap is not None:
            return logits.float().mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.float().mul_(self.scale)

    def backward(self, gradient: Tensor, transformed: Tensor) -> Tensor:
        """Turns the gradient of the transformed logits into that of the head's output. Both arguments are used up."""
        if self.cap is not None:
            gradient.mul_(transformed.div_(self.cap).square_().neg_().add_(1))
        return gradient if self.scale == 1 else gradient.mul_(self.scale)


@dataclass(frozen=True)
class TokenLabels:
    """The token that each position is to predict, what its loss is multiplied by, and the label smoothing."""

    ids: Tensor
    factors: Tensor | None = None
    smoothing: float = 0.0

    def part(self, rows: slice) -> "TokenLabels":
        return TokenLabels(self.ids[rows], None if self.factors is None else self.factors[rows], self.smoothing)

    def losses(self, logits: Tensor) -> Tensor:
        losses = F.cross_entropy(logits.float(), self.ids, reduction="none", label_smoothing=self.smoothing)
        return losses if self.factors is None else losses * self.factors

    def loss_and_gradient(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the summed loss and its gradient, with one fp32 copy of the logits."""
        log_probabilities = logits.log_softmax(-1, dtype=torch.float32)
        losses = -log_probabilities.gather(1, self.ids[:, None])[:, 0]
        if self.smoothing:
            losses = torch.lerp(losses, -log_probabilities.mean(1), self.smoothing)
        on_target = log_probabilities.new_full((len(self.ids), 1), self.smoothing - 1)
        gradient = log_probabilities.exp_().scatter_add_(1, self.ids[:, None], on_target)
        if self.smoothing:
            gradient -= self.smoothing / logits.shape[1]
        if self.factors is not None:
            losses *= self.factors
            gradient *= self.factors[:, None]
        return losses.sum(), gradient


def losses_and_best_tokens(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: TokenLabels, transform: LogitTransform
) -> tuple[Tensor, Tensor]:
    """Returns each position's loss and likeliest token, for evaluation."""
    losses = []
    best = []
    for _, wanted, logits in _chunks(hidden, weight.to(_compute_dtype(weight)), bias, labels, transform):
        losses.append(wanted.losses(logits))
        best.append(logits.argmax(-1))
    return torch.cat(losses), torch.cat(best)


class ChunkedLoss(torch.autograd.Function):
    """The summed loss. Each chunk's gradient is taken as soon as its logits exist, so none is kept or made twice."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: TokenLabels, transform: LogitTransform
    ) -> Tensor:
        matrix = weight.to(_compute_dtype(weight))
        total, ctx.gradients = _loss_and_gradients(hidden, matrix, bias, labels, transform, ctx.needs_input_grad)
        return total

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        ctx.gradients = None
        return (*(None if each is None else each.mul_(output_gradients[0]) for each in gradients), None, None)


class ChunkedLogProbabilities(torch.autograd.Function):
    """That of each target. Its weight in the loss is known only later, so backward makes the logits again."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor, transform: LogitTransform
    ) -> Tensor:
        dtype = _compute_dtype(weight)
        ctx.save_for_backward(hidden, ids)
        # Not saved as tensors: a sharded strategy empties them, and fills them again for the backward pass.
        ctx.head = (weight, bias, dtype, transform)
        chunks = _chunks(hidden, weight.to(dtype), bias, TokenLabels(ids), transform)
        return -torch.cat([F.cross_entropy(logits.float(), own.ids, reduction="none") for _, own, logits in chunks])

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        hidden, ids = ctx.saved_tensors
        weight, bias, dtype, transform = ctx.head
        labels = TokenLabels(ids, -output_gradients[0])
        gradients = _loss_and_gradients(hidden, weight.to(dtype), bias, labels, transform, ctx.needs_input_grad)[1]
        return (*gradients, None, None)


def _loss_and_gradients(
    hidden: Tensor,
    matrix: Tensor,
    bias: Tensor | None,
    labels: TokenLabels,
    transform: LogitTransform,
    needed: Sequence[bool],
) -> tuple[Tensor, list[Tensor | None]]:
    """Returns the summed loss, and those of its gradients by the hidden states, matrix and bias that are `needed`."""
    needs_hidden, needs_weight, needs_bias = needed[:3]
    total = hidden.new_zeros((), dtype=torch.float32)
    hidden_gradients = []
    weight_gradient = bias_gradient = None
    for states, wanted, logits in _chunks(hidden, matrix, bias, labels, transform):
        loss, gradient = wanted.loss_and_gradient(logits)
        total += loss
        gradient = transform.backward(gradient, logits).to(matrix.dtype)
        del logits
        if needs_hidden:
            hidden_gradients.append(gradient @ matrix)
        if needs_weight:
            weight_gradient = _add_product(weight_gradient, gradient.T, states)
        if needs_bias:
            bias_gradient = gradient.sum(0, dtype=torch.float32) + (0 if bias_gradient is None else bias_gradient)
    return total, [torch.cat(hidden_gradients).float() if needs_hidden else None, weight_gradient, bias_gradient]


def _compute_dtype(weight: Tensor) -> torch.dtype:
    kind = weight.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype


def _chunks(
    hidden: Tensor, matrix: Tensor, bias: Tensor | None, labels: TokenLabels, transform: LogitTransform
) -> Iterator[tuple[Tensor, TokenLabels, Tensor]]:
    """Yields the hidden states, the labels and the transformed logits of each chunk."""
    rows = max(LOGITS_AT_ONCE.get(hidden.device.type, LOGITS_AT_ONCE["cpu"]) // len(matrix), 1)
    bias = None if bias is None else bias.to(matrix.dtype)
    for nth, states in enumerate(hidden.to(matrix.dtype).split(rows)):
        yield states, labels.part(slice(nth * rows, (nth + 1) * rows)), transform(F.linear(states, matrix, bias))


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    if total is not None and left.dtype == total.dtype:
        return total.addmm_(left, right)
    if left.dtype == torch.float16:
        product = (left @ (right / _FP16_HEADROOM)).float().mul_(_FP16_HEADROOM)
    else:
        product = left @ right
    return product.float() if total is None else total.add_(product)
