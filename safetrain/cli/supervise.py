"""Runs a launcher, and hands stop signals to its ranks instead: `python -m safetrain.cli.supervise torchrun ...`

A launcher that is signalled kills its ranks soon afterwards, torchrun 2.11 after 30 s whatever it is told. A large
checkpoint takes longer. Here the launcher is told only once the ranks have ended, or SAVE_SECONDS have passed.
"""

import os
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress

import psutil

from safetrain.distributed.outcome import DONE, SIGNALLED

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP, signal.SIGQUIT)
_POLL_SECONDS = 0.05
# Every process of the job inherits it.
_JOB = "SAFETRAIN_SUPERVISED_JOB"


def supervise(command: Sequence[str], save_seconds: float) -> int:
    """Returns the launcher's exit status, or 128 plus the number of the signal that stopped the ranks."""
    received: list[int] = []
    signalled: set[psutil.Process] = set()
    # Ranks are recognised by their RANK variable, so the launcher must not inherit one from the cluster.
    environment = {name: value for name, value in os.environ.items() if name != "RANK"}
    environment[_JOB] = uuid.uuid4().hex
    # Some Slurm sites signal every process of a job. The launcher inherits this, and would otherwise die of it.
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    # In a process group of its own, the launcher does not get the terminal's Ctrl-C.
    launcher = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, process_group=0)

    def forward(number: int, _: object) -> None:
        received.append(number)
        signalled.update(_ranks_under(launcher.pid))
        for rank in signalled:
            with suppress(psutil.NoSuchProcess):
                rank.send_signal(signal.SIGTERM if number in (signal.SIGHUP, signal.SIGQUIT) else number)

    for number in _SIGNALS:
        signal.signal(number, forward)
    while launcher.poll() is None and not received:
        time.sleep(_POLL_SECONDS)
    if not received:
        return launcher.returncode if launcher.returncode >= 0 else SIGNALLED - launcher.returncode
    psutil.wait_procs(list(signalled), save_seconds)
    # Otherwise torchrun may restart the ranks. DeepSpeed's launcher is two processes, so the whole group is told.
    with suppress(ProcessLookupError):
        os.killpg(launcher.pid, signal.SIGTERM)
    launcher.wait()
    _kill_orphaned_ranks(environment[_JOB])
    return DONE if launcher.returncode == DONE else SIGNALLED + received[0]


def _kill_orphaned_ranks(job: str) -> None:
    """torchrun loses track of a rank that it is restarting just when it is told to stop."""
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            environment = process.environ()
            if environment.get(_JOB) == job and "RANK" in environment:
                process.kill()


def _ranks_under(pid: int) -> list[psutil.Process]:
    """Finds the outermost descendants that have a RANK. What a rank itself has started has inherited it."""
    ranks = []
    with suppress(psutil.NoSuchProcess):
        for child in psutil.Process(pid).children():
            with suppress(psutil.NoSuchProcess):
                ranks += [child] if "RANK" in child.environ() else _ranks_under(child.pid)
    return ranks


if __name__ == "__main__":
    sys.exit(supervise(sys.argv[1:], float(os.environ.get("SAVE_SECONDS", "300"))))
