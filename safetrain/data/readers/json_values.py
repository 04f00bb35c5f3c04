"""Parsing JSON so that nothing is dropped, and flattening an object into a record's cells."""

import ast
import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from safetrain.data.readers.bounds import CELL_CHARACTERS, JSON_DEPTH
from safetrain.findings.text import shorten

TOO_DEEP = f"is nested more than {JSON_DEPTH} deep"


class _Repeats(dict[str, Any]):
    """An object in which `name` stood twice. Python's parser would keep the last value without a word."""

    name: str


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) == len(pairs):
        return value
    marked = _Repeats(value)
    marked.name = Counter(name for name, _ in pairs).most_common(1)[0][0]
    return marked


DECODER = json.JSONDecoder(object_pairs_hook=_object)


def cells_of(value: Any) -> tuple[dict[str, Any], str | None]:
    """An object's cells, with dotted names for nested ones; or none, and what is wrong."""
    if isinstance(value, list):
        value = {str(position): item for position, item in enumerate(value)}
    if not isinstance(value, dict):
        return ({"text": value}, None) if isinstance(value, str) else ({}, f"is not a JSON object: it is {value!r}")
    problem = _problem(value, 1)
    if problem:
        return {}, problem
    cells = list(_flattened(value, ""))
    return (dict(cells), None) if len(dict(cells)) == len(cells) else ({}, "has two keys that read as one column")


def unquoted(cell: Any) -> Any:
    """The list or object that a table's cell spells in JSON, or in Python as pandas writes it; else the cell."""
    if not isinstance(cell, str) or len(cell) > CELL_CHARACTERS or cell[:1] + cell[-1:] not in ("[]", "{}"):
        return cell
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        pass
    try:
        # numpy writes lists with no commas, and Python would join their strings into one.
        return cell if "' '" in cell and "'," not in cell else ast.literal_eval(cell)
    except (ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
        return cell


def _problem(value: Any, depth: int) -> str | None:
    if isinstance(value, _Repeats):
        return f"has the key {shorten(value.name)} twice"
    if depth > JSON_DEPTH:
        return TOO_DEEP
    items = value.values() if isinstance(value, dict) else value
    if set(map(type, items)) <= {int, str, float}:
        return None
    return next(filter(None, (_problem(item, depth + 1) for item in items if isinstance(item, dict | list))), None)


def _flattened(value: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, item in value.items():
        if isinstance(item, dict) and item:
            yield from _flattened(item, f"{prefix}{name}.")
        else:
            yield prefix + name, item
