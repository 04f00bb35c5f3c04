"""Which device and precision a rank uses."""

import os
from dataclasses import dataclass
from pathlib import Path

import torch

from safetrain.config.schema import Config
from safetrain.distributed.world import World
from safetrain.findings import Finding, refusal, usage_error
from safetrain.findings.text import counted, describe_error

_DEVICE_FILES = Path("/dev")


@dataclass(frozen=True)
class Hardware:
    world: World
    device: torch.device
    precision: str
    # The devices that this process computes on: several only under `strategy=dp`.
    replicas: tuple[torch.device, ...]

    @property
    def half_dtype(self) -> torch.dtype | None:
        return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.precision)

    @property
    def device_count(self) -> int:
        """The devices of the whole job."""
        return self.world.size * len(self.replicas)

    @property
    def device_index(self) -> int:
        """What DeepSpeed expects in LOCAL_RANK."""
        return self.device.index if self.device.type == "cuda" else self.world.local_rank

    @property
    def default_token_budget(self) -> int:
        return 16384 if self.device.type == "cuda" else 4096

    @property
    def call_cost(self) -> int:
        """What one more forward and backward pass costs whatever its size, in tokens. A GPU idles in a small one."""
        return {"cuda": 8192, "mps": 2048}.get(self.device.type, 128)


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
    _check_accelerate_launch(precision)
    if config.train.deterministic:
        # cuBLAS reads this once, when it starts.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    return Hardware(world, device, precision, all_devices(device) if config.strategy.name == "dp" else (device,))


def all_devices(first: torch.device) -> tuple[torch.device, ...]:
    return (
        tuple(torch.device("cuda", i) for i in range(torch.cuda.device_count())) if first.type == "cuda" else (first,)
    )


def _check_accelerate_launch(precision: str) -> None:
    """`accelerate launch` passes its flags on in the environment, where they would be ignored or win unnoticed."""
    asked = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if asked not in ("no", precision):
        message = f"accelerate was launched with {asked}, and this run has train.precision={precision}"
        raise refusal("engine-config-conflict", message, f"train.precision={asked}, or launch without mixed precision")
    for flag, strategy in (("FSDP", "fsdp"), ("DEEPSPEED", "zero2")):
        if os.environ.get(f"ACCELERATE_USE_{flag}", "").lower() == "true":
            fix = f"launch without --use_{flag.lower()}, and set strategy={strategy}"
            raise refusal("engine-config-conflict", "accelerate was launched with a strategy of its own", fix)


def _device(asked: str, world: World) -> torch.device:
    if asked == "auto" and os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true":
        asked = "cpu"
    # The driver's own library counts GPUs that torch cannot start, as when the driver is too old for it.
    if asked == "cuda" or (asked == "auto" and torch.cuda.device_count()):
        return _cuda_device(world)
    usable = torch.backends.mps.is_available() and not world.launched
    if asked == "mps" and not usable:
        raise usage_error("device=mps needs Apple's GPU and a single process", "device=cpu")
    return torch.device("mps" if usable and asked != "cpu" else "cpu")


def _cuda_device(world: World) -> torch.device:
    gpus = torch.cuda.device_count()
    if not gpus:
        raise usage_error("device=cuda, and torch sees no GPU", "device=cpu, or check the driver and the torch build")
    try:
        torch.cuda.init()
    except RuntimeError as error:
        message = f"this machine has {counted(gpus, 'GPU')}, and torch cannot start CUDA: {describe_error(error)}"
        fix = f"update the driver to one for CUDA {torch.version.cuda}, install a torch built for it, or set device=cpu"
        raise usage_error(message, fix) from None
    # With --gpus-per-task, Slurm shows each task its own GPU alone.
    has_own_gpu = world.is_slurm_task and gpus == 1
    if world.local_size > gpus and not has_own_gpu:
        message = f"this machine has {counted(world.local_size, 'rank')} and {counted(gpus, 'GPU')}"
        raise usage_error(message, "start one rank for each GPU, or set device=cpu")
    device = torch.device("cuda", 0 if has_own_gpu else world.local_rank)
    torch.cuda.set_device(device)
    return device


def unused_gpus(asked: str, hardware: Hardware) -> list[Finding]:
    """Warns of GPUs that stay idle although nobody asked for that."""
    world = hardware.world
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or "ACCELERATE_USE_CPU" in os.environ
    if asked == "auto" and hardware.device.type == "cpu" and not is_hidden and any(_DEVICE_FILES.glob("nvidia[0-9]*")):
        message = f"this machine has an NVIDIA GPU that torch {torch.__version__} does not see, so the run uses the CPU"
        return [Finding("gpus-unused", "warning", message, "device=cpu, or check the driver and the torch build")]
    gpus = torch.cuda.device_count() if hardware.device.type == "cuda" else 0
    if world.is_slurm_task and world.local_size < gpus:
        message = f"srun started {counted(world.local_size, 'task')} on a node with {gpus} GPUs, and each uses one"
        return [Finding("gpus-unused", "warning", message, f"give srun --ntasks-per-node {gpus}")]
    return []
