"""A rank's signs of life: where it is, and whether it is getting anywhere."""

import os
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import psutil

PREPARATION = "preparation"
HANDSHAKE = "the test collective"
DRY_RUN = "the dry run"
TRAINING = "training"

# Above these a rank is at work. Waiting for a peer, and the watchdog itself, stay far below them.
_BUSY_CPU_SHARE = 0.1
_BUSY_BYTES_A_SECOND = 100_000
# A main thread whose innermost frame is in one of these is waiting for other ranks.
_WAITING_PLACES = (
    "torch/distributed/",
    "torch/autograd/",
    "torch/nn/parallel/",
    "-packages/deepspeed/",
    "safetrain/distributed/",
)
# A main thread anywhere inside one of these is waiting for a disk. An fsync uses no CPU time and counts no bytes.
_STORAGE_PLACES = ("safetrain/training/checkpoint/durable.py", "/shutil.py", "/safetensors/")


@dataclass(frozen=True)
class Heartbeat:
    """`count`, `ticks` and `busy` only ever grow, so a watcher needs no clock in common with the sender."""

    count: int
    ticks: int
    busy: int
    position: int
    phase: str
    step: int | None
    pid: int
    machine: str

    @property
    def place(self) -> str:
        return describe_place(self.phase, self.step)

    def has_died(self) -> bool:
        """Certain, and immediate, for a process on this machine."""
        if self.machine != _machine():
            return False
        try:
            return bool(psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE)
        except psutil.NoSuchProcess:
            return True


class Activity:
    """The main thread marks its progress here, at the cost of an addition; the watchdog's thread samples it."""

    def __init__(self) -> None:
        self.phase = PREPARATION
        self.step: int | None = None
        # A process that waits for a GPU spins, so its CPU time alone does not show that it is at work.
        self.spins_when_waiting = False
        self._count = self._ticks = self._busy = self._position = 0
        self._thread = threading.get_ident()
        self._usage = _usage()
        self._instructions: list[tuple[int, int]] = []

    def enter(self, phase: str, step: int | None = None) -> None:
        self.phase = phase
        self.step = step
        self.milestone()

    def milestone(self) -> None:
        """A point that every rank passes, so that the one who is behind can be told."""
        self._position += 1
        self.tick()

    @property
    def position(self) -> int:
        return self._position

    def reach(self, position: int) -> None:
        """Like `milestone`, for a rank that may have skipped some."""
        self._position = position
        self.tick()

    def tick(self) -> None:
        self._ticks += 1

    def heartbeat(self) -> Heartbeat:
        (then, cpu_then, bytes_then) = self._usage
        self._usage = _usage()
        now, cpu, moved = self._usage
        frames = self._frames()
        spinning = self.spins_when_waiting and self.step is not None and not self._has_advanced(frames)
        computing = not spinning and cpu - cpu_then > _BUSY_CPU_SHARE * (now - then)
        storing = any(_is_in(frame, _STORAGE_PLACES) for frame in frames)
        self._busy += computing or storing or moved - bytes_then > _BUSY_BYTES_A_SECOND * (now - then)
        self._count += 1
        return Heartbeat(
            self._count, self._ticks, self._busy, self._position, self.phase, self.step, os.getpid(), _machine()
        )

    def stack(self) -> tuple[str, bool]:
        """Where the main thread is, and whether it is waiting there for other ranks."""
        innermost = self._frames()[0]
        return "".join(traceback.format_stack(innermost)), _is_in(innermost, _WAITING_PLACES)

    def _frames(self) -> list[FrameType]:
        """Returns the main thread's frames, innermost first."""
        return [frame for frame, _ in traceback.walk_stack(sys._current_frames()[self._thread])]

    def _has_advanced(self, frames: list[FrameType]) -> bool:
        """Whether the main thread has run Python since the last heartbeat, as it does in generation and in metrics."""
        before = self._instructions
        self._instructions = [(id(frame), frame.f_lasti) for frame in frames]
        return before != self._instructions and not _is_in(frames[0], _WAITING_PLACES)


def _is_in(frame: FrameType, places: tuple[str, ...]) -> bool:
    return any(place in Path(frame.f_code.co_filename).as_posix() for place in places)


def describe_place(phase: str, step: int | None) -> str:
    return phase if step is None or phase == DRY_RUN else f"{phase} at step {step}"


def _usage() -> tuple[float, float, int]:
    moved = 0
    with suppress(AttributeError, psutil.Error):  # Only Linux counts these.
        counters = psutil.Process().io_counters()
        moved = counters.read_chars + counters.write_chars
    return time.monotonic(), time.process_time(), moved


def _machine() -> str:
    """Process ids compare only within one boot of one machine, and one container."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text() + str(Path("/proc/self/ns/pid").readlink())
    return socket.gethostname()
