"""Running the command on several ranks, forked from a server that has already imported everything."""

import multiprocessing
import os
import pkgutil
import sys
import tempfile
import time
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

from safetrain.cli.launch import rank_environment
from safetrain.ranks.world import LAUNCHER_PID

_CONTEXT = multiprocessing.get_context("forkserver")
_PRELOADED = "tests.support.preloaded"
_CONTEXT.set_forkserver_preload([_PRELOADED])
_TIME_LIMIT = 120


def _rank_main(argv, environment, log, prepare):
    from safetrain.cli.main import run

    assert _PRELOADED in sys.modules, "the fork server hides import errors, and ranks then take seconds to start"
    os.environ.clear()
    os.environ.update(environment)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    if prepare:
        prepare(int(environment["RANK"]))
    if isinstance(argv, str):
        pkgutil.resolve_name(argv)()
    else:
        sys.argv = ["safetrain", *argv]
        run()


def run_function(name, count):
    """Like `run_ranks`, for a function given as `module:name`."""
    return run_ranks(name, count)


def run_ranks(argv, count, prepare=None):
    """Each rank's exit status, and all that they printed. Nobody kills a rank for them.

    `prepare(rank)` runs first in each, to plant a fault; it must be importable.
    """
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
        forkserver.ensure_running()
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "log"
        log.touch()
        ranks = []
        try:
            for rank in range(count):
                environment = rank_environment(rank, count, Path(folder) / "store")
                del environment[LAUNCHER_PID]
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
