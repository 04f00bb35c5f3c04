"""`nproc=N`: starting the ranks on this machine.

torchrun would do, but it turns every exit status into 1 with a traceback of its own, and listens on all interfaces.
These ranks meet in a file, and talk over loopback.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from safetrain.config.schema import Config
from safetrain.distributed.outcome import DONE, SIGNALLED, STOPPED
from safetrain.distributed.signals import on_stop_signals
from safetrain.distributed.world import LAUNCHER_PID, STORE_FILE
from safetrain.findings import Finding
from safetrain.findings.text import render

# Without -P, a datasets.py in the working folder would be imported in place of the library.
PROGRAM = (sys.executable, "-P", "-m", "safetrain")

_POLL_SECONDS = 0.05
# Once a rank has been killed, the others get this long to end by themselves.
_GRACE_SECONDS = 10.0
_AFTER_VERDICT_SECONDS = 2.0


def ranks_to_start(config: Config) -> int:
    if config.nproc != "auto":
        return config.nproc
    if config.device not in ("auto", "cuda") or config.strategy.name == "dp":
        return 1
    import torch

    return max(torch.cuda.device_count(), 1)


def launch(argv: Sequence[str], count: int, variables: Mapping[str, str] | None = None) -> int:
    """Run the same command on each rank, and return their exit status. No rank outlives this call."""
    ranks: list[subprocess.Popen[bytes]] = []
    signalled: list[int] = []

    def forward(number: int) -> None:
        signalled.append(number)
        for process in ranks:
            process.send_signal(signal.SIGKILL if signalled.count(signal.SIGINT) > 1 else number)

    with tempfile.TemporaryDirectory(prefix="safetrain-") as folder, on_stop_signals(forward):
        try:
            for rank in range(count):
                environment = rank_environment(rank, count, Path(folder) / "store")
                ranks.append(subprocess.Popen([*PROGRAM, *argv], env=environment | dict(variables or {})))
            return _supervise(ranks, signalled)
        finally:
            for process in ranks:
                process.kill()
                process.wait()


def rank_environment(rank: int, count: int, store: Path) -> dict[str, str]:
    loopback = next((name for _, name in socket.if_nameindex() if name.startswith("lo")), "lo")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    defaults = {
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "OMP_NUM_THREADS": max(cores // count, 1),
    }
    place = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": count,
        "LOCAL_WORLD_SIZE": count,
        "MASTER_ADDR": "127.0.0.1",
    }
    merged = {**defaults, **os.environ, **place, STORE_FILE: store, LAUNCHER_PID: os.getpid()}
    return {name: str(value) for name, value in merged.items()}


def _supervise(ranks: list["subprocess.Popen[bytes]"], signalled: list[int]) -> int:
    """Ranks exit with a status only once the outcome is reported, and report a peer that was killed themselves."""
    deadline = float("inf")
    while None in (statuses := [process.poll() for process in ranks]) and time.monotonic() < deadline:
        if any(status is not None and status > 0 for status in statuses):
            deadline = min(deadline, time.monotonic() + _AFTER_VERDICT_SECONDS)
        elif any(statuses):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        time.sleep(_POLL_SECONDS)
    if signalled and any(statuses):
        return SIGNALLED + signalled[0]
    told = [status for status in statuses if status is not None and status > 0]
    if told:
        return told[0]
    killed = {rank: signal.Signals(-status).name for rank, status in enumerate(statuses) if status}
    if not killed:
        return DONE
    message = f"a rank was killed by {next(iter(killed.values()))}"
    fix = "if the system killed it for memory, lower nproc or train.micro_batch_tokens"
    print(render(Finding("rank-failed", "error", message, fix, ranks=tuple(killed))), file=sys.stderr)
    return STOPPED
