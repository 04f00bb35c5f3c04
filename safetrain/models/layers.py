"""Finding the repeated layers of a model."""

from collections.abc import Iterator

from torch import nn


def stacks(module: nn.Module) -> Iterator[list[nn.Module]]:
    """The outermost lists of layers that have parts of their own."""
    layers = [each for each in module.children() if not isinstance(each, nn.ModuleList) and any(each.children())]
    own = layers if isinstance(module, nn.ModuleList) else []
    if own:
        yield own
    for child in module.children():
        if child not in own:
            yield from stacks(child)


def stacked_layers(model: nn.Module) -> list[nn.Module]:
    return [layer for stack in stacks(model) for layer in stack]


def largest_layer(model: nn.Module) -> int:
    """Returns its number of parameters."""
    return max((sum(each.numel() for each in layer.parameters()) for layer in stacked_layers(model)), default=0)


def is_causal(model: nn.Module) -> bool:
    """Whether its attention says that a token sees only those before it."""
    flags = [module.is_causal for module in model.modules() if hasattr(module, "is_causal")]
    # A config can make a decoder bidirectional, and its modules do not say so.
    configs = [module.config for module in model.modules() if hasattr(module, "config")]
    return bool(flags) and all(flags) and all(getattr(config, "is_causal", None) is not False for config in configs)
