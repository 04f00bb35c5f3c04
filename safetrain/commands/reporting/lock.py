"""One live run to a folder. The kernel holds the lock, so it ends with its process however that ends."""

import fcntl
import os
import socket
import time
from contextlib import suppress
from pathlib import Path

from safetrain.findings import refusal

_NAME = ".safetrain-lock"
# The ranks of a job that has just been killed take a moment to go.
_PATIENCE_SECONDS = 2.0


class FolderLock:
    def __init__(self, folder: Path) -> None:
        self._path, self._made = folder / _NAME, [each for each in (folder, *folder.parents) if not each.exists()]
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while (descriptor := self._take()) is None:
            if time.monotonic() > deadline:
                holder = self._path.read_text(errors="replace") if self._path.exists() else ""
                raise refusal(
                    "run-in-progress",
                    f"another run is using {folder}",
                    "wait for it, or choose another output_dir",
                    holder,
                )
            time.sleep(0.1)
        self._descriptor: int | None = descriptor
        with suppress(OSError):  # A full disk is somebody else's to report.
            os.ftruncate(descriptor, 0)
            os.write(descriptor, f"it is process {os.getpid()} on {socket.gethostname()}".encode())

    def _take(self) -> int | None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        # The holder removes the file as it lets go, and a lock on a removed file keeps nobody out.
        with suppress(FileNotFoundError):
            if _locks(descriptor) and os.path.samestat(os.fstat(descriptor), self._path.stat()):
                return descriptor
        os.close(descriptor)
        return None

    def release(self) -> None:
        """A folder that was made only for the lock goes with it."""
        if self._descriptor is None:
            return
        self._path.unlink(missing_ok=True)
        os.close(self._descriptor)
        self._descriptor = None
        with suppress(OSError):
            for folder in self._made:
                folder.rmdir()

    @staticmethod
    def is_held(folder: Path) -> bool:
        try:
            with (folder / _NAME).open("r+") as file:
                return not _locks(file.fileno())
        except OSError:
            return False


def _locks(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # A file system without locks. A lock file in their place would outlive a killed run.
        pass
    return True
