"""Putting the fast paths into transformers' registries, for one command and no longer."""

from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from safetrain.training.fast_paths import masks, packing


@contextmanager
def sdpa_wrapped() -> Iterator[None]:
    """Wraps `sdpa` under its own name, since models choose their masks by it and an export would record another.

    The wrappers pass on every call that is not made through `FastPaths.bind`.
    """
    with _wrapped(ALL_ATTENTION_FUNCTIONS, packing.attend), _wrapped(ALL_MASK_ATTENTION_FUNCTIONS, masks.build):
        yield


@contextmanager
def _wrapped(registry: MutableMapping[str, Any], wrapper: Callable[..., Any]) -> Iterator[None]:
    original = registry["sdpa"]
    registry["sdpa"] = partial(wrapper, original)
    try:
        yield
    finally:
        del registry["sdpa"]
        if registry["sdpa"] is not original:  # The user had overridden it too.
            registry["sdpa"] = original
