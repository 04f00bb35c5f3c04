"""Setting up accelerate, and confirming that it runs what was asked for."""

from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import patch_environment

from safetrain.findings import refusal
from safetrain.strategies.hardware import Hardware


def new_accelerator(hardware: Hardware) -> Accelerator:
    """The process group must be open already, if there is to be one."""
    _forget_earlier_state()
    ddp_settings = DistributedDataParallelKwargs(
        # Which parameters a step uses can change from step to step, as with LayerDrop or routed experts.
        find_unused_parameters=True,
        # Each rank keeps the statistics of its own batches, until it scores.
        broadcast_buffers=False,
        gradient_as_bucket_view=True,
    )
    # accelerate takes the local rank for the GPU's index, which it is not where Slurm shows each task one GPU.
    place = {"LOCAL_RANK": hardware.device_index} if hardware.world.launched else {}
    with patch_environment(**place):
        accelerator = Accelerator(
            # Without this, ranks on the CPU each see one process and train unsynchronised, with no warning.
            cpu=hardware.device.type == "cpu",
            # Autocast and the loss scale are the same for DDP and FSDP, so they are applied outside the wrapper.
            mixed_precision="no",
            kwargs_handlers=[ddp_settings],
        )
    running = (accelerator.num_processes, accelerator.device.type)
    if running != (hardware.world.size, hardware.device.type):
        message = (
            f"accelerate runs {running[0]} rank(s) on {running[1]}, not {hardware.world.size} on {hardware.device.type}"
        )
        raise refusal("engine-config-conflict", message, "unset the ACCELERATE_* environment variables")
    return accelerator


def _forget_earlier_state() -> None:
    # accelerate keeps device and precision in process-wide singletons and refuses to change them. It has no public
    # way to reset them, and a process may do several runs.
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
