"""From an opened file to rows that hold only the columns with a role."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from safetrain.data.cache import Cache, cache_key
from safetrain.data.cells import TEXT, TEXTS, convert
from safetrain.data.columns import Role
from safetrain.data.rows import Rows, rows_of
from safetrain.data.source import Chunk, Source
from safetrain.data.violations import Cause, Violation, violations_at
from safetrain.findings import Example

_MALFORMED = Cause("malformed-row", "row cannot be used", "rows cannot be used", advice="correct the file")

# The column at fault, if there is one, and what is wrong.
Problems = dict[int, tuple[str | None, str]]


def load(split: str, source: Source, roles: Mapping[str, Role], cache: Cache) -> tuple[Rows, list[Violation]]:
    """Every record of the file, and a violation for those that are malformed."""
    key = cache_key(source.key, dict(roles))

    def build(done: int) -> Iterator[pa.RecordBatch]:
        return (_convert(chunk, roles) for chunk in islice(source.read(), done, None))

    rows = rows_of(split, source, roles, key, cache.batches(key, build))

    def explain(index: int) -> Example:
        cells = rows.record(index, ["problem_column", "problem"])
        column = cells["problem_column"]
        return rows.example(index, column, detail=f"{column or 'the row'} {cells['problem']}")

    return rows, violations_at(_MALFORMED, rows, rows.measure("problem", pc.is_valid), explain)


def _convert(chunk: Chunk, roles: Mapping[str, Role]) -> pa.RecordBatch:
    size = len(chunk.rows)
    problems: Problems = {position: (None, problem) for position, problem in chunk.problems.items()}
    columns = {
        "file": pa.array(chunk.files or [0] * size, pa.int64()),
        "row": pa.array(chunk.rows, pa.int64()),
        "line": pa.array(chunk.lines, pa.int64()) if chunk.lines else pa.nulls(size, pa.int64()),
    }
    for name, role in roles.items():
        array = _fill(chunk, role, problems)
        if role.kind != "absent":
            columns[name] = array
    found = [problems.get(position, (None, None)) for position in range(size)]
    columns["problem_column"] = pa.array([column for column, _ in found], TEXT)
    columns["problem"] = pa.array([problem for _, problem in found], TEXT)
    return pa.record_batch(columns)


def _fill(chunk: Chunk, role: Role, problems: Problems) -> pa.Array:
    def converted(column: str, role: Role, cells: list[Any] | None = None) -> pa.Array:
        array, wrong = convert(cells or chunk.columns.get(column, [None] * len(chunk.rows)), role.kind)
        for position, problem in wrong.items():
            problems.setdefault(position, (column, problem))
        return array

    if role.kind == "json":
        values = zip(*map(chunk.cells, role.columns), strict=True)
        return converted(role.columns[0], role, [dict(zip(role.columns, row, strict=True)) for row in values])
    if len(role.columns) == 1:
        return converted(role.columns[0], role)
    if role.kind == "classes":
        flags = [converted(column, Role((column,), "class")).to_pylist() for column in role.columns]
        return pa.array(list(zip(*flags, strict=True)), TEXTS)
    # One of several joined columns may be blank, as a title often is.
    parts = [converted(column, Role((column,), "any text")).to_pylist() for column in role.columns]
    joined = ["\n".join(filter(None, cells)) for cells in zip(*parts, strict=True)]
    return converted(" + ".join(role.columns), role, joined)
