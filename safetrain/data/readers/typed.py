"""Files that carry their own types: Parquet, and folders written by `datasets`' save_to_disk."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from safetrain.data.source import CHUNK_ROWS, Chunk, Source
from safetrain.findings import refusal
from safetrain.findings.text import describe_error

_CHUNK_BYTES = 64 << 20


def open_parquet(path: Path, key: str) -> Source:
    def read() -> Iterator[Chunk]:
        with _reading(path), pq.ParquetFile(path) as file:
            # Rows that hold images or audio clips are large.
            size = sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups))
            rows = _CHUNK_BYTES * file.metadata.num_rows // max(size, 1)
            yield from _chunks(file.iter_batches(min(max(rows, 1), CHUNK_ROWS)))

    with _reading(path):
        metadata = json.loads((pq.read_schema(path).metadata or {}).get(b"huggingface", "{}"))
    return Source(str(path), key, "Parquet", read, _class_names(metadata.get("info", {}).get("features", {})))


def open_saved(path: Path, key: str) -> Source:
    import datasets  # Takes seconds, and only this format needs it.

    with _reading(path):
        dataset = datasets.Dataset.load_from_disk(str(path), keep_in_memory=False)
    names = _class_names(dataset.features.to_dict())
    return Source(str(path), key, "save_to_disk", lambda: _chunks(dataset.data.to_batches(CHUNK_ROWS)), names)


def _class_names(features: dict[str, Any]) -> dict[str, list[str]]:
    """Of the columns that hold a ClassLabel, or a list of them."""
    items = {name: each[0] if isinstance(each, list) else each.get("feature", each) for name, each in features.items()}
    return {name: item["names"] for name, item in items.items() if isinstance(item.get("names"), list)}


def _chunks(batches: Iterable[pa.RecordBatch]) -> Iterator[Chunk]:
    start = 0
    for batch in batches:
        if batch.num_rows:
            columns = dict(_flattened(batch.schema.names, batch.columns))
            yield Chunk(range(start, start + batch.num_rows), None, columns)
            start += batch.num_rows


def _flattened(names: list[str], arrays: list[pa.Array]) -> Iterator[tuple[str, pa.Array]]:
    for name, array in zip(names, arrays, strict=True):
        if pa.types.is_struct(array.type):
            yield from _flattened([f"{name}.{field.name}" for field in array.type], array.flatten())
        else:
            yield name, array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, KeyError, IndexError) as error:
        fix = "write it again, or set data.format if it is something else"
        raise refusal("unreadable-data", f"{path} cannot be read", fix, describe_error(error)) from error
