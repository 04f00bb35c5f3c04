"""Running one trial of a sweep on every rank.

Each trial is a process of its own. It can crash, or ruin its CUDA context, without ending the sweep, and it has its
own rendezvous keys and process group, so ranks can never meet across trials.
"""

import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetrain.cli.launch import PROGRAM
from safetrain.distributed.outcome import SIGNALLED
from safetrain.distributed.signals import on_stop_signals
from safetrain.distributed.world import LAUNCHER_PID, TRIAL, World

if TYPE_CHECKING:
    from safetrain.distributed.group import Group

_POLL_SECONDS = 0.1
# After a trial has failed on one rank, the others get this long to say why.
_GRACE_SECONDS = 10.0


class Trials:
    """Only rank 0 runs the sweeper, since separate ones would draw different trials. The other ranks `follow`."""

    def __init__(self, command: str, world: World) -> None:
        self._command = command
        self._process: subprocess.Popen[bytes] | None = None
        self.signalled: int | None = None
        self._group: Group | None = None
        if world.launched:
            from safetrain.distributed import group  # Imports torch, which a sweep on one machine can do without.

            self._group = group.Group(world)

    def run(self, number: int, config_yaml: str) -> int:
        self._share([number, config_yaml])
        return self._run_here(number, config_yaml)

    def end(self, status: int) -> None:
        self._share(status)
        self._share(None)  # Rank 0 may hold the store, and must not leave before all have read the status.

    def follow(self) -> int:
        while isinstance(order := self._share(None)[0], list):
            self._run_here(*order)
        self._share(None)
        return int(order)

    def _share(self, value: Any) -> list[Any]:
        return self._group.exchange(value) if self._group else [value]

    def _run_here(self, number: int, config_yaml: str) -> int:
        with tempfile.TemporaryDirectory(prefix="safetrain-") as folder, on_stop_signals(self._forward):
            (Path(folder) / "trial.yaml").write_text(config_yaml, encoding="utf-8")
            command = [*PROGRAM, self._command, "--config-dir", folder, "--config-name", "trial"]
            environment = {**os.environ, TRIAL: str(number), LAUNCHER_PID: str(os.getpid())}
            self._process = subprocess.Popen(command, env=environment)
            try:
                status = self._wait(self._process, f"trial {number} failed")
            finally:
                self._process.kill()
                self._process.wait()
        results = self._share([status, self.signalled])
        self.signalled = next((number for _, number in results if number), None)
        # A status that a rank chose says more than the signal that killed another.
        return int(max((status for status, _ in results), key=lambda status: (status != 0, 0 < status < SIGNALLED)))

    def _wait(self, process: "subprocess.Popen[bytes]", failed: str) -> int:
        deadline = float("inf")
        while (status := process.poll()) is None:
            if self._group and self._group.has(failed):
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            if time.monotonic() > deadline:
                process.kill()
            time.sleep(_POLL_SECONDS)
        if status and self._group:
            self._group.post(failed, True)
        return status

    def _forward(self, number: int) -> None:
        again = self.signalled == number == signal.SIGINT
        self.signalled = number
        if self._process:
            self._process.send_signal(signal.SIGKILL if again else number)
