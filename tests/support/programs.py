"""Real launchers, as a user starts them."""

import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil

SAFETRAIN = [sys.executable, "-m", "safetrain"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(ranks=2, *options):
    place = ["--master-addr", "127.0.0.1", "--master-port", str(free_port()), "--nproc-per-node", str(ranks)]
    return [sys.executable, "-m", "torch.distributed.run", *place, *options, "-m", "safetrain"]


@contextmanager
def started(command, **options):
    """The process, which is ended afterwards along with all that it started."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()


def finish(command, **options):
    with started(command, **options) as process:
        output = process.communicate(timeout=200)[0]
    return process.returncode, output


def wait_for_steps(process, folder):
    """The processes that `process` has started, once training is under way."""
    deadline = time.monotonic() + 120
    while not (folder / "metrics.jsonl").exists():
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return psutil.Process(process.pid).children(recursive=True)


def rank_process(members, rank):
    [process] = [member for member in members if member.environ().get("RANK") == str(rank)]
    return process
