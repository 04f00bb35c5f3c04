"""Files that carry their own types: Parquet, and folders written by `datasets`' save_to_disk."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from safetrain.data.source import CHUNK_ROWS, Chunk, Source
from safetrain.findings import refusal
from safetrain.findings.text import describe_error


def open_parquet(path: Path, key: str) -> Source:
    def read() -> Iterator[Chunk]:
        with _reading(path), pq.ParquetFile(path) as file:
            yield from _chunks(file.iter_batches(CHUNK_ROWS))

    with _reading(path):
        metadata = json.loads((pq.read_schema(path).metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features", {})
    names = {name: each["names"] for name, each in features.items() if isinstance(each, dict) and "names" in each}
    return Source(str(path), key, "Parquet", read, names)


def open_saved(path: Path, key: str) -> Source:
    import datasets  # Takes seconds, and only this format needs it.

    with _reading(path):
        dataset = datasets.Dataset.load_from_disk(str(path), keep_in_memory=False)
    names = {name: each.names for name, each in dataset.features.items() if isinstance(each, datasets.ClassLabel)}
    return Source(str(path), key, "save_to_disk", lambda: _chunks(dataset.data.to_batches(CHUNK_ROWS)), names)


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
