"""The optimizer, and the learning rate as a function of the step."""

import math
from collections.abc import Iterable

import torch
from torch import nn

from safetrain.config.schema import Config, TrainConfig
from safetrain.strategies.base import MakeOptimizer

_HEAD_LR = 1e-3
_LORA_FACTOR = 10
_USUAL_TIMESCALE = 10_000


def peak_lr(config: Config) -> float:
    if config.train.lr != "auto":
        return config.train.lr
    rates = {"none": config.model.lr, "head": _HEAD_LR, "lora": min(_LORA_FACTOR * config.model.lr, _HEAD_LR)}
    return rates[config.adapter.name]


def learning_rate(step: int, steps: int, config: Config) -> float:
    """The rate of a step, counted from 1. It is transformers' schedule of the same name, with no state to restore."""
    train, done = config.train, step - 1
    warmup = math.ceil(train.warmup * steps) if train.warmup < 1 else int(train.warmup)
    if done < warmup:
        return peak_lr(config) * done / warmup
    progress = (done - warmup) / max(steps - warmup, 1)
    factors = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2, "constant": 1.0}
    factors["inverse_sqrt"] = math.sqrt((warmup or _USUAL_TIMESCALE) / (done + (0 if warmup else _USUAL_TIMESCALE)))
    return peak_lr(config) * factors[train.schedule]


def optimizer_factory(train: TrainConfig) -> MakeOptimizer:
    """The strategy calls the result once it has placed the parameters. The step sets the rate."""

    def make(parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        groups = [
            {"params": [p for p in trainable if p.dim() > 1], "weight_decay": train.weight_decay},
            {"params": [p for p in trainable if p.dim() <= 1], "weight_decay": 0.0},
        ]
        groups = [group for group in groups if group["params"]]
        if train.optimizer == "sgd":
            return torch.optim.SGD(groups)
        if train.optimizer == "adafactor":
            return torch.optim.Adafactor(groups)
        return torch.optim.AdamW(groups, fused=all(p.device.type in ("cpu", "cuda") for p in trainable))

    return make
