"""When one rank raises, dies or stalls, all stop, and one rank reports the reason."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import NoReturn

from torch.distributed import DistError

from safetrain.distributed.blame import RankStatus, blame, died, silent
from safetrain.distributed.collectives import collectives_started
from safetrain.distributed.group import Group
from safetrain.distributed.heartbeat import Heartbeat
from safetrain.distributed.outcome import CRASHED, STOPPED, Outcome, combine
from safetrain.distributed.stall_detector import StallDetector
from safetrain.distributed.world import LAUNCHER_PID
from safetrain.findings import Finding

_POLL_SECONDS = 0.2
_HEARTBEAT_SECONDS = 1.0
_STATUS_SECONDS = 3.0
# Ranks that fail for one cause do so at nearly the same time; this long a wait lets one finding name them all.
_STRAGGLER_SECONDS = 1.0
_REPORT_SECONDS = 10.0


class Watchdog:
    """Threads that end this process when the job cannot go on, even while the main thread is inside a collective.

    `conclude` prints and stores an outcome. The lowest live rank calls it, and the others wait until it has: a launcher
    kills the remaining ranks as soon as one exits.
    """

    def __init__(
        self, group: Group, stall_seconds: float, handshake_seconds: float, conclude: Callable[[Outcome], None]
    ) -> None:
        self._group = group
        self._world = group.world
        self._conclude = conclude
        world = group.world
        first_local = group.world.rank - group.world.local_rank
        # Two ranks watch everyone, so that each is watched too. The rest watch their own machine.
        watched = (
            range(world.size) if world.rank < 2 else range(first_local, min(first_local + world.local_size, world.size))
        )
        self._detector = StallDetector(
            list(watched), len(watched) == world.size, stall_seconds, time.monotonic(), handshake_seconds
        )
        self._stopped = threading.Lock()
        self._reporting = threading.Lock()
        self._released = threading.Event()
        self._over = threading.Event()
        self._store_deadline = float("inf")
        self._has_reported = False
        self._watcher = threading.Thread(target=self._watch, name="safetrain-watchdog", daemon=True)
        if world.size > 1:
            self._watcher.start()
            threading.Thread(target=self._guard, name="safetrain-store-guard", daemon=True).start()

    def finish(self, outcome: Outcome) -> int:
        """End with what every rank has already agreed on."""
        self._release()
        try:
            return self._settle(outcome, reporting_rank=0)
        except DistError:
            return outcome.exit_status  # The store went with a peer that had finished.
        finally:
            self._over.set()

    def fail(self, outcome: Outcome) -> int:
        """End with something that the other ranks may not know, and make them stop."""
        if self._world.size == 1:
            return self.finish(combine({0: outcome}, 1))
        try:
            self._group.post(f"outcome/{self._world.rank}", outcome.to_dict())
            self._release()
            return self._collect_statuses(stalled_for=None)
        except DistError:
            self._without_store(timed_out=False)
        finally:
            self._over.set()

    def _release(self) -> None:
        # If the watcher holds the lock it is ending the process, and there is nothing left to do here.
        with self._stopped:
            self._released.set()
        if self._watcher.is_alive():
            self._watcher.join()
        self._store_deadline = float("inf")

    def _watch(self) -> None:
        group = self._group
        detector = self._detector
        next_heartbeat = 0.0
        try:
            while True:
                now = time.monotonic()
                self._store_deadline = now + detector.limit
                if now >= next_heartbeat:
                    self._send_heartbeat()
                    detector.hear(self._read_heartbeats(detector.ranks), now)
                    next_heartbeat = now + min(detector.limit / 4, _HEARTBEAT_SECONDS)
                stalled_for = detector.stalled_for(now)
                if (group.has("failed") or stalled_for or detector.dead()) and not group.has("concluded"):
                    with self._stopped:
                        if not self._released.is_set():
                            exit_now(self._collect_statuses(stalled_for))
                if self._released.wait(_POLL_SECONDS):
                    return
        except DistError:
            with self._stopped:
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

    def _send_heartbeat(self) -> None:
        self._group.post(f"heartbeat/{self._world.rank}", asdict(self._group.activity.heartbeat()))

    def _read_heartbeats(self, ranks: Iterable[int]) -> dict[int, Heartbeat]:
        return {rank: Heartbeat(**heartbeat) for rank, heartbeat in self._group.read_each("heartbeat", ranks).items()}

    def _collect_statuses(self, stalled_for: float | None) -> int:
        """Asks every rank for its status, posts this one's, and decides which rank is to blame."""
        group = self._group
        everyone = range(self._world.size)
        self._store_deadline = time.monotonic() + max(self._detector.limit, 3 * _REPORT_SECONDS)
        stack, waiting = group.activity.stack()
        self._send_heartbeat()
        self._detector.hear(self._read_heartbeats(self._detector.ranks), time.monotonic())
        dead = self._detector.dead()
        group.post(
            f"status/{self._world.rank}", asdict(RankStatus(stack, waiting, dead, stalled_for, collectives_started()))
        )
        group.post("failed", True)
        group.wait([f"status/{rank}" for rank in everyone if rank not in dead], _STATUS_SECONDS)
        group.wait([f"outcome/{rank}" for rank in everyone], _STRAGGLER_SECONDS)
        statuses = {rank: RankStatus(**each) for rank, each in group.read_each("status", everyone).items()}
        outcomes = {rank: Outcome.from_dict(each) for rank, each in group.read_each("outcome", everyone).items()}
        return self._settle(blame(self._world.size, outcomes, statuses, self._read_heartbeats(everyone)), min(statuses))

    def _settle(self, outcome: Outcome, reporting_rank: int) -> int:
        group = self._group
        is_reported = self._world.rank != reporting_rank and group.wait(["concluded"], _REPORT_SECONDS)
        if is_reported or not group.claim("reporting rank"):
            concluded = group.wait(["concluded"], _REPORT_SECONDS)
            status = int(group.read("concluded")) if concluded else outcome.exit_status
            group.post(f"left/{self._world.rank}", True)
        else:
            self._report(outcome)
            status = outcome.exit_status
            group.post("concluded", status)
        if group.store_host == self._world.rank:
            group.wait([f"left/{rank}" for rank in range(1, self._world.size)], _STRAGGLER_SECONDS)
        return status

    def _report(self, outcome: Outcome) -> None:
        """Reports only once. A second thread waits here, since it would end the process before the report is out."""
        with self._reporting:
            if not self._has_reported:
                self._has_reported = True
                self._conclude(outcome)

    def _without_store(self, timed_out: bool) -> NoReturn:
        """Nothing can be agreed any more, so the lowest rank that did not hold the store reports."""
        host = self._group.store_host
        heartbeats = {self._world.rank: self._group.activity.heartbeat()}
        if host is None:
            message = "the launcher's rendezvous has stopped answering"
            outcome = Outcome(
                STOPPED, (Finding("rank-failed", "error", message, "check the first node and its launcher"),)
            )
        else:
            outcome = silent([host], heartbeats, self._detector.limit) if timed_out else died([host], heartbeats)
        if self._world.rank == (1 if host == 0 else 0):
            self._report(outcome)
        else:
            time.sleep(_STATUS_SECONDS)
        exit_now(outcome.exit_status)


def exit_now(status: int) -> NoReturn:
    """Exit without running destructors, which would wait for collectives that can no longer finish."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
