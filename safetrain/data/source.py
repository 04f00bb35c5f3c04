"""What every reader produces: chunks of cells, with the line and record that each row came from."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import pyarrow as pa

from safetrain.findings import Finding

CHUNK_ROWS = 4096
_CHUNK_CHARACTERS = 4 << 20

# Typed files give Arrow arrays. Text files give Python values, because Arrow would guess one type for a column.
Cells: TypeAlias = pa.Array | list[Any]


class Record(NamedTuple):
    line: int | None
    row: int
    cells: Mapping[str, Any]
    size: int
    problem: str | None = None


@dataclass(frozen=True)
class Chunk:
    """`problems` maps a position in the chunk to the reason why that row could not be read.

    `files` holds each row's place in its source's list of files; None where all come from the first.
    """

    rows: Sequence[int]
    lines: Sequence[int | None] | None
    columns: Mapping[str, Cells]
    problems: Mapping[int, str] = field(default_factory=dict)
    files: Sequence[int] | None = None

    def cells(self, column: str) -> list[Any]:
        cells = self.columns.get(column, [None] * len(self.rows))
        return cells if isinstance(cells, list) else list(cells.to_pylist())


@dataclass(frozen=True)
class Source:
    """An opened split. `key` covers its contents and how it is read; `form` says how, for people.

    `file` is its name, and `parts` are its files where it has several.
    """

    file: str
    key: str
    form: str
    read: Callable[[], Iterator[Chunk]]
    class_names: Mapping[str, list[str]] = field(default_factory=dict)
    is_plain_text: bool = False
    parts: Sequence[str] = ()
    notes: Sequence[Finding] = ()

    def file_of(self, part: int) -> str:
        return self.parts[part] if self.parts else self.file

    @cached_property
    def preview(self) -> Chunk:
        return next(self.read(), Chunk([], None, {}))

    @property
    def columns(self) -> list[str]:
        return list(self.preview.columns)

    def sample(self, column: str) -> list[Any]:
        """The column's first values, without the missing ones."""
        cells = self.preview.columns[column]
        if not isinstance(cells, list):
            cells = cells.slice(
                0, 64 if pa.types.is_nested(cells.type) or "binary" in str(cells.type) else None
            ).to_pylist()
        return [cell for cell in cells if cell is not None and cell != ""]


def in_chunks(records: Iterable[Record]) -> Iterator[Chunk]:
    held: list[Record] = []
    size = 0
    for record in records:
        held.append(record)
        size += record.size
        if len(held) == CHUNK_ROWS or size > _CHUNK_CHARACTERS:
            yield _chunk(held)
            held = []
            size = 0
    if held:
        yield _chunk(held)


def _chunk(records: list[Record]) -> Chunk:
    names = dict.fromkeys(name for record in records for name in record.cells)
    return Chunk(
        rows=[record.row for record in records],
        lines=[record.line for record in records],
        columns={name: [record.cells.get(name) for record in records] for name in names},
        problems={position: record.problem for position, record in enumerate(records) if record.problem},
    )
