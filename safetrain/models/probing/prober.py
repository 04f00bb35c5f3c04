"""Made-up rows for a model whose limits are to be found."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import PreTrainedConfig

from safetrain.models.calling import argument_names, call_with_accepted
from safetrain.models.hub import HfConfig
from safetrain.models.probing.model_copy import ModelCopy
from safetrain.models.randomness import random_state_kept
from safetrain.models.spec import Head
from safetrain.models.special_tokens import as_ids

SHORT = 16

Construct = Callable[[HfConfig], nn.Module]


class Prober:
    """Runs valid rows of any size through a weightless copy of a model."""

    def __init__(self, model: nn.Module, head: Head, construct: Construct | None = None) -> None:
        """`construct` builds the same kind of model from another config."""
        self.copy = ModelCopy(model, _call_with_ids)
        self.run = self.copy.run
        # What a user's model class needs besides token ids, for one row.
        self.extra_inputs: dict[str, Tensor] = {}
        self.head = head
        self.construct = construct
        self.config = config_of(self.copy.model)
        self.fixed = frozenset(name for name, each in model.named_parameters() if not each.requires_grad)
        if head.reads_text:
            self.copy.shorten(lambda: self.run(self.inputs(), positions=()))

    @classmethod
    def from_config(cls, config: HfConfig, head: Head, construct: Construct) -> "Prober":
        with random_state_kept(gpus=False), init_empty_weights(include_buffers=False):
            model = construct(copy.deepcopy(config))
        return cls(model, head, construct)

    @classmethod
    def of(cls, model: nn.Module) -> "Prober":
        """For a model whose head is not known: the first kind of labels with which it runs, or else none."""
        prober = cls(model, Head("", "", "span"))
        for targets in ("words", "class", "scores", "span"):
            prober.head = Head("", "", targets)
            if prober.run(prober.inputs()).error is None:
                prober.copy.shorten(lambda: prober.run(prober.inputs(), positions=()))
                break
        return prober

    def inputs(self, length: int = SHORT, target_length: int = SHORT) -> dict[str, Tensor]:
        """One valid row of the given size."""
        ids = self._tokens(length)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), **self.extra_inputs}
        if self.head.is_lm_head:
            inputs["labels"] = self._tokens(target_length if self.config.is_encoder_decoder else length)
        elif self.head.targets == "scores":
            inputs["labels"] = torch.zeros(1, self.config.num_labels)
        elif self.head.targets != "span":
            inputs["labels"] = torch.zeros((1, length) if self.head.labels_per_token else 1, dtype=torch.int64)
        return inputs

    def _tokens(self, length: int) -> Tensor:
        # Padding takes no position in some models, and some heads look for the end token.
        text = self.config.get_text_config(decoder=True) if not self.config.is_encoder_decoder else self.config
        ends = as_ids(getattr(text, "eos_token_id", None))
        pad = getattr(text, "pad_token_id", None)
        tokens = torch.full((1, length), next(i for i in range(len(ends) + 2) if i != pad and i not in ends))
        if self.config.is_encoder_decoder and ends and ends[0] != pad and ends[0] < getattr(text, "vocab_size", 0):
            tokens[0, -1] = ends[0]
        return tokens


def config_of(model: nn.Module) -> HfConfig:
    """That of the outermost transformers model in it, or an empty one."""
    configs = (vars(module).get("config") for module in model.modules())
    return next((config for config in configs if isinstance(config, PreTrainedConfig)), None) or PreTrainedConfig()


def _call_with_ids(model: Any, inputs: Mapping[str, Tensor]) -> Any:
    """Token ids go first, whatever the model calls them."""
    names = argument_names(model)
    inputs = dict(inputs)
    if "input_ids" in inputs and names and "input_ids" not in names:
        inputs[names[0]] = inputs.pop("input_ids")
    if "labels" in inputs and "labels" not in names and "decoder_input_ids" in names:
        inputs["decoder_input_ids"] = inputs.pop("labels")
    return call_with_accepted(model, inputs)
