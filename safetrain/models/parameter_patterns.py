"""Choosing parameters by glob patterns of their names, for `train.freeze` and `train.lr_scale`."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

from safetrain.findings import usage_error
from safetrain.findings.text import listed

# What peft adds to the names that the user knows.
_ADAPTER_PARTS = re.compile(r"^base_model\.model\.|\.(modules_to_save\.default|original_module|base_layer)(?=\.)")


def plain_name(name: str) -> str:
    """A parameter's name as it is without an adapter."""
    return _ADAPTER_PARTS.sub("", name)


def matching(model: nn.Module, patterns: Iterable[str], key: str) -> dict[nn.Parameter, str]:
    """Maps each parameter that matches to its last pattern. A module's name matches all that the module holds.

    A pattern that matches nothing is an error in the setting `key`.
    """
    named = [(plain_name(name), each) for name, each in model.named_parameters(remove_duplicate=False)]
    found = {}
    for pattern in patterns:
        matches = [each for name, each in named if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]
        if not matches:
            modules = dict.fromkeys(".".join(name.split(".")[:-1][:2]) or name for name, _ in named)
            raise usage_error(f"{key} has {pattern}, which matches no parameter", f"names begin {listed(modules, 8)}")
        found.update(dict.fromkeys(matches, pattern))
    return found
