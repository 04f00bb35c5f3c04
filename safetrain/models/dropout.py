"""Finding a model's dropout. Many layers keep their rate as a number, and have no dropout module."""

from collections.abc import Iterator

from torch import nn


def uses_dropout(model: nn.Module) -> bool:
    return any(getattr(module, name) for module, name in _rates(model))


def switch_dropout_off(model: nn.Module) -> None:
    """The config stays as it is."""
    for module, name in list(_rates(model)):
        setattr(module, name, 0.0)


def _rates(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    for module in model.modules():
        for name, value in vars(module).items():
            is_rate = "drop" in name or "jitter" in name or (name == "p" and "Dropout" in type(module).__name__)
            if is_rate and isinstance(value, float):
                yield module, name
