"""Leaving people's collators and data sets as they were."""

import copy
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_PARTS = ("dataset", "data_collator", "collator", "collate_fn")


@contextmanager
def state_kept(*holders: Any) -> Iterator[None]:
    """Collators and data sets keep generators and counters of their own, which a check must not advance."""
    states: list[tuple[dict[str, Any], dict[str, Any]]] = []
    generators: list[tuple[Any, Any]] = []
    pending = list(holders)
    seen = set()
    while pending:
        holder = pending.pop()
        if id(holder) in seen:
            continue
        seen.add(id(holder))
        state = _generator_state(holder)
        if state is not None:
            generators.append((holder, state))
        elif isinstance(attributes := getattr(holder, "__dict__", None), dict) and not isinstance(
            holder, torch.nn.Module
        ):
            states.append((attributes, dict(attributes)))
            pending += [
                each for name, each in attributes.items() if _generator_state(each) is not None or name in _PARTS
            ]
        pending += [
            getattr(holder, "__self__", None),
            *(cell.cell_contents for cell in getattr(holder, "__closure__", None) or () if _holds_generator(cell)),
        ]
    try:
        yield
    finally:
        for attributes, before in states:
            attributes.clear()
            attributes.update(before)
        for generator, state in generators:
            _restore(generator, state)


def _holds_generator(cell: Any) -> bool:
    try:
        return _generator_state(cell.cell_contents) is not None
    except ValueError:  # A variable that is not set yet.
        return False


def _generator_state(value: Any) -> Any:
    if isinstance(value, torch.Generator | np.random.RandomState):
        return value.get_state()
    if isinstance(value, np.random.Generator):
        return copy.deepcopy(value.bit_generator.state)
    return value.getstate() if type(value) is random.Random else None


def _restore(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)
