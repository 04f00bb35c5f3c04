"""The settings that a strategy needs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class StrategyOptions:
    """`deepspeed` is the user's own DeepSpeed config, without its "auto" values."""

    name: str
    offload: bool
    max_grad_norm: float
    deepspeed: Mapping[str, Any]
    hybrid: bool = False
    # Otherwise there is no optimizer, and no gradient to exchange.
    trains: bool = True
    # Whether lookups may have sparse gradients, which a user's own hooks would not expect.
    sparse_lookups: bool = False

    @property
    def zero_stage(self) -> int:
        return int(self.name.removeprefix("zero"))
