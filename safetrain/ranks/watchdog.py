"""When one rank stops, all stop, and the reason is told once."""

import os
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

from safetrain.ranks.ending import CRASHED, Ending, combine
from safetrain.ranks.group import Group
from safetrain.ranks.world import LAUNCHER_PID

_POLL_SECONDS = 0.2
# Ranks that fail for one cause do so at nearly the same time; this long a wait lets one finding name them all.
_STRAGGLER_SECONDS = 1.0
_SPEAKER_SECONDS = 10.0


class Watchdog:
    """A thread that ends this process when a peer has failed, even while the main thread is inside a collective.

    `conclude` prints and stores an ending. Rank 0 calls it, and the others wait until it has: a launcher kills the
    remaining ranks as soon as one exits.
    """

    def __init__(self, group: Group, conclude: Callable[[Ending], None]) -> None:
        self._group, self._conclude = group, conclude
        self._ending = threading.Lock()
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="safetrain-watchdog", daemon=True)
        if group.world.size > 1:
            self._thread.start()

    def finish(self, ending: Ending) -> int:
        """End with what every rank has already agreed on."""
        self._release()
        return self._settle(lambda: ending)

    def fail(self, ending: Ending) -> int:
        """End with something that the other ranks may not know, and make them stop."""
        self._release()
        self._group.post(f"ending/{self._group.world.rank}", ending.to_dict())
        self._group.post("failed", True)
        return self._settle(self._collect)

    def _release(self) -> None:
        # If the thread holds the lock it is ending the process, and there is nothing left to do here.
        with self._ending:
            self._released.set()
        if self._thread.is_alive():
            self._thread.join()

    def _watch(self) -> None:
        launcher = os.environ.get(LAUNCHER_PID)
        while not self._released.wait(_POLL_SECONDS):
            if launcher and os.getppid() != int(launcher):
                exit_now(CRASHED)
            if self._group.has("failed"):
                with self._ending:
                    if not self._released.is_set():
                        exit_now(self._settle(self._collect))

    def _collect(self) -> Ending:
        group = self._group
        keys = {rank: f"ending/{rank}" for rank in range(group.world.size)}
        group.wait(list(keys.values()), _STRAGGLER_SECONDS)
        endings = {rank: Ending.from_dict(group.read(key)) for rank, key in keys.items() if group.has(key)}
        return combine(endings, group.world.size)

    def _settle(self, decide: Callable[[], Ending]) -> int:
        group = self._group
        if not group.world.is_main and group.wait(["concluded"], _SPEAKER_SECONDS):
            status = int(group.read("concluded"))
            group.post(f"left/{group.world.rank}", True)
            return status
        ending = decide()
        # A rank other than 0 gets here only if rank 0 is gone or frozen. The first to arrive speaks in its place.
        if group.claim("speaker"):
            self._conclude(ending)
            group.post("concluded", ending.exit_status)
            if group.world.is_main:
                # Some launchers keep the store in rank 0, which must then be the last to go.
                group.wait([f"left/{rank}" for rank in range(1, group.world.size)], _STRAGGLER_SECONDS)
        else:
            group.wait(["concluded"], _SPEAKER_SECONDS)
        return ending.exit_status


def exit_now(status: int) -> NoReturn:
    """Exit without running destructors, which would wait for collectives that can no longer finish."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
