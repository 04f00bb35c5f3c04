"""What the strategies built on torch's own wrappers share: loss scaling, clipping and the optimizer step."""

import math
from collections.abc import Mapping
from dataclasses import asdict

import torch
from torch import Tensor, nn

from safetrain.library_internals import multiply_all_
from safetrain.models.hub import HfModel
from safetrain.strategies.base import MakeOptimizer, Strategy, set_lr
from safetrain.strategies.hardware import Hardware
from safetrain.strategies.loss_scale import LossScale
from safetrain.strategies.options import StrategyOptions


class NativeStrategy(Strategy):
    def __init__(
        self, model: HfModel, make_optimizer: MakeOptimizer, hardware: Hardware, options: StrategyOptions
    ) -> None:
        super().__init__(model, make_optimizer, hardware, options)
        self._scaler = LossScale() if hardware.precision == "fp16" else None

    def _backward(self, loss: Tensor) -> None:
        # DDP and FSDP average gradients over the ranks, and the step wants their sum.
        (loss * (self.hardware.world.size * (self.loss_scale or 1))).backward()

    def _local_gradients(self) -> list[Tensor]:
        return [gradient for gradient in self.gradients() if gradient is not None and gradient.numel()]

    def gradient_norm(self) -> Tensor:
        return _norm_of(self._local_gradients()) / (self.loss_scale or 1)

    def update(self, lr: float, norm: float) -> float:
        if math.isfinite(norm):
            _clip(self._local_gradients(), norm, self.options.max_grad_norm, self.loss_scale or 1)
            set_lr(self.optimizer, lr)
            self.optimizer.step()
        if self._scaler:
            self._scaler.update(overflowed=not math.isfinite(norm))
        self.zero_grad()
        return norm

    @property
    def loss_scale(self) -> float | None:
        return self._scaler.scale if self._scaler else None

    @property
    def scaler_state(self) -> dict[str, float]:
        return asdict(self._scaler) if self._scaler else {}

    def restore_scaler(self, state: Mapping[str, float]) -> None:
        self._scaler = LossScale(state["scale"], int(state["good_steps"]))


def _norm_of(gradients: list[Tensor]) -> Tensor:
    if gradients and gradients[0].device.type == "cpu":
        # torch's norm uses one core there, and loses digits on a tensor as large as an embedding matrix.
        flat = [each.reshape(-1) for each in gradients]
        return torch.stack([torch.dot(each, each).double() for each in flat]).sum().sqrt()
    return nn.utils.get_total_norm(gradients)


def _clip(gradients: list[Tensor], norm: float, limit: float, scale: float) -> None:
    """A limit of 0 is none. The gradients are also divided by the loss `scale`."""
    factor = min((limit or math.inf) / (norm + 1e-6), 1.0) / scale
    if gradients and factor != 1:
        multiply_all_(gradients, factor)
