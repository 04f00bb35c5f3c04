"""Setting up accelerate, and confirming that it runs what was asked for."""

from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.state import AcceleratorState, GradientState

from safetrain.findings import refusal
from safetrain.strategies.hardware import Hardware


def new_accelerator(hardware: Hardware) -> Accelerator:
    """The process group must be open already, if there is to be one."""
    _forget_earlier_state()
    accelerator = Accelerator(
        # Without this, ranks on the CPU each see one process and train unsynchronised, with no warning.
        cpu=hardware.device.type == "cpu",
        mixed_precision="no" if hardware.precision == "fp32" else hardware.precision,
        kwargs_handlers=[
            DistributedDataParallelKwargs(
                # Which parameters a step uses can change from step to step, as with LayerDrop or routed experts.
                find_unused_parameters=True,
                # Each rank keeps the statistics of its own batches, until it scores.
                broadcast_buffers=False,
                gradient_as_bucket_view=True,
            )
        ],
    )
    accelerator.gradient_accumulation_steps = (
        1  # The environment can override the argument; the step weights its own loss.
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
