"""Telling from heartbeats that a rank has died or that the job has stalled."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from safetrain.distributed.heartbeat import HANDSHAKE, PREPARATION, Heartbeat

DEFAULT_STALL_SECONDS = 600.0
DEFAULT_HANDSHAKE_SECONDS = 120.0
# A rank that has not been heard from yet may still be importing torch from a slow disk.
START_UP_SECONDS = 120.0
# Once the data is prepared, work that computes and never ends is an endless loop. It gets this many times the limit.
BUSY_ALLOWANCE = 10


@dataclass
class StallDetector:
    """`whole` says that `ranks` is every rank, which it takes to know that none is getting anywhere."""

    ranks: list[int]
    whole: bool
    limit: float
    started: float
    handshake_limit: float = math.inf
    heartbeats: dict[int, Heartbeat] = field(default_factory=dict)
    _heard: dict[int, float] = field(default_factory=dict)
    _ticked: float = 0.0
    _busy: float = 0.0

    def hear(self, heartbeats: Mapping[int, Heartbeat], now: float) -> None:
        for rank, heartbeat in heartbeats.items():
            last = self.heartbeats.get(rank)
            if last is None or heartbeat.count != last.count:
                self._heard[rank] = now
            if last is None or heartbeat.ticks != last.ticks:
                self._ticked = self._busy = now
            elif heartbeat.busy != last.busy:
                self._busy = now
            self.heartbeats[rank] = heartbeat

    def dead(self) -> list[int]:
        return [rank for rank, heartbeat in self.heartbeats.items() if heartbeat.has_died()]

    def stalled_for(self, now: float) -> float | None:
        """The limit that has been passed, if one has."""
        if len(self.heartbeats) < len(self.ranks):
            start_up = max(self.limit, START_UP_SECONDS)
            return start_up if now - self.started > start_up else None
        if now - min(self._heard.values()) > self.limit:
            return self.limit
        if not self.whole:
            return None
        if any(heartbeat.phase == HANDSHAKE for heartbeat in self.heartbeats.values()):
            limit = min(self.limit, self.handshake_limit)
            return limit if now - self._ticked > limit else None
        if now - self._busy > self.limit:
            return self.limit
        prepared = all(heartbeat.phase != PREPARATION for heartbeat in self.heartbeats.values())
        return self.limit * BUSY_ALLOWANCE if prepared and now - self._ticked > self.limit * BUSY_ALLOWANCE else None
