"""Finding the other ranks of this run in the launcher's store."""

import os
import time
import uuid
from collections.abc import Callable
from contextlib import suppress

import torch.distributed as dist

from safetrain.distributed.world import STORE_FILE, TRIAL, World
from safetrain.findings import Finding, SafetrainError

_POLL_SECONDS = 0.01
# How long rank 0 waits for the other nodes' torchrun agents once the run has finished.
_EXIT_SECONDS = 60.0


def store_is_rank_0s(world: World) -> bool:
    """torchrun keeps the store in its agent, and a sweep in the process that runs the sweep."""
    return world.launched and STORE_FILE not in os.environ and TRIAL not in os.environ and not _uses_agent_store()


def connect(world: World, seconds: float) -> dist.Store:
    """Returns a part of the store that only the ranks of this run use. Raises if they do not all come in time."""
    if not world.launched:
        return dist.HashStore()
    store = dist.PrefixStore(f"safetrain/{os.environ.get(TRIAL, 'run')}", _launchers_store())
    if _uses_agent_store():
        name = _invite(store, world.size, seconds) if world.is_main else _join(store, world.rank, seconds)
    else:
        name = str(store.add(f"runs of rank {world.rank}", 1))  # A process may do one run after another.
    return dist.PrefixStore(name, store)


def _uses_agent_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _launchers_store() -> dist.Store:
    path = os.environ.get(STORE_FILE)
    if path:
        return dist.FileStore(path)
    if TRIAL in os.environ:
        return dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), is_master=False)
    store: dist.Store = next(dist.rendezvous("env://"))[0]
    return store


def _invite(store: dist.Store, size: int, seconds: float) -> str:
    """Gives the run a new name, and tells it to each rank that asks.

    torchrun keeps its store when it restarts the ranks, and no variable numbers the attempts alike on all nodes: a
    replacement node counts its restarts from 0. A request left by an earlier attempt gets an answer that nobody reads.
    """
    name = uuid.uuid4().hex
    missing = set(range(1, size))

    def all_have_joined() -> bool:
        for rank in list(missing):
            if store.check([f"{name}/joined/{rank}"]):
                missing.remove(rank)
            elif store.check([f"request/{rank}"]):
                store.set(f"answer/{store.get(f'request/{rank}').decode()}", name)
        return not missing

    if not _poll(all_have_joined, seconds):
        raise _absent(sorted(missing), seconds)
    return name


def _join(store: dist.Store, rank: int, seconds: float) -> str:
    request = uuid.uuid4().hex
    store.set(f"request/{rank}", request)
    if not _poll(lambda: store.check([f"answer/{request}"]), seconds):
        raise _absent([0], seconds)
    name = store.get(f"answer/{request}").decode()
    store.set(f"{name}/joined/{rank}", "")
    return name


def _absent(ranks: list[int], seconds: float) -> SafetrainError:
    message = f"a rank has given no sign of life for {seconds:g} s in start-up"
    fix = "check that machine; if it is only slow to start, raise checks.stall_seconds"
    return SafetrainError.of(Finding("rank-stalled", "error", message, fix, ranks=tuple(ranks)))


def outlast_other_nodes(world: World) -> None:
    """Keeps rank 0 alive until the torchrun agents of all other nodes are in their exit barrier.

    That barrier is in the first node's store. If the first node's agent were there before another, it could leave and
    close the store while the other is still using it, which torchrun reports with a traceback. torchrun has no public
    name for these keys.
    """
    others = int(os.environ.get("GROUP_WORLD_SIZE", "1")) - 1
    if not (world.is_main and others and _uses_agent_store()) or TRIAL in os.environ:
        return
    with suppress(dist.DistError):  # The run has finished, whatever becomes of the store.
        agents = dist.PrefixStore(f"{os.environ['TORCHELASTIC_RUN_ID']}/torchelastic", _launchers_store())
        # Under the c10d rendezvous the agents meet in another store, which this node need not be hosting.
        if agents.check(["role_info/0"]):
            _poll(lambda: agents.add("agent/terminal_state/num_members", 0) >= others, _EXIT_SECONDS)


def _poll(is_done: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not is_done():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True
