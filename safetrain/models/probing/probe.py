"""Learning a model's limits by experiment on its weightless copy. No model is known by name."""

import copy
from collections.abc import Callable, Iterable
from functools import cache

import torch
from torch import Tensor

from safetrain.models.limits import Bound, Limits
from safetrain.models.probing.model_copy import Pass
from safetrain.models.probing.prober import SHORT, Prober
from safetrain.models.probing.watch import OverrunError

# Larger than any table, and exact in float32.
_HUGE = 1 << 24
# Limits that no table suggests are looked for just past the trained context and at twice it. Longer rows than
# _LONGEST_TRY cost too much to try blindly, and models that were made for them have no such limits.
_USUAL_TRY = 1024
_LONGEST_TRY = 8193

LENGTH = "length"
TARGET_LENGTH = "target length"


class CannotProbeError(Exception):
    pass


def find_limits(prober: Prober, inputs: Iterable[str], context_length: int | None) -> Limits:
    """The limits on lengths, and on the values of the named integer inputs."""
    error = prober.run(prober.inputs()).error
    if error:
        raise CannotProbeError from error
    names = dict.fromkeys(["input_ids", "labels", *(name for name in inputs if not name.endswith("mask"))])
    if prober.head.targets in ("scores", "span"):
        del names["labels"]
    values = {name: bound for name in names if (bound := _value_bound(prober, name))}
    around_context = (context_length + 1, 2 * context_length) if context_length else ()
    tries = sorted({_USUAL_TRY, *(n for n in around_context if SHORT < n <= _LONGEST_TRY)})
    length = length_bound(lambda n: _try(prober, LENGTH, n), tries)
    has_targets = prober.config.is_encoder_decoder and prober.head.is_lm_head
    target_length = length_bound(lambda n: _try(prober, TARGET_LENGTH, n), tries) if has_targets else None
    pad = getattr(prober.config, "pad_token_id", None)
    padding_is_free = length is not None and pad is not None and _runs_padded(prober, length.limit, pad)
    return Limits(values, length, target_length, context_length, pad, not padding_is_free)


def stated_limits(prober: Prober, context_length: int | None) -> Limits:
    """The config's own sizes, for a model that cannot be probed."""
    config = prober.config.get_text_config()
    words = getattr(config, "vocab_size", None)
    sizes = {
        "input_ids": words,
        "token_type_ids": getattr(config, "type_vocab_size", None),
        "labels": words
        if prober.head.is_lm_head
        else prober.head.targets in ("class", "tags") and prober.config.num_labels,
    }
    values = {name: Bound(size, size=size) for name, size in sizes.items() if size}
    return Limits(values, None, None, context_length, getattr(prober.config, "pad_token_id", None))


def growing_setting(prober: Prober, what: str, bound: Bound, needed: int) -> tuple[str, int] | None:
    """The config field and value that raise a bound to `needed`, proved on a weightless copy that is built with
    them."""
    if prober.construct is None:
        return None
    fields = prober.config.to_dict()
    candidates = [key for key, value in fields.items() if type(value) is int and value in (bound.size, bound.limit)]
    # Likely names first, since each try builds a model. A width of 512 may well sit beside 512 positions.
    for key in sorted(candidates, key=lambda key: not any(word in key for word in ("position", "vocab", "len"))):
        config = copy.deepcopy(prober.config)
        value = fields[key] + needed - bound.limit
        try:
            setattr(config, key, value)
            grown = Prober.from_config(config, prober.head, prober.construct)
        except Exception:  # The wrong field, which the model does not accept at that size.
            continue
        if _try(grown, what, needed if what in (LENGTH, TARGET_LENGTH) else needed - 1).error is None:
            return key, value
    return None


def _try(prober: Prober, what: str, amount: int) -> Pass:
    """Run a row of that length, or a short row in which the input `what` holds that value."""
    if what == LENGTH:
        return prober.run(prober.inputs(length=amount))
    if what == TARGET_LENGTH:
        return prober.run(prober.inputs(target_length=amount))
    inputs = prober.inputs()
    column: Tensor = inputs.get(what, torch.zeros(1, SHORT, dtype=torch.int64)).clone()
    column.view(-1)[min(1, column.numel() - 1)] = amount
    return prober.run({**inputs, what: column})


def _value_bound(prober: Prober, name: str) -> Bound | None:
    overrun = _try(prober, name, _HUGE).error
    if not isinstance(overrun, OverrunError):
        return None
    # The index may be the value plus an offset, and a smaller table may lie behind the one that was hit first.
    guess = overrun.lookup.size - (overrun.lookup.highest - _HUGE)
    limit = largest(lambda value: _try(prober, name, value).error is None, 0, _HUGE, [guess - 1]) + 1
    # The lookup that fails first may be in a nameless scratch tensor as long as the real table.
    beyond = _try(prober, name, limit).error
    failed = (beyond if isinstance(beyond, OverrunError) else overrun).lookup
    full = (seen for seen in _try(prober, name, limit - 1).lookups if seen.highest + 1 == seen.size == failed.size)
    return Bound(limit, failed.table or next((seen.table for seen in full if seen.table), None), failed.size)


def length_bound(run: Callable[[int], Pass], tries: list[int], short: int = SHORT) -> Bound | None:
    """Tables whose index grows with the length suggest a limit; runs at L and L + 1 decide it.

    The suggestion alone would invent limits for relative buckets, and miss those that come from a slice.
    """
    run = cache(run)

    def growing(length: int, step: int) -> list[Bound]:
        return [
            Bound(length + before.size - 1 - before.highest, before.table, before.size)
            for before, after in zip(run(length).lookups, run(length + step).lookups, strict=False)
            if (after.table, after.size, after.highest) == (before.table, before.size, before.highest + step)
        ]

    def first_failing(lengths: Iterable[int]) -> int | None:
        return next((n for n in lengths if run(n).error), None)

    suggested = growing(short, 1)
    failing = first_failing([*sorted(bound.limit + 1 for bound in suggested), *tries])
    if failing is None and not suggested:
        # A model that pads rows to a window shows no growth at short lengths.
        suggested = [bound for bound in growing(_USUAL_TRY, _USUAL_TRY) if bound.table]
        failing = first_failing(sorted(bound.limit + 1 for bound in suggested))
    if failing is None:
        return None
    limit = largest(lambda n: run(n).error is None, short, failing, [failing - 1])
    return next((bound for bound in suggested if bound.limit == limit and bound.table), Bound(limit))


def largest(runs: Callable[[int], bool], good: int, bad: int, guesses: list[int]) -> int:
    """Bisection between a value that runs and one that does not, trying each guess and its successor first."""
    pending = [value for guess in guesses for value in (guess, guess + 1)]
    while bad - good > 1:
        pending = [value for value in pending if good < value < bad]
        value = pending[0] if pending else (good + bad) // 2
        good, bad = (value, bad) if runs(value) else (good, value)
    return good


def _runs_padded(prober: Prober, limit: int, pad: int) -> bool:
    inputs = prober.inputs(length=limit + 1)
    inputs["input_ids"][0, -1] = pad
    inputs["attention_mask"][0, -1] = 0
    return prober.run(inputs).error is None
