"""The model of a run on the meta device, with each run of equal layers cut down to three."""

import copy
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from safetrain.config.schema import Config
from safetrain.models.hub import HfModel
from safetrain.models.layers import stacked_layers
from safetrain.models.mapped import HALF
from safetrain.models.probing.copying import with_same_weights
from safetrain.models.quantization import EmptyQuantizedLinear, quantizable
from safetrain.models.randomness import random_state_kept
from safetrain.models.weights import set_up_training
from safetrain.tasks.core.base import BaseTask

# The attribute of a layer that says how many more like it have been left out after it.
_LEFT_OUT = "safetrain_left_out"
# The first layer's input may need no gradient, and the last has a fast path of its own. The second stands for the rest.
_KEPT = 3


def build(task: BaseTask, config: Config) -> HfModel:
    """The model has its adapter. Its frozen weights have the type that the checkpoint's config states."""
    spec = task.spec
    plain = config.updated({"train.gradient_checkpointing": False})
    with random_state_kept(gpus=False), warnings.catch_warnings(action="ignore"), torch.device("meta"):
        model = spec.construct(task.head, copy.deepcopy(spec.config), attn_implementation=spec.settings.attention)
        if task.purpose == "train":
            model = set_up_training(model, [], spec, task.head, plain)[0]
        else:
            model.requires_grad_(False)
    stored = spec.base_config.dtype if spec.settings.pretrained else None
    for weight in model.parameters():
        if stored in HALF and weight.is_floating_point() and not weight.requires_grad:
            weight.data = weight.data.to(stored)
    return model


def shortened(model: HfModel) -> HfModel:
    model = with_same_weights(model)
    layers = set(stacked_layers(model))
    for stack in [each for each in model.modules() if isinstance(each, nn.ModuleList) and layers.issuperset(each)]:
        kept = []
        for _, alike in groupby(stack, _signature):
            run = list(alike)
            if len(run) > _KEPT:
                setattr(run[1], _LEFT_OUT, len(run) - _KEPT)
                del run[2:-1]
            kept += run
        del stack[:]
        stack.extend(kept)
    return model


def _signature(layer: nn.Module) -> Any:
    return type(layer), [(name, each.shape, each.requires_grad) for name, each in layer.named_parameters()]


def left_out_after(layer: nn.Module) -> int:
    return int(vars(layer).get(_LEFT_OUT, 0))


def quantized(model: HfModel, kind: str) -> HfModel:
    model = with_same_weights(model)
    with torch.device("meta"):
        for name, layer in quantizable(model).items() if kind != "none" else ():
            model.set_submodule(name, EmptyQuantizedLinear(layer, kind))
    return model


@dataclass(frozen=True)
class Weight:
    """A parameter. It stands for `copies` of the whole model's, and is in one of the repeated layers or in none."""

    tensor: Tensor
    copies: int
    layer: nn.Module | None


def weights_of(model: nn.Module) -> Iterator[Weight]:
    owners = {weight: layer for layer in stacked_layers(model) for weight in layer.parameters()}
    for weight in model.parameters():
        layer = owners.get(weight)
        yield Weight(weight, 1 + (left_out_after(layer) if layer is not None else 0), layer)


def count_parameters(model: nn.Module) -> tuple[int, int]:
    """Returns the number of all parameters, and of the trained ones."""
    sizes = [(each.copies * each.tensor.numel(), each.tensor.requires_grad) for each in weights_of(model)]
    return sum(size for size, _ in sizes), sum(size for size, is_trained in sizes if is_trained)
