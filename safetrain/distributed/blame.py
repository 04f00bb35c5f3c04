"""Which rank is at fault, from what the live ranks have reported.

The rank that notices trouble is rarely the cause: it gets a connection error, or the launcher's SIGTERM.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from safetrain.distributed.heartbeat import HANDSHAKE, Heartbeat
from safetrain.distributed.outcome import SIGNALLED, STOPPED, Outcome, combine
from safetrain.findings import Finding

NETWORK_ADVICE = (
    "check that the ranks can reach each other; NCCL_DEBUG=INFO shows the route, and NCCL_SOCKET_IFNAME, "
    "GLOO_SOCKET_IFNAME or NCCL_P2P_DISABLE=1 changes it"
)


@dataclass(frozen=True)
class RankStatus:
    """What a live rank reports once the job has failed. `dead` are peers whose processes it knows to be gone."""

    stack: str
    waiting: bool
    dead: list[int]
    stalled_for: float | None
    collectives: int = 0


def blame(
    size: int, outcomes: Mapping[int, Outcome], statuses: Mapping[int, RankStatus], heartbeats: Mapping[int, Heartbeat]
) -> Outcome:
    causes = {rank: each for rank, each in outcomes.items() if not each.is_echo and each.exit_status < SIGNALLED}
    if causes:
        return combine(causes, size)
    absent = [rank for rank in range(size) if rank not in statuses]
    dead = [rank for rank in absent if any(rank in status.dead for status in statuses.values())]
    if dead or (absent and any(outcome.is_echo for outcome in outcomes.values())):
        return died(dead or absent, heartbeats)
    limit = next((status.stalled_for for status in statuses.values() if status.stalled_for), None)
    if limit is None:
        return combine(outcomes, size)
    return silent(absent, heartbeats, limit) if absent else _stalled(statuses, heartbeats, limit)


def died(ranks: list[int], heartbeats: Mapping[int, Heartbeat]) -> Outcome:
    message = f"a rank died without an error message in {_furthest_place(heartbeats)}"
    fix = "look for a kill or a crash in that machine's log; if memory ran out, lower train.micro_batch_tokens"
    return _stopped(Finding("rank-failed", "error", message, fix, ranks=tuple(ranks)))


def silent(ranks: list[int], heartbeats: Mapping[int, Heartbeat], limit: float) -> Outcome:
    message = f"a rank has given no sign of life for {limit:g} s in {_furthest_place(heartbeats)}"
    why = "its process is stopped, frozen or cut off, and can give no stack"
    return _stopped(Finding("rank-stalled", "error", message, "check that machine", why, ranks=tuple(ranks)))


def _stalled(statuses: Mapping[int, RankStatus], heartbeats: Mapping[int, Heartbeat], limit: float) -> Outcome:
    """At fault is the rank that is furthest behind, in the program and then in its collectives.

    A stack only breaks ties. Under NCCL a rank that waits may stand anywhere: at whatever next needs its GPU.
    """
    standing = {rank: (heartbeats[rank].position, each.collectives, each.waiting) for rank, each in statuses.items()}
    ranks = [rank for rank in sorted(standing) if standing[rank] == min(standing.values())]
    stacks = "".join(f"Stack of rank {rank}:\n{statuses[rank].stack}" for rank in ranks)
    if heartbeats[ranks[0]].phase == HANDSHAKE:
        message = f"a test all-reduce has not finished in {limit:g} s"
        fix = f"{NETWORK_ADVICE}; if connecting is only slow, raise checks.stall_seconds"
        return _stopped(Finding("collective-failed", "error", message, fix, ranks=tuple(ranks)), stacks)
    if len(ranks) == len(statuses) and all(status.waiting for status in statuses.values()):
        message = f"every rank has been waiting for {limit:g} s in {heartbeats[ranks[0]].place}"
        why = "all have started the same collectives, which points to a GPU or the network"
        return _stopped(Finding("rank-stalled", "error", message, NETWORK_ADVICE, why), stacks)
    message = f"a rank has made no progress for {limit:g} s in {heartbeats[ranks[0]].place}"
    fix = "read its stack; if the work is only slow, raise checks.stall_seconds"
    return _stopped(Finding("rank-stalled", "error", message, fix, ranks=tuple(ranks)), stacks)


def _furthest_place(heartbeats: Mapping[int, Heartbeat]) -> str:
    """A lost rank's last heartbeat is old. Its peers' are new, and they cannot have got far without it."""
    return max(heartbeats.values(), key=lambda heartbeat: heartbeat.position).place if heartbeats else "start-up"


def _stopped(finding: Finding, stacks: str | None = None) -> Outcome:
    return Outcome(STOPPED, (finding,), stacks, finding.ranks)
