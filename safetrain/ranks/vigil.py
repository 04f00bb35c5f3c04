"""Telling from heartbeats that a rank has died or that the job has stalled."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from safetrain.ranks.pulse import HANDSHAKE, PREPARATION, Beat

DEFAULT_STALL_SECONDS = 600.0
DEFAULT_HANDSHAKE_SECONDS = 120.0
# A rank that has not been heard from yet may still be importing torch from a slow disk.
START_UP_SECONDS = 120.0
# Once the data is prepared, work that computes and never ends is an endless loop. It gets this many times the limit.
BUSY_ALLOWANCE = 10


@dataclass
class Vigil:
    """`whole` says that `ranks` is every rank, which it takes to know that none is getting anywhere."""

    ranks: list[int]
    whole: bool
    limit: float
    started: float
    handshake_limit: float = math.inf
    beats: dict[int, Beat] = field(default_factory=dict)
    _heard: dict[int, float] = field(default_factory=dict)
    _ticked: float = 0.0
    _busy: float = 0.0

    def hear(self, beats: Mapping[int, Beat], now: float) -> None:
        for rank, beat in beats.items():
            last = self.beats.get(rank)
            if last is None or beat.count != last.count:
                self._heard[rank] = now
            if last is None or beat.ticks != last.ticks:
                self._ticked = self._busy = now
            elif beat.busy != last.busy:
                self._busy = now
            self.beats[rank] = beat

    def dead(self) -> list[int]:
        return [rank for rank, beat in self.beats.items() if beat.has_died()]

    def stalled_for(self, now: float) -> float | None:
        """The limit that has been passed, if one has."""
        if len(self.beats) < len(self.ranks):
            start_up = max(self.limit, START_UP_SECONDS)
            return start_up if now - self.started > start_up else None
        if now - min(self._heard.values()) > self.limit:
            return self.limit
        if not self.whole:
            return None
        if any(beat.phase == HANDSHAKE for beat in self.beats.values()):
            limit = min(self.limit, self.handshake_limit)
            return limit if now - self._ticked > limit else None
        if now - self._busy > self.limit:
            return self.limit
        prepared = all(beat.phase != PREPARATION for beat in self.beats.values())
        return self.limit * BUSY_ALLOWANCE if prepared and now - self._ticked > self.limit * BUSY_ALLOWANCE else None
