"""How many tokens a row may have."""

from dataclasses import dataclass
from typing import Literal

from safetrain.config.schema import DataConfig
from safetrain.findings import Finding
from safetrain.models.limits import Bound, Limits


@dataclass(frozen=True)
class Budget:
    """None where nothing bounds the length."""

    source: int | None = None
    target: int | None = None


def find_budget(data: DataConfig, limits: Limits, has_targets: bool) -> tuple[Budget, list[Finding]]:
    """A setting beyond the limit is an error; the budget then keeps to the limit, so that checking can go on."""
    findings = too_long("data.max_length", data.max_length, limits.length, limits)
    source = _length(data.max_length, limits.length, limits)
    target = None
    if has_targets:
        findings += too_long("data.max_target_length", data.max_target_length, limits.target_length, limits)
        target = _length(data.max_target_length, limits.target_length, limits)
    return Budget(source, target), findings


def too_long(key: str, asked: int | Literal["auto"], bound: Bound | None, limits: Limits) -> list[Finding]:
    if asked == "auto" or bound is None or asked <= bound.limit:
        return []
    message = f"{key} is {asked}, and this model has positions for {bound.limit} tokens"
    return [Finding("sequence-too-long", "error", message, f"{key}={bound.limit}", explain_length(bound, limits))]


def explain_length(bound: Bound, limits: Limits) -> str:
    if bound.table is None or bound.size is None:
        return f"the model runs on {bound.limit} tokens and fails on {bound.limit + 1}"
    table = f"{bound.table} has {bound.size} rows"
    first = bound.size - bound.limit
    if not first:
        return table
    follows_pad = limits.pad_token_id == first - 1 and not limits.padding_takes_positions
    return f"{table}, and this model numbers positions from {'pad_token_id + 1 = ' if follows_pad else ''}{first}"


def _length(asked: int | Literal["auto"], bound: Bound | None, limits: Limits) -> int | None:
    lengths = (limits.context_length if asked == "auto" else asked, bound.limit if bound else None)
    return min((length for length in lengths if length is not None), default=None)
