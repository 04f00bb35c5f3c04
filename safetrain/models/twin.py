"""A weightless copy of a model on the CPU, where an index out of range is an exception and not a dead GPU."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass

import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor, nn

from safetrain.models.hub import HfConfig
from safetrain.models.spec import Head
from safetrain.models.special_tokens import as_ids
from safetrain.models.watch import Lookup, TooLargeError, Watch

SHORT = 16
_KEPT_LAYERS = 2


@dataclass(frozen=True)
class Pass:
    lookups: list[Lookup]
    error: Exception | None


class Twin:
    def __init__(self, config: HfConfig, head: Head, trust_remote_code: bool) -> None:
        self.config, self.head, self.trust_remote_code = copy.deepcopy(config), head, trust_remote_code
        # Weights on the meta device would make the position ids meta too, and nothing could be checked.
        with torch.random.fork_rng(devices=[]), init_empty_weights(include_buffers=False):
            auto_class = getattr(transformers, head.auto_class)
            self.model = auto_class.from_config(self.config, dtype=torch.float32, trust_remote_code=trust_remote_code)
        self.model.eval()
        self.fixed = frozenset(name for name, each in self.model.named_parameters() if not each.requires_grad)
        for module in self.model.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                zero = torch.zeros((), dtype=parameter.dtype).expand(parameter.shape)
                setattr(module, name, nn.Parameter(zero, requires_grad=False))
        tensors = [*self.model.named_parameters(), *self.model.named_buffers()]
        prefix = f"{self.model.base_model_prefix}."
        self._names = {id(tensor): name.removeprefix(prefix).removesuffix(".weight") for name, tensor in tensors}
        if head.reads_text:
            self._shorten()

    def run(self, inputs: Mapping[str, Tensor]) -> Pass:
        watch = Watch(self._names)
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]), watch:
                self.model(**inputs)
        except TooLargeError:
            pass
        except Exception as error:  # Whatever the model raises is the result of the experiment.
            return Pass(watch.lookups, error.with_traceback(None))
        return Pass(watch.lookups, None)

    def inputs(self, length: int = SHORT, target_length: int = SHORT) -> dict[str, Tensor]:
        """One valid row of the given size."""
        ids = self._tokens(length)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if self.head.writes_words:
            inputs["labels"] = self._tokens(target_length if self.config.is_encoder_decoder else length)
        elif self.head.targets == "scores":
            inputs["labels"] = torch.zeros(1, self.config.num_labels)
        elif self.head.targets != "span":
            inputs["labels"] = torch.zeros((1, length) if self.head.labels_per_token else 1, dtype=torch.int64)
        return inputs

    def _tokens(self, length: int) -> Tensor:
        # Padding takes no position in some models, and some heads look for the end token.
        ends = as_ids(getattr(self.config, "eos_token_id", None))
        pad = getattr(self.config, "pad_token_id", None)
        tokens = torch.full((1, length), next(i for i in range(len(ends) + 2) if i != pad and i not in ends))
        if self.config.is_encoder_decoder and ends and ends[0] != pad and ends[0] < self.config.vocab_size:
            tokens[0, -1] = ends[0]
        return tokens

    def _shorten(self) -> None:
        """Keep the first layers of each stack, since the rest repeat them; unless the model then fails to run."""
        stacks = [m for m in self.model.modules() if isinstance(m, nn.ModuleList) and _repeats_one_layer(m)]
        removed = [list(stack)[_KEPT_LAYERS:] for stack in stacks]
        for stack in stacks:
            del stack[_KEPT_LAYERS:]
        if stacks and self.run(self.inputs()).error:
            for stack, layers in zip(stacks, removed, strict=True):
                stack.extend(layers)


def _repeats_one_layer(stack: nn.ModuleList) -> bool:
    return len(stack) > _KEPT_LAYERS and len({type(layer) for layer in stack}) == 1 and any(stack[0].children())
