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
from collections.abc import Sequence
from pathlib import Path
from types import FrameType

from safetrain.config.schema import Config
from safetrain.findings import Finding
from safetrain.findings.text import render
from safetrain.ranks.ending import CRASHED, SIGNALLED
from safetrain.ranks.world import LAUNCHER_PID, STORE_FILE

_POLL_SECONDS = 0.05
# Once a rank has ended or a signal has come, the others get this long to end by themselves.
_GRACE_SECONDS = 10.0


def ranks_to_start(config: Config) -> int:
    if config.nproc != "auto":
        return config.nproc
    if config.device not in ("auto", "cuda"):
        return 1
    import torch

    return max(torch.cuda.device_count(), 1)


def launch(argv: Sequence[str], count: int) -> int:
    """Run the same command on each rank, and return their exit status. No rank outlives this call."""
    ranks: list[subprocess.Popen[bytes]] = []
    signalled: list[int] = []

    def forward(number: int, frame: FrameType | None) -> None:
        signalled.append(number)
        for process in ranks:
            process.send_signal(number)

    previous = {number: signal.signal(number, forward) for number in (signal.SIGINT, signal.SIGTERM)}
    with tempfile.TemporaryDirectory(prefix="safetrain-") as folder:
        try:
            for rank in range(count):
                environment = rank_environment(rank, count, Path(folder) / "store")
                ranks.append(subprocess.Popen([sys.executable, "-m", "safetrain", *argv], env=environment))
            return _supervise(ranks, signalled)
        finally:
            for process in ranks:
                process.kill()
                process.wait()
            for number, handler in previous.items():
                signal.signal(number, handler)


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
    deadline = float("inf")
    while True:
        statuses = [process.poll() for process in ranks]
        for rank, status in enumerate(statuses):
            if status is not None and status < 0 and not signalled:
                message = f"a rank was killed by {signal.Signals(-status).name}"
                fix = "if the system killed it for memory, lower nproc or train.micro_batch_tokens"
                print(render(Finding("rank-failed", "error", message, fix, ranks=(rank,))), file=sys.stderr)
                return CRASHED
        if None not in statuses or time.monotonic() > deadline:
            return SIGNALLED + signalled[0] if signalled else next((status for status in statuses if status), 0)
        if signalled or any(statuses):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        time.sleep(_POLL_SECONDS)
