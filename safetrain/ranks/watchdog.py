"""When one rank raises, dies or stalls, all stop, and the reason is told once."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import NoReturn

from torch.distributed import DistError

from safetrain.findings import Finding
from safetrain.ranks.blame import Testimony, blame, died, silent
from safetrain.ranks.collectives import collectives_started
from safetrain.ranks.ending import CRASHED, STOPPED, Ending, combine
from safetrain.ranks.group import Group
from safetrain.ranks.pulse import Beat
from safetrain.ranks.vigil import Vigil
from safetrain.ranks.world import LAUNCHER_PID

_POLL_SECONDS = 0.2
_LONGEST_BEAT_SECONDS = 1.0
_ROLL_CALL_SECONDS = 3.0
# Ranks that fail for one cause do so at nearly the same time; this long a wait lets one finding name them all.
_STRAGGLER_SECONDS = 1.0
_SPEAKER_SECONDS = 10.0


class Watchdog:
    """Threads that end this process when the job cannot go on, even while the main thread is inside a collective.

    `conclude` prints and stores an ending. The lowest live rank calls it, and the others wait until it has: a launcher
    kills the remaining ranks as soon as one exits.
    """

    def __init__(
        self, group: Group, stall_seconds: float, handshake_seconds: float, conclude: Callable[[Ending], None]
    ) -> None:
        self._group, self._world, self._conclude = group, group.world, conclude
        world, first_local = group.world, group.world.rank - group.world.local_rank
        # Two ranks watch everyone, so that each is watched too. The rest watch their own machine.
        watched = (
            range(world.size) if world.rank < 2 else range(first_local, min(first_local + world.local_size, world.size))
        )
        self._vigil = Vigil(
            list(watched), len(watched) == world.size, stall_seconds, time.monotonic(), handshake_seconds
        )
        self._ending, self._speaking = threading.Lock(), threading.Lock()
        self._released, self._over = threading.Event(), threading.Event()
        self._store_deadline, self._has_spoken = float("inf"), False
        self._watcher = threading.Thread(target=self._watch, name="safetrain-watchdog", daemon=True)
        if world.size > 1:
            self._watcher.start()
            threading.Thread(target=self._guard, name="safetrain-store-guard", daemon=True).start()

    def finish(self, ending: Ending) -> int:
        """End with what every rank has already agreed on."""
        self._release()
        try:
            return self._settle(ending, speaker=0)
        except DistError:
            return ending.exit_status  # The store went with a peer that had finished.
        finally:
            self._over.set()

    def fail(self, ending: Ending) -> int:
        """End with something that the other ranks may not know, and make them stop."""
        if self._world.size == 1:
            return self.finish(combine({0: ending}, 1))
        try:
            self._group.post(f"ending/{self._world.rank}", ending.to_dict())
            self._release()
            return self._inquire(stalled_for=None)
        except DistError:
            self._without_store(timed_out=False)
        finally:
            self._over.set()

    def _release(self) -> None:
        # If the watcher holds the lock it is ending the process, and there is nothing left to do here.
        with self._ending:
            self._released.set()
        if self._watcher.is_alive():
            self._watcher.join()
        self._store_deadline = float("inf")

    def _watch(self) -> None:
        group, vigil, next_beat = self._group, self._vigil, 0.0
        try:
            while True:
                now = time.monotonic()
                self._store_deadline = now + vigil.limit
                if now >= next_beat:
                    self._beat()
                    vigil.hear(self._read_beats(vigil.ranks), now)
                    next_beat = now + min(vigil.limit / 4, _LONGEST_BEAT_SECONDS)
                stalled_for = vigil.stalled_for(now)
                if (group.has("failed") or stalled_for or vigil.dead()) and not group.has("concluded"):
                    with self._ending:
                        if not self._released.is_set():
                            exit_now(self._inquire(stalled_for))
                if self._released.wait(_POLL_SECONDS):
                    return
        except DistError:
            with self._ending:
                if not self._released.is_set():
                    self._without_store(timed_out=False)

    def _guard(self) -> None:
        """Calls to a store whose host is frozen never return, whatever their time-out, so the watcher is watched."""
        launcher = os.environ.get(LAUNCHER_PID)
        while not self._over.wait(_POLL_SECONDS):
            if launcher and os.getppid() != int(launcher):
                exit_now(CRASHED)
            if time.monotonic() > self._store_deadline:
                self._without_store(timed_out=True)

    def _beat(self) -> None:
        self._group.post(f"beat/{self._world.rank}", asdict(self._group.pulse.beat()))

    def _read_beats(self, ranks: Iterable[int]) -> dict[int, Beat]:
        return {rank: Beat(**beat) for rank, beat in self._group.read_each("beat", ranks).items()}

    def _inquire(self, stalled_for: float | None) -> int:
        """Call the roll, answer it, and settle who is at fault."""
        group, everyone = self._group, range(self._world.size)
        self._store_deadline = time.monotonic() + max(self._vigil.limit, 3 * _SPEAKER_SECONDS)
        stack, waiting = group.pulse.stack()
        self._beat()
        self._vigil.hear(self._read_beats(self._vigil.ranks), time.monotonic())
        dead = self._vigil.dead()
        group.post(
            f"answer/{self._world.rank}", asdict(Testimony(stack, waiting, dead, stalled_for, collectives_started()))
        )
        group.post("failed", True)
        group.wait([f"answer/{rank}" for rank in everyone if rank not in dead], _ROLL_CALL_SECONDS)
        group.wait([f"ending/{rank}" for rank in everyone], _STRAGGLER_SECONDS)
        answers = {rank: Testimony(**each) for rank, each in group.read_each("answer", everyone).items()}
        endings = {rank: Ending.from_dict(each) for rank, each in group.read_each("ending", everyone).items()}
        return self._settle(blame(self._world.size, endings, answers, self._read_beats(everyone)), min(answers))

    def _settle(self, ending: Ending, speaker: int) -> int:
        group = self._group
        heard = self._world.rank != speaker and group.wait(["concluded"], _SPEAKER_SECONDS)
        if heard or not group.claim("speaker"):
            concluded = group.wait(["concluded"], _SPEAKER_SECONDS)
            status = int(group.read("concluded")) if concluded else ending.exit_status
            group.post(f"left/{self._world.rank}", True)
        else:
            self._speak(ending)
            group.post("concluded", status := ending.exit_status)
        if group.store_host == self._world.rank:
            group.wait([f"left/{rank}" for rank in range(1, self._world.size)], _STRAGGLER_SECONDS)
        return status

    def _speak(self, ending: Ending) -> None:
        """Once. A second thread that gets here waits, since it would go on to end the process in mid-sentence."""
        with self._speaking:
            if not self._has_spoken:
                self._has_spoken = True
                self._conclude(ending)

    def _without_store(self, timed_out: bool) -> NoReturn:
        """Nothing can be agreed any more, so the speaker is fixed: the lowest rank that did not hold the store."""
        host, beats = self._group.store_host, {self._world.rank: self._group.pulse.beat()}
        if host is None:
            message = "the launcher's rendezvous has stopped answering"
            ending = Ending(
                STOPPED, (Finding("rank-failed", "error", message, "check the first node and its launcher"),)
            )
        else:
            ending = silent([host], beats, self._vigil.limit) if timed_out else died([host], beats)
        if self._world.rank == (1 if host == 0 else 0):
            self._speak(ending)
        else:
            time.sleep(_ROLL_CALL_SECONDS)
        exit_now(ending.exit_status)


def exit_now(status: int) -> NoReturn:
    """Exit without running destructors, which would wait for collectives that can no longer finish."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
