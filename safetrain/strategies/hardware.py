"""Which device and precision a rank uses."""

import os
from dataclasses import dataclass

import torch

from safetrain.config.schema import Config
from safetrain.findings import usage_error
from safetrain.findings.text import counted
from safetrain.ranks.world import World


@dataclass(frozen=True)
class Hardware:
    world: World
    device: torch.device
    precision: str

    @property
    def default_token_budget(self) -> int:
        return 16384 if self.device.type == "cuda" else 4096


def choose_hardware(config: Config, world: World) -> Hardware:
    device = _device(config.device, world)
    has_bf16 = device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
    precision: str = config.train.precision
    if precision == "auto":
        precision = "bf16" if device.type == "cuda" and has_bf16 else "fp32"
    elif precision == "bf16" and not has_bf16:
        raise usage_error(f"{torch.cuda.get_device_name(device)} has no bf16", "train.precision=fp16")
    elif precision == "fp16" and device.type == "cpu":
        raise usage_error("fp16 needs a GPU", "train.precision=bf16")
    if config.train.deterministic:
        # cuBLAS reads this once, when it starts.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    return Hardware(world, device, precision)


def _device(asked: str, world: World) -> torch.device:
    if asked == "cuda" or (asked == "auto" and torch.cuda.is_available()):
        if (gpus := torch.cuda.device_count()) == 0:
            raise usage_error(
                "device=cuda, and torch sees no GPU", "device=cpu, or check the driver and the torch build"
            )
        if world.local_size > gpus:
            message = f"this machine has {counted(world.local_size, 'rank')} and {counted(gpus, 'GPU')}"
            raise usage_error(message, "start one rank for each GPU, or set device=cpu")
        torch.cuda.set_device(world.local_rank)
        return torch.device("cuda", world.local_rank)
    usable = torch.backends.mps.is_available() and not world.launched
    if asked == "mps" and not usable:
        raise usage_error("device=mps needs Apple's GPU and a single process", "device=cpu")
    return torch.device("mps" if usable and asked != "cpu" else "cpu")
