"""What a model can be given without overrunning a table."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# Tokenizers that know of no limit report an enormous one.
_NO_TOKENIZER_LIMIT = 10**8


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


def stated_context(config: Any, tokenizer: Any = None) -> int | None:
    """The length that a model was made for, as its config or else its tokenizer states it."""
    keys = ("max_position_embeddings", "n_positions", "max_seq_len", "max_encoder_position_embeddings")
    stated = [getattr(each, key, None) for each in (config, getattr(config, "text_config", None)) for key in keys]
    stated.append(getattr(tokenizer, "model_max_length", None))
    return next((int(n) for n in stated if isinstance(n, int) and 0 < n < _NO_TOKENIZER_LIMIT), None)
