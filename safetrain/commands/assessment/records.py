"""The user's own rows behind a scored split: their text, the groups that are resampled, and what identifies them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from safetrain.data.cache import cache_key
from safetrain.data.holdout import INPUTS
from safetrain.data.readers.json_values import unquoted
from safetrain.data.rows import ORIGIN, Ints, Rows
from safetrain.tasks.core.base import BaseTask
from safetrain.training.job import Job

_TARGETS = ("label", "labels", "target", "targets")
_SHOWN = (*INPUTS, "chosen", "rejected", "negative")


@dataclass(frozen=True)
class Record:
    """One row of the user's file. `indices` are the encoded rows that it became."""

    task: BaseTask
    rows: Rows
    cells: Mapping[str, Any]
    indices: Sequence[int]

    @property
    def place(self) -> dict[str, Any]:
        cells = self.cells
        return {"file": self.rows.source.file_of(cells["file"]), "line": cells["line"], "row": cells["row"]}

    @property
    def group(self) -> str:
        """Rows that a held-out split would keep on one side share it."""
        names = ["group"] if self.cells.get("group") is not None else self.task.grouped_by or INPUTS
        return cache_key([self.cells.get(name) for name in names])

    @property
    def text(self) -> str:
        """The input as the file has it. Only tokenised rows are decoded."""
        roles = self.rows.roles
        shown = {name: self._readable(name) for name in _SHOWN if name in roles and self.cells.get(name) is not None}
        if "text" in shown:
            shown.pop("words", None)
        if len(shown) == 1:
            return next(iter(shown.values()))
        return "\n".join(f"{self.rows.user_column(name)}: {text}" for name, text in shown.items())

    def _readable(self, name: str) -> str:
        cell = self.cells[name]
        tokenizer = self.task.spec.tokenizer
        if name == "input_ids" and tokenizer:
            return str(tokenizer.decode(cell, skip_special_tokens=True))
        if self.rows.roles[name].kind == "json":
            return _flattened(json.loads(cell))
        if isinstance(cell, list):
            return " ".join(map(str, cell))
        return "" if isinstance(cell, bytes) else str(cell)


def records_of(job: Job, split: str, indices: Ints) -> list[Record]:
    """Returns the records that those rows came from, in their order."""
    return list(each_record(job, split, indices))


def each_record(job: Job, split: str, indices: Ints) -> Iterator[Record]:
    whole = job.splits[split]
    for (task, records), rows, start in zip(job.records[split], whole.by_source, whole.member_starts, strict=False):
        own = indices[(start <= indices) & (indices < start + len(rows))]
        places, firsts = np.unique(rows.places[own - start], return_index=True)
        chosen = records.select(records.of_records(places))
        columns = [name for name in (*ORIGIN, *_SHOWN, *_TARGETS, "group") if name in records.columns]
        cells = (each for chunk in chosen.chunks(*columns) for each in chunk.to_pylist())
        for record, became in zip(cells, np.split(own, firsts[1:]), strict=False):
            yield Record(task, records, record, became.tolist())


def groups_of(records: Sequence[Record]) -> dict[int, int]:
    """Numbers the groups in the order in which they first appear, and gives each encoded row its group's number."""
    numbers: dict[str, int] = {}
    groups = [numbers.setdefault(record.group, len(numbers)) for record in records]
    return {index: group for record, group in zip(records, groups, strict=True) for index in record.indices}


def keys_of(records: Sequence[Record], group_of: Mapping[int, int]) -> list[str]:
    """Two splits have the same rows if either key is equal.

    The first covers the inputs, so the file's format does not matter. The second covers the rows' places in their
    file, so the choice of input columns does not. Both cover the labels and the groups.
    """
    shared = cache_key([(group_of[each.indices[0]], [each.cells.get(name) for name in _TARGETS]) for each in records])
    contents = [[each.cells.get(name) for name in _SHOWN] for each in records]
    places = [(each.rows.source.key, each.cells["file"], each.cells["row"]) for each in records]
    return [cache_key(shared, contents), cache_key(shared, places)]


def _flattened(value: Any) -> str:
    """Chats become a line for each message. The definitions of tools are left out."""
    value = unquoted(value) if isinstance(value, str) and value.startswith("[{") else value
    if isinstance(value, dict) and value.keys() & {"role", "from"}:
        content = value.get("content") or value.get("value") or value.get("tool_calls")
        return f"{value.get('role') or value.get('from')}: {_flattened(content)}"
    if isinstance(value, dict):
        return "\n".join(_flattened(each) for name, each in value.items() if each is not None and name != "tools")
    return "\n".join(map(_flattened, value)) if isinstance(value, list) else str(value)
