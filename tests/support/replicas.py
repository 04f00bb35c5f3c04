"""Two pretend devices on the CPU, under torch's real `replicate` and `parallel_apply`.

Only what moves tensors between GPUs is substituted. This cannot show a tensor on the wrong device.
"""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

import torch

from safetrain.strategies import hardware

CPU = torch.device("cpu")


def pretend_two_devices(patch):
    replicate, apply, scatter_gather = (
        sys.modules[f"torch.nn.parallel.{name}"] for name in ("replicate", "parallel_apply", "scatter_gather")
    )
    accelerator = SimpleNamespace(
        current_stream=lambda _: nullcontext(),
        device_index=lambda _: nullcontext(),
        current_accelerator=lambda: CPU,
        is_available=lambda: True,
    )

    class TorchWithAccelerator:
        def __getattr__(self, name):
            return accelerator if name == "accelerator" else getattr(torch, name)

    def broadcast(tensors, devices, detach=False):
        return [[(each.detach() if detach else each).clone() for each in tensors] for _ in devices]

    def gather(device, dim, *tensors):
        return torch.cat([torch.atleast_1d(each) for each in tensors], dim)

    patch.setattr(apply, "torch", TorchWithAccelerator())
    patch.setattr(replicate, "_broadcast_coalesced_reshape", broadcast)
    patch.setattr(scatter_gather.Scatter, "apply", lambda devices, _, dim, tensor: tensor.chunk(len(devices), dim))
    patch.setattr(scatter_gather.Gather, "apply", gather)
    patch.setattr(hardware, "all_devices", lambda _: (CPU, CPU))


def on_two_devices(wrapper):
    wrapper.device_ids, wrapper.output_device, wrapper.src_device_obj, wrapper.dim = [0, 1], 0, CPU, 0
    wrapper.module.cpu()
    return wrapper
