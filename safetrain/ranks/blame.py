"""Which rank is at fault, from what the ranks that can still speak have said.

The rank that notices trouble is rarely the cause: it gets a connection error, or the launcher's SIGTERM.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from safetrain.findings import Finding
from safetrain.ranks.ending import SIGNALLED, STOPPED, Ending, combine
from safetrain.ranks.pulse import HANDSHAKE, Beat

NETWORK_ADVICE = (
    "check that the ranks can reach each other; NCCL_DEBUG=INFO shows the route, and NCCL_SOCKET_IFNAME, "
    "GLOO_SOCKET_IFNAME or NCCL_P2P_DISABLE=1 changes it"
)


@dataclass(frozen=True)
class Testimony:
    """A live rank's answer to the roll call. `dead` are peers whose processes it knows to be gone."""

    stack: str
    waiting: bool
    dead: list[int]
    stalled_for: float | None
    collectives: int = 0


def blame(
    size: int, endings: Mapping[int, Ending], answers: Mapping[int, Testimony], beats: Mapping[int, Beat]
) -> Ending:
    causes = {rank: each for rank, each in endings.items() if not each.is_echo and each.exit_status < SIGNALLED}
    if causes:
        return combine(causes, size)
    absent = [rank for rank in range(size) if rank not in answers]
    dead = [rank for rank in absent if any(rank in answer.dead for answer in answers.values())]
    if dead or (absent and any(ending.is_echo for ending in endings.values())):
        return died(dead or absent, beats)
    limit = next((answer.stalled_for for answer in answers.values() if answer.stalled_for), None)
    if limit is None:
        return combine(endings, size)
    return silent(absent, beats, limit) if absent else _stalled(answers, beats, limit)


def died(ranks: list[int], beats: Mapping[int, Beat]) -> Ending:
    message = f"a rank died without an error message in {_furthest_place(beats)}"
    fix = "look for a kill or a crash in that machine's log; if memory ran out, lower train.micro_batch_tokens"
    return _ending(Finding("rank-failed", "error", message, fix, ranks=tuple(ranks)))


def silent(ranks: list[int], beats: Mapping[int, Beat], limit: float) -> Ending:
    message = f"a rank has given no sign of life for {limit:g} s in {_furthest_place(beats)}"
    why = "its process is stopped, frozen or cut off, and can give no stack"
    return _ending(Finding("rank-stalled", "error", message, "check that machine", why, ranks=tuple(ranks)))


def _stalled(answers: Mapping[int, Testimony], beats: Mapping[int, Beat], limit: float) -> Ending:
    """At fault is the rank that is furthest behind, in the program and then in its collectives.

    A stack only breaks ties. Under NCCL a rank that waits may stand anywhere: at whatever next needs its GPU.
    """
    standing = {rank: (beats[rank].position, each.collectives, each.waiting) for rank, each in answers.items()}
    ranks = [rank for rank in sorted(standing) if standing[rank] == min(standing.values())]
    stacks = "".join(f"Stack of rank {rank}:\n{answers[rank].stack}" for rank in ranks)
    if beats[ranks[0]].phase == HANDSHAKE:
        message = f"a test all-reduce has not finished in {limit:g} s"
        fix = f"{NETWORK_ADVICE}; if connecting is only slow, raise checks.stall_seconds"
        return _ending(Finding("collective-failed", "error", message, fix, ranks=tuple(ranks)), stacks)
    if len(ranks) == len(answers) and all(answer.waiting for answer in answers.values()):
        message = f"every rank has been waiting for {limit:g} s in {beats[ranks[0]].place}"
        why = "all have started the same collectives, which points to a GPU or the network"
        return _ending(Finding("rank-stalled", "error", message, NETWORK_ADVICE, why), stacks)
    message = f"a rank has made no progress for {limit:g} s in {beats[ranks[0]].place}"
    fix = "read its stack; if the work is only slow, raise checks.stall_seconds"
    return _ending(Finding("rank-stalled", "error", message, fix, ranks=tuple(ranks)), stacks)


def _furthest_place(beats: Mapping[int, Beat]) -> str:
    """A lost rank's last heartbeat is old. Its peers' are new, and they cannot have got far without it."""
    return max(beats.values(), key=lambda beat: beat.position).place if beats else "start-up"


def _ending(finding: Finding, stacks: str | None = None) -> Ending:
    return Ending(STOPPED, (finding,), stacks, finding.ranks)
