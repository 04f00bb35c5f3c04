"""Giving a custom class's own tensors the values that its constructor gives them.

from_pretrained builds a model on the meta device. What neither the checkpoint nor `_init_weights` then fills is left as
uninitialised memory: an `nn.Parameter(torch.ones(2))`, a buffer, or the class weights of a loss.
"""

from collections.abc import Callable, Collection

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

# transformers initialises these in every model.
_INITIALISED = (nn.Linear, nn.Embedding)


def restore_constructor_values(model: nn.Module, unfilled: Collection[str], construct: Callable[[], nn.Module]) -> None:
    """`unfilled` names what the checkpoint lacks. `construct` builds the same model without the checkpoint."""
    saved = model.state_dict()
    wanted: dict[str, Tensor] = {
        name: buffer for name, buffer in model.named_buffers() if name in unfilled or name not in saved
    }
    kinds = set()
    for name, parameter in model.named_parameters():
        path, _, attribute = name.rpartition(".")
        owner = model.get_submodule(path)
        if name in unfilled and type(owner) not in _INITIALISED:
            wanted[name] = parameter
            kinds.add((type(owner), attribute))
    if not wanted:
        return

    def drop_unless_wanted(module: nn.Module, attribute: str, parameter: nn.Parameter) -> nn.Parameter:
        """Keeps the second model from taking memory."""
        if parameter.is_meta or (type(module), attribute) in kinds:
            return parameter
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(drop_unless_wanted):  # type: ignore[arg-type]
        constructed = construct()
    values = dict(constructed.named_parameters()) | dict(constructed.named_buffers())
    with torch.no_grad():
        for name, tensor in wanted.items():
            if name in values and not values[name].is_meta:
                tensor.copy_(values[name])
