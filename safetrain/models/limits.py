"""What a model can be given without overrunning a table."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Bound:
    """A value must be below `limit`; a length may equal it. `table` is the one that sets it, of `size` rows."""

    limit: int
    table: str | None = None
    size: int | None = None


@dataclass(frozen=True)
class Limits:
    """`values` has a bound for each integer input that indexes a table. A length is None if nothing bounds it."""

    values: Mapping[str, Bound]
    length: Bound | None
    target_length: Bound | None
    context_length: int | None
    pad_token_id: int | None
    padding_takes_positions: bool = True

    @property
    def max_length(self) -> int | None:
        return self.length.limit if self.length else None

    @property
    def max_target_length(self) -> int | None:
        return self.target_length.limit if self.target_length else None
