"""Prepared rows on disk, memory-mapped when read."""

import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash
from filelock import FileLock

from safetrain import __version__
from safetrain.findings import usage_error

# Takes the number of batches that an interrupted call left, and gives the rest.
Build = Callable[[int], Iterable[pa.RecordBatch]]

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def cache_key(*parts: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=repr).encode())


class Cache:
    def __init__(self, folder: str | None) -> None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
        self.folder = (Path(folder) if folder else home / "safetrain").expanduser()

    def batches(self, key: str, build: Build) -> list[pa.RecordBatch]:
        """Ranks and runs that share the folder build each entry once; the others wait on a lock with no time-out."""
        path = self.folder / f"{cache_key(__version__, key)}.arrows"
        try:
            return _read(path)
        except (OSError, pa.ArrowInvalid):
            pass
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock"), fallback_to_soft=False):
                try:
                    return _read(path)
                except (OSError, pa.ArrowInvalid):
                    return _read(path) if _write(path, build) else []
        except OSError as error:
            message = f"the cache in {self.folder} cannot be written: {error.strerror or error}"
            raise usage_error(
                message, "set data.cache_dir to a folder that you can write to, with room and file locks"
            ) from error


def _read(path: Path) -> list[pa.RecordBatch]:
    contents = pa.memory_map(str(path)).read_buffer()
    if contents[-len(_END_OF_STREAM) :].to_pybytes() != _END_OF_STREAM:
        raise pa.ArrowInvalid("cut short")
    return list(pa.ipc.open_stream(contents))


def _write(path: Path, build: Build) -> bool:
    """Batches are appended to an Arrow stream. A second file notes how many are safely on disk, and where they end."""
    staged = path.with_suffix(".partial")
    progress = path.with_suffix(".progress")
    done, end = _progress(staged, progress)
    with staged.open("ab") as stream:
        stream.truncate(end)
        for batch in build(done):
            end += 0 if done else stream.write(batch.schema.serialize())
            done = done + 1
            end = end + stream.write(batch.serialize())
            stream.flush()
            os.fsync(stream.fileno())
            progress.write_text(json.dumps([done, end]))
        stream.write(_END_OF_STREAM)
    progress.unlink(missing_ok=True)
    if not done:
        staged.unlink()
        return False
    staged.replace(path)
    return True


def _progress(staged: Path, progress: Path) -> tuple[int, int]:
    try:
        done, end = json.loads(progress.read_text())
        return (done, end) if staged.stat().st_size >= end else (0, 0)
    except (OSError, ValueError):
        return 0, 0
