"""One live run to a folder. The kernel holds the lock, so it ends with its process however that ends."""

import os
import socket
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from safetrain.findings import refusal

_NAME = ".safetrain-lock"
# The ranks of a job that has just been killed take a moment to go.
_PATIENCE_SECONDS = 2.0


class FolderLock:
    """On a file system without locks there is none. A lock file in their place would outlive a killed run."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / _NAME
        self._made = [each for each in (folder, *folder.parents) if not each.exists()]
        self._lock = _lock_of(folder)
        self._is_released = False
        folder.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire(_PATIENCE_SECONDS)
            self._path.write_text(f"it is process {os.getpid()} on {socket.gethostname()}")
        except Timeout:
            holder = self._path.read_text(errors="replace") if self._path.exists() else ""
            fix = "wait for it, or choose another output_dir"
            raise refusal("run-in-progress", f"another run is using {folder}", fix, holder) from None
        except (OSError, NotImplementedError):
            pass  # The disk has no locks, or is full, which the disk check reports.

    def release(self) -> None:
        """A folder that was made only for the lock goes with it."""
        if self._is_released:
            return
        self._is_released = True
        self._path.unlink(missing_ok=True)
        self._lock.release()
        with suppress(OSError):
            for folder in self._made:
                folder.rmdir()

    @staticmethod
    def is_held(folder: Path) -> bool:
        if not (folder / _NAME).exists():
            return False
        try:
            with _lock_of(folder).acquire(blocking=False):
                return False
        except (OSError, NotImplementedError) as error:
            return isinstance(error, Timeout)


def _lock_of(folder: Path) -> FileLock:
    return FileLock(folder / _NAME, fallback_to_soft=False)
