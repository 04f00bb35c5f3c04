"""Building the optimizer that `train.optimizer` or `optimizer._target_` names."""

import inspect
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from safetrain.config.schema import TrainConfig
from safetrain.findings import usage_error
from safetrain.models.custom_code import arguments_of, import_subclass
from safetrain.models.parameter_patterns import matching
from safetrain.strategies.base import LR_SCALE

_BUILT_IN = {"adamw": torch.optim.AdamW, "adafactor": torch.optim.Adafactor, "sgd": torch.optim.SGD}


@dataclass(frozen=True)
class OptimizerFactory:
    """A strategy calls it once it has placed the parameters. The step sets the rate."""

    kind: type[torch.optim.Optimizer]
    arguments: Mapping[str, Any]
    lr: float
    weight_decay: float
    lr_scale: Mapping[str, float]

    @classmethod
    def of(cls, settings: Mapping[str, Any], train: TrainConfig) -> "OptimizerFactory":
        """`settings` are those under `optimizer`."""
        kind = _BUILT_IN[train.optimizer]
        if "_target_" in settings:
            kind = import_subclass("optimizer._target_", settings["_target_"], torch.optim.Optimizer)
        accepted = inspect.signature(kind).parameters.values()
        if train.weight_decay and not any(
            each.name == "weight_decay" or each.kind is each.VAR_KEYWORD for each in accepted
        ):
            raise usage_error(f"{kind.__name__} has no weight decay", "remove train.weight_decay")
        arguments = arguments_of(settings)
        arguments.pop("_partial_", None)  # Hydra's way to say that the parameters come later.
        arguments = {key: tuple(value) if isinstance(value, list) else value for key, value in arguments.items()}
        return cls(kind, arguments, float(train.lr), train.weight_decay, train.lr_scale)

    def __call__(self, model: nn.Module) -> torch.optim.Optimizer:
        patterns = matching(model, self.lr_scale, "train.lr_scale")
        groups = defaultdict(list)
        for parameter in model.parameters():
            if parameter.requires_grad:
                scale = self.lr_scale[patterns[parameter]] if parameter in patterns else 1.0
                # Biases and the weights of norms are not decayed.
                groups[parameter.dim() <= 1, scale].append(parameter)
        settings = [
            {"params": parameters, "weight_decay": 0.0 if is_exempt else self.weight_decay, LR_SCALE: scale}
            for (is_exempt, scale), parameters in sorted(groups.items(), key=lambda item: item[0])
        ]
        arguments = {"lr": self.lr, **self.arguments}
        if self.kind is torch.optim.AdamW and not {"fused", "foreach"} & set(arguments):
            arguments["fused"] = all(each.device.type in ("cpu", "cuda") for each in model.parameters())
        return self.kind(settings, **arguments)
