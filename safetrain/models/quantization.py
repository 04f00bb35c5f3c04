"""Frozen linear layers in 4 or 8 bits, as bitsandbytes quantises them.

bitsandbytes' own layers keep their scales outside their parameters, where FSDP cannot shard them. Its 8-bit layer also
quantises the activations on a GPU, so that a row's loss would depend on the other rows of its batch.
"""

import importlib.util
from collections import Counter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from safetrain.findings import usage_error
from safetrain.library_internals import modules_kept_in_fp32
from safetrain.models.calling import bare
from safetrain.models.hub import HfModel
from safetrain.models.mapped import Scratch

_BLOCK = 64
_LARGEST_INT8 = 127
_ADAPTER_PARTS = ("lora_", "modules_to_save", "original_module")


def require_bitsandbytes(kind: str) -> None:
    if kind != "none" and importlib.util.find_spec("bitsandbytes") is None:
        fix = "pip install bitsandbytes (safetrain's quantize extra)"
        raise usage_error(f"model.quantize={kind} needs bitsandbytes, which is not installed", fix)


class QuantizedLinear(nn.Module):
    """`scales` holds fp32 numbers as integers, which no strategy casts to half precision."""

    def __init__(self, layer: Any, kind: str, weight: Tensor, scales: Tensor) -> None:
        super().__init__()
        self.kind = kind
        self.out_features, self.in_features = _matrix(layer).shape
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.scales = nn.Parameter(scales.view(torch.int32), requires_grad=False)
        self.bias = layer.bias

    @classmethod
    def of(cls, layer: Any, kind: str, device: torch.device) -> "QuantizedLinear":
        from bitsandbytes import functional

        matrix = _matrix(layer).detach().to(device).contiguous()
        if kind == "int8":
            weight, scales, _ = functional.int8_vectorwise_quant(matrix.half())
            return cls(layer, kind, weight, scales)
        weight, state = functional.quantize_4bit(matrix.float(), blocksize=_BLOCK, quant_type=kind)
        return cls(layer, kind, weight, state.absmax)

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        scales = self.scales.view(torch.float32)
        if self.kind == "int8":
            return self.weight.to(dtype).mul_(scales[:, None] * (1 / _LARGEST_INT8))
        import bitsandbytes  # noqa: F401  # It registers the operator.

        shape = (self.out_features, self.in_features)
        matrix: Tensor = torch.ops.bitsandbytes.dequantize_4bit(self.weight, scales, _BLOCK, self.kind, shape, dtype)
        return matrix

    def forward(self, inputs: Tensor) -> Tensor:
        kind = inputs.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else inputs.dtype
        output: Tensor = _Product.apply(inputs.to(dtype), self)  # type: ignore[no-untyped-call]
        return output if self.bias is None else output + self.bias.to(dtype)


class EmptyQuantizedLinear(QuantizedLinear):
    """One of the right size, to count memory with. It needs no bitsandbytes."""

    def __init__(self, layer: Any, kind: str) -> None:
        matrix = _matrix(layer)
        count = matrix.numel()
        if kind == "int8":
            weight = torch.empty(matrix.shape, dtype=torch.int8)
            scales = torch.empty(len(matrix))
        else:
            weight = torch.empty(-(-count // 2), 1, dtype=torch.uint8)
            scales = torch.empty(-(-count // _BLOCK))
        super().__init__(layer, kind, weight, scales)

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        return self.weight.new_empty((self.out_features, self.in_features), dtype=dtype)


class _Product(torch.autograd.Function):
    """The backward pass dequantises the weight again, so that it is never kept."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layer: QuantizedLinear) -> Tensor:
        ctx.layer = layer
        return F.linear(inputs, layer.dequantized(inputs.dtype))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0] @ ctx.layer.dequantized(gradients[0].dtype), None


def _matrix(layer: Any) -> Tensor:
    weight: Tensor = layer.weight
    return weight.T if isinstance(layer, Conv1D) else weight


def quantizable(model: HfModel) -> dict[str, Any]:
    """The frozen linear layers by name, but for the vocabulary head and those that the architecture wants in fp32."""
    core = bare(model)
    uses = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    spared = modules_kept_in_fp32(core)
    head = core.get_output_embeddings()
    return {
        name: layer
        for name, layer in model.named_modules()
        if type(layer) in (nn.Linear, Conv1D)
        and layer is not head
        and not layer.weight.requires_grad
        and uses[id(layer.weight)] == 1
        and not any(part in name for part in _ADAPTER_PARTS)
        and not any(f".{part}." in f".{name}." for part in spared)
    }


def quantize(model: HfModel, kind: str, device: torch.device, scratch: Scratch) -> None:
    """Computes on `device`, a layer at a time, and leaves the result on the CPU."""
    for name, layer in quantizable(model).items() if kind != "none" else ():
        quantized = QuantizedLinear.of(layer, kind, device)
        for parameter in (quantized.weight, quantized.scales):
            parameter.data = scratch.mapped(parameter)
        model.set_submodule(name, quantized)


def round_as_quantized(model: HfModel, kind: str, scratch: Scratch) -> None:
    """Gives the base the values that an adapter was trained on. Merging into any others would change the tuning."""
    for layer in quantizable(model).values() if kind != "none" else ():
        matrix = QuantizedLinear.of(layer, kind, torch.device("cpu")).dequantized(torch.float32)
        layer.weight.data = scratch.mapped(matrix.T.contiguous() if isinstance(layer, Conv1D) else matrix)
