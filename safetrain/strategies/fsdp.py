"""FSDP2: weights, gradients and optimizer state are sharded, and each layer is gathered only while it runs."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, distribute_tensor

from safetrain.config.schema import Config
from safetrain.models.hub import HfModel
from safetrain.models.layers import stacked_layers
from safetrain.strategies.base import (
    ComputeTerms,
    Engine,
    MakeOptimizer,
    Totals,
    clip,
    norm_of,
    set_lr,
    share_of_loss,
)
from safetrain.strategies.hardware import Hardware
from safetrain.tasks.batch import Batch

# torch.amp.GradScaler's own settings. It is not used here because it looks for overflow in each rank's shards, with a
# collective for each, and the norm has already told every rank.
_FIRST_SCALE, _STEPS_TO_GROW = 2.0**16, 2000


class Fsdp(Engine):
    """accelerate ignores its FSDP plugin on the CPU, so torch is called directly."""

    shards_state = in_lockstep = True

    def __init__(self, model: HfModel, make_optimizer: MakeOptimizer, hardware: Hardware, config: Config) -> None:
        super().__init__(model, make_optimizer, hardware, config)
        options: dict[str, Any] = {"mesh": init_device_mesh(hardware.device.type, (hardware.world.size,))}
        if hardware.device.type == "cuda" and hardware.half_dtype:
            # Halves what is gathered. The CPU's autocast cannot mix half-precision norm weights with fp32 inputs.
            options["mp_policy"] = MixedPrecisionPolicy(hardware.half_dtype, torch.float32, cast_forward_inputs=False)
        if config.strategy.offload:
            options["offload_policy"] = CPUOffloadPolicy(pin_memory=hardware.device.type == "cuda")
        # Each call moves one layer to the device and keeps this rank's part of it.
        for layer in _own_layers(model):
            layer.register_forward_hook(lambda module, inputs, output: _without_views(output))
            fully_shard(layer, **options)
        fully_shard(model, **options)
        if model.can_generate():
            register_fsdp_forward_method(model, "generate")
        self.optimizer = make_optimizer(model.parameters())
        self._scale, self._good_steps = _FIRST_SCALE if hardware.precision == "fp16" else 1.0, 0

    def accumulate(self, compute: ComputeTerms, batch: Batch, totals: Totals, last: bool) -> Tensor:
        with self.autocast():
            loss = share_of_loss(compute(self.model, self.placed(batch)), totals)
        # Gradients are reduced after every micro-batch, since putting that off would hold them whole. FSDP averages.
        (loss * (self.hardware.world.size * self._scale)).backward()
        return loss.detach()

    def update(self, lr: float) -> float:
        shards = [_local(parameter.grad) for parameter in self.model.parameters() if parameter.grad is not None]
        own = norm_of([shard for shard in shards if shard.numel()])
        norm = math.sqrt(self.total(own.double() ** 2)) / self._scale
        if math.isfinite(norm):
            clip(shards, norm, self.config.train.max_grad_norm, self._scale)
            set_lr(self.optimizer, lr)
            self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=True)
        if self.loss_scale is not None:
            self._good_steps = (self._good_steps + 1) % _STEPS_TO_GROW if math.isfinite(norm) else 0
            self._scale *= 0.5 if not math.isfinite(norm) else 2 if self._good_steps == 0 else 1
        return norm

    @property
    def loss_scale(self) -> float | None:
        return self._scale if self.hardware.precision == "fp16" else None

    @property
    def scaler_state(self) -> dict[str, float]:
        return {} if self.loss_scale is None else {"scale": self._scale, "good_steps": self._good_steps}

    def restore_scaler(self, state: Mapping[str, float]) -> None:
        self._scale, self._good_steps = state["scale"], int(state["good_steps"])

    def part_of(self, whole: Tensor, parameter: Any) -> Tensor:
        shard = distribute_tensor(whole.clone(), parameter.device_mesh, parameter.placements, src_data_rank=None)
        return shard.to(parameter.device)

    def own_state(self, frozen_too: bool) -> dict[str, Tensor]:
        self.model.reshard()  # An evaluation leaves the root's weights gathered, in the type that it computed in.
        return super().own_state(frozen_too)

    def optimizer_state(self) -> Iterator[tuple[str, Tensor]]:
        self.model.reshard()
        return super().optimizer_state()

    def restore_optimizer(self, state: Iterable[tuple[str, Tensor]], idle_step: Callable[[], None]) -> None:
        self.model.reshard()
        super().restore_optimizer(state, idle_step)

    def whole(self, part: Tensor) -> Tensor:
        return part.to(self.hardware.device).full_tensor() if isinstance(part, DTensor) else part  # type: ignore[attr-defined]


def _without_views(output: Any) -> Any:
    """FSDP hangs its backward hook on a layer's output, and an in-place operation on a view would drop it."""
    if type(output) is tuple:
        return tuple(map(_without_views, output))
    return output.clone() if isinstance(output, Tensor) and output.requires_grad and output._is_view() else output


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _own_layers(model: nn.Module) -> list[nn.Module]:
    """The layers of each stack, less any that shares a weight with the outside: tied weights must be in one group."""

    def uses(module: nn.Module) -> Counter[int]:
        return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))

    everywhere = uses(model)
    return [layer for layer in stacked_layers(model) if all(everywhere[key] == n for key, n in uses(layer).items())]
