"""The rows of one split, in Arrow, each with its place in the user's file."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from safetrain.data.cache import Build, Cache, cache_key
from safetrain.data.columns import Role
from safetrain.data.source import Source
from safetrain.findings import Example

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

ORIGIN = ("file", "row", "line")
# A record's place is one integer: its file's number, and below that its row's.
_ROW_BITS = 40


@dataclass(frozen=True, eq=False)
class Rows:
    """A view: `kept` holds the ascending positions in `batches` that belong to it, so selecting copies nothing.

    `key` identifies the contents, and is what derived rows are cached under.
    """

    split: str
    source: Source
    roles: Mapping[str, Role]
    key: str
    batches: list[pa.RecordBatch]
    kept: Ints

    def __len__(self) -> int:
        return len(self.kept)

    @property
    def columns(self) -> list[str]:
        return list(self.batches[0].schema.names) if self.batches else []

    @cached_property
    def _starts(self) -> Ints:
        return np.cumsum([0, *(batch.num_rows for batch in self.batches)], dtype=np.int64)

    def select(self, mask: Mask, split: str | None = None) -> "Rows":
        kept = self.kept[mask]
        key = self.key if len(kept) == len(self) else cache_key(self.key, xxhash.xxh3_128_hexdigest(kept.tobytes()))
        return replace(self, split=split or self.split, key=key, kept=kept)

    def chunks(self, *columns: str) -> Iterator[pa.RecordBatch]:
        """The rows in order, a batch at a time; only the given columns, if any are given."""
        bounds = np.searchsorted(self.kept, self._starts)
        for index, batch in enumerate(self.batches):
            inside = self.kept[bounds[index] : bounds[index + 1]] - self._starts[index]
            if len(inside):
                part = batch.select(list(columns)) if columns else batch
                yield part if len(inside) == batch.num_rows else part.take(inside)

    def column(self, name: str) -> pa.ChunkedArray:
        return pa.chunked_array([chunk[name] for chunk in self.chunks(name)], self.batches[0].schema.field(name).type)

    def measure(self, name: str, function: Callable[[pa.Array], pa.Array]) -> NDArray[Any]:
        """One value a row. Unlike `column`, this never holds a copy of a large column."""
        parts = [function(batch[name]).to_numpy(zero_copy_only=False) for batch in self.batches]
        return np.concatenate(parts)[self.kept] if parts else np.zeros(0, np.int64)

    def lengths(self, name: str) -> Ints:
        return self.measure(name, lambda array: pc.list_value_length(array).fill_null(0))

    def record(self, index: int, columns: list[str]) -> dict[str, Any]:
        """One row's cells, with lists of numbers as numpy arrays."""
        position = int(self.kept[index])
        number = int(np.searchsorted(self._starts, position, side="right")) - 1
        batch = self.batches[number]
        inside = position - int(self._starts[number])
        cells = {name: batch[name][inside] for name in columns}
        return {name: _plain(cell) for name, cell in cells.items()}

    @cached_property
    def places(self) -> Ints:
        """For each row, the record that it came from. They ascend, and the windows of one record share one."""
        files, rows = (self.measure(name, lambda array: array) for name in ("file", "row"))
        return np.asarray(place_of(files, rows))

    def with_column(self, name: str, compute: Callable[[pa.RecordBatch], pa.Array]) -> "Rows":
        """Add or replace a small column, in memory."""
        others = [column for column in self.columns if column != name]
        return replace(
            self, batches=[batch.select(others).append_column(name, compute(batch)) for batch in self.batches]
        )

    def keyed(self, *parts: object) -> "Rows":
        """The same rows under a key that also covers `parts`, which a column that was added depends on."""
        return replace(self, key=cache_key(self.key, parts))

    def derive(self, cache: Cache, parameters: object, encode: Callable[[pa.RecordBatch], pa.RecordBatch]) -> "Rows":
        """New rows, made a chunk at a time.

        `encode` carries the ORIGIN columns; `parameters` covers all that it uses.
        """
        return self.rebuild(cache, parameters, lambda done: map(encode, islice(self.chunks(), done, None)))

    def rebuild(self, cache: Cache, parameters: object, build: Build) -> "Rows":
        """Like `derive`, where the new batches do not follow the chunks."""
        key = cache_key(self.key, parameters)
        return rows_of(self.split, self.source, self.roles, key, cache.batches(key, build))

    def user_column(self, name: str) -> str:
        """What the user calls one of our columns."""
        return " + ".join(self.roles[name].columns) if name in self.roles else name

    def example(self, index: int, column: str | None = None, value: object = None, detail: str = "") -> Example:
        origin = self.record(index, list(ORIGIN))
        text = None if value is None else str(value)
        file = self.source.file_of(origin["file"])
        return Example(self.split, file, origin["line"], origin["row"], column, text, detail)


def place_of(file: Any, row: Any) -> Any:
    return (file << _ROW_BITS) + row


def _plain(cell: pa.Scalar) -> Any:
    is_numbers = isinstance(cell, pa.ListScalar) and cell.is_valid and pa.types.is_primitive(cell.type.value_type)
    return cell.values.to_numpy(zero_copy_only=False) if is_numbers else cell.as_py()


def rows_of(split: str, source: Source, roles: Mapping[str, Role], key: str, batches: list[pa.RecordBatch]) -> Rows:
    return Rows(split, source, roles, key, batches, np.arange(sum(batch.num_rows for batch in batches)))
