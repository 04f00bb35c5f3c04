"""One forward and backward pass under the real strategy, reduced to what two ways of computing it must agree on."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from safetrain.models.layers import stacked_layers, stacks
from safetrain.models.probing.copying import whole_shape
from safetrain.strategies.base import ComputeTerms, Strategy, Terms
from safetrain.tasks.core.batch import Batch
from safetrain.training.fast_paths.paths import FastPaths
from safetrain.training.job import Job

# About this many elements of the gradient are kept, evenly spaced, so that a large model's needs no second copy.
_GRADIENT_SAMPLE = 1 << 22
# Under fp16: large enough that gradients do not vanish, and small enough that they do not overflow.
_LOSS_SCALE = 256


@dataclass(frozen=True)
class Measurement:
    """`hidden` is the last layer's output at the real tokens. All are on the CPU."""

    loss: Tensor
    hidden: Tensor | None
    gradient: Tensor | None
    has_other_losses: bool

    def distances(self, other: "Measurement") -> dict[str, float]:
        """Returns how far each part of `other` is from this one's, relative to this one's size."""
        distances = {"loss": float((other.loss - self.loss).abs() / self.loss.abs().clamp(min=1))}
        for name in ("hidden", "gradient"):
            ours = getattr(self, name)
            theirs = getattr(other, name)
            if ours is not None and theirs is not None:
                distances[name] = float((theirs - ours).norm() / ours.norm().clamp(min=1e-30))
        return distances

    def is_finite(self) -> bool:
        return all(each.isfinite().all() for each in (self.loss, self.hidden, self.gradient) if each is not None)


@dataclass(frozen=True)
class Pass:
    """What to measure. The model is in evaluation mode, so no dropout is drawn.

    `noise` multiplies the first layer's input by one plus that much Gaussian noise. `poison` makes the tokens that the
    last layer skips NaN, which shows whether the loss reads any of them.
    """

    batches: list[Batch]
    paths: FastPaths
    autocast: bool
    backward: bool
    noise: float = 0.0
    poison: bool = False


def measure(job: Job, strategy: Strategy, run: Pass) -> Measurement:
    task = job.task
    other_losses: list[str] = []
    hidden: list[Tensor] = []

    def compute(model: Any, batch: Batch) -> Terms:
        with nullcontext() if run.autocast else torch.autocast(strategy.hardware.device.type, enabled=False):
            terms, output = task.forward(run.paths.bind(task, model, batch, 0, run.poison), batch)
        if isinstance(output, Mapping):
            other_losses.extend(name for name in output if name.endswith("_loss"))
        return terms

    strategy.set_training(False)
    with ExitStack() as stack:
        if task.head.reads_text and not task.has_decoder_labels:
            stack.enter_context(_recording_last_layer(strategy.model, hidden))
        if run.noise:
            stack.enter_context(_adding_noise(strategy.model, run.noise))
        if run.backward and job.config.train.gradient_checkpointing:
            stack.enter_context(_checkpointing(strategy.model))
        loss = (_forward_and_backward if run.backward else _forward)(strategy, compute, run.batches)
    gradient = _take_gradient(strategy) if run.backward else None
    return Measurement(loss.cpu(), _at_real_tokens(hidden, run.batches), gradient, bool(other_losses))


def _total_weights(batches: list[Batch]) -> dict[str, float]:
    return {name: sum(batch.term_weights[name] for batch in batches) or 1 for name in batches[0].term_weights}


def _forward(strategy: Strategy, compute: ComputeTerms, batches: list[Batch]) -> Tensor:
    totals = _total_weights(batches)
    with torch.no_grad(), strategy.autocast():
        terms = [compute(strategy.model, strategy.placed(batch)) for batch in batches]
    return torch.stack([term / totals[name] for each in terms for name, term in each.items()]).sum()


def _forward_and_backward(strategy: Strategy, compute: ComputeTerms, batches: list[Batch]) -> Tensor:
    divisor = strategy.loss_scale / _LOSS_SCALE if strategy.loss_scale else 1
    totals = {name: total * divisor for name, total in _total_weights(batches).items()}
    # Every rank runs the same rows, so DDP need not reduce the gradients.
    shares = [
        strategy.accumulate(compute, each, totals, strategy.in_lockstep and each is batches[-1]) for each in batches
    ]
    return torch.stack(shares).sum() * divisor


def _take_gradient(strategy: Strategy) -> Tensor | None:
    """Returns a sample of the gradient, and clears it."""
    trained = sum(whole_shape(each).numel() for each in strategy.model.parameters() if each.requires_grad)
    stride = trained // _GRADIENT_SAMPLE | 1  # Odd, so that it does not follow one column of a matrix.
    samples = [each.reshape(-1)[::stride].to("cpu", torch.float64) for each in strategy.gradients() if each is not None]
    sample = torch.cat(samples) if samples else None
    strategy.zero_grad()
    return sample


def _at_real_tokens(hidden: list[Tensor], batches: list[Batch]) -> Tensor | None:
    masks = [batch.inputs["attention_mask"] for batch in batches if "attention_mask" in batch.inputs]
    if not hidden or [each.shape[:2] for each in hidden] != [mask.shape for mask in masks]:
        return None
    if any(not batch.row_tokens.all() for batch in batches):
        return None  # A batch has a row of weight zero that others need not have.
    return torch.cat([states[mask != 0] for states, mask in zip(hidden, masks, strict=True)])


@contextmanager
def _recording_last_layer(model: nn.Module, outputs: list[Tensor]) -> Iterator[None]:
    def record(layer: nn.Module, args: Any, output: Any) -> None:
        states = output[0] if isinstance(output, tuple) else output
        if isinstance(states, Tensor):
            outputs.append(states.detach().to("cpu", torch.float32, copy=True))

    with ExitStack() as stack:
        for layer in stacked_layers(model)[-1:]:
            stack.enter_context(layer.register_forward_hook(record))
        yield


@contextmanager
def _adding_noise(model: nn.Module, size: float) -> Iterator[None]:
    generator = torch.Generator().manual_seed(0)

    def add(layer: nn.Module, args: Any) -> Any:
        if not args or not isinstance(args[0], Tensor) or not args[0].is_floating_point():
            return None
        factor = 1 + size * torch.randn(args[0].shape, generator=generator)
        return ((args[0] * factor.to(args[0].device)).to(args[0].dtype), *args[1:])

    with ExitStack() as stack:
        for layers in stacks(model):
            stack.enter_context(layers[0].register_forward_pre_hook(add))
        yield


@contextmanager
def _checkpointing(model: nn.Module) -> Iterator[None]:
    """transformers checkpoints only in training mode, and a long row may not fit without it."""
    layers = [layer for layer in stacked_layers(model) if "forward" not in vars(layer)]
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    # A layer that runs twice would add to its cache twice, and not every model takes use_cache as an argument.
    configs = [module.config for module in model.modules() if isinstance(module, PreTrainedModel)]
    caching = [config for config in configs if getattr(config, "use_cache", False)]
    for config in caching:
        config.use_cache = False
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward
        for config in caching:
            config.use_cache = True
