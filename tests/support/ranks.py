"""Running the command on several ranks, forked from a server that has already imported everything."""

import multiprocessing
import os
import pkgutil
import sys
import tempfile
import time
from functools import cache
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

from safetrain.cli.launch import rank_environment
from safetrain.ranks.world import LAUNCHER_PID
from tests.support.machines import CPU, REAL_GPUS

_CONTEXT = multiprocessing.get_context("forkserver")
_PRELOADED = "tests.support.preloaded"
_TIME_LIMIT = 120


@cache
def _fork_server(machine):
    """Each machine has a server of its own, since the simulator patches torch when it is imported."""
    server = forkserver.ForkServer()
    server.set_forkserver_preload([_PRELOADED])
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
        os.environ.update(machine.variables, TORCH_CPP_LOG_LEVEL="ERROR", OMP_NUM_THREADS="1")
        if machine == REAL_GPUS:
            os.environ.pop("DS_ACCELERATOR", None)
            os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        else:
            os.environ["DS_ACCELERATOR"] = machine.device
        server.ensure_running()
    return server


def _rank_main(argv, environment, log, prepare):
    from safetrain.cli.main import run

    assert _PRELOADED in sys.modules, "the fork server hides import errors, and ranks then take seconds to start"
    os.environ.update(environment)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    if prepare:
        prepare(int(environment.get("RANK", 0)))
    if isinstance(argv, str):
        pkgutil.resolve_name(argv)()
    else:
        sys.argv = ["safetrain", *argv]
        run()


def run_function(name, count, machine=CPU):
    """Like `run_ranks`, for a function given as `module:name`."""
    return run_ranks(name, count, machine=machine)


def run_ranks(argv, count, prepare=None, machine=CPU):
    """Each rank's exit status, and all that they printed. Nobody kills a rank for them.

    `prepare(rank)` runs first in each, to plant a fault; it must be importable. A `count` of None is one process that
    no launcher started.
    """
    connect = _fork_server(machine).connect_to_new_process
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(forkserver, "connect_to_new_process", connect):
        log = Path(folder) / "log"
        log.touch()
        ranks = []
        try:
            for rank in range(count or 1):
                environment = rank_environment(rank, count, Path(folder) / "store") if count else dict(os.environ)
                environment.pop(LAUNCHER_PID, None)
                environment |= machine.variables
                ranks.append(_CONTEXT.Process(target=_rank_main, args=(argv, environment, log, prepare)))
                ranks[-1].start()
            deadline = time.monotonic() + _TIME_LIMIT
            for process in ranks:
                process.join(max(deadline - time.monotonic(), 0))
            return [process.exitcode for process in ranks], log.read_text()
        finally:
            for process in ranks:
                process.kill()
                process.join()
