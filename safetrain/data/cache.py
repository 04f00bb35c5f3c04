"""Prepared rows on disk, memory-mapped when read."""

import json
import os
from collections.abc import Callable, Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash
from filelock import FileLock

from safetrain import __version__
from safetrain.findings import usage_error


def cache_key(*parts: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=repr).encode())


class Cache:
    def __init__(self, folder: str | None) -> None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
        self.folder = (Path(folder) if folder else home / "safetrain").expanduser()

    def batches(self, key: str, build: Callable[[], Iterable[pa.RecordBatch]]) -> list[pa.RecordBatch]:
        """Ranks and runs that share the folder build each entry once; the others wait on a lock with no time-out."""
        path = self.folder / f"{cache_key(__version__, key)}.arrow"
        try:
            return _read(path)
        except (OSError, pa.ArrowInvalid):
            pass
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                try:
                    return _read(path)
                except (OSError, pa.ArrowInvalid):
                    return _read(path) if _write(path, build()) else []
        except OSError as error:
            message = f"the cache in {self.folder} cannot be written: {error.strerror or error}"
            raise usage_error(
                message, "set data.cache_dir to a folder that you can write to and that has room"
            ) from error


def _read(path: Path) -> list[pa.RecordBatch]:
    reader = pa.ipc.open_file(pa.memory_map(str(path)))
    return [reader.get_batch(index) for index in range(reader.num_record_batches)]


def _write(path: Path, batches: Iterable[pa.RecordBatch]) -> bool:
    remaining = iter(batches)
    if (first := next(remaining, None)) is None:
        return False
    staged = path.with_suffix(".partial")
    try:
        with pa.ipc.new_file(str(staged), first.schema) as writer:
            for batch in chain([first], remaining):
                writer.write_batch(batch)
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)
    return True
