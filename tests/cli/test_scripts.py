"""The scripts in launch/ and the other launchers, run for real on loopback."""

import os
import shutil
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.outcome import Outcome
from tests.support.programs import SAFETRAIN, finish, free_port, rank_process, started, wait_for_steps

pytestmark = pytest.mark.slow

OURS = ("step ", "validation at ", "validation:  ", "finished; ")
LAUNCH = Path(__file__).parents[2] / "launch"
# Slurm's srun, as far as the script needs it: the command once for each node.
SRUN = """#!/usr/bin/env bash
pids=()
for node in $(seq 0 $((SLURM_JOB_NUM_NODES - 1))); do SLURM_NODEID=$node "$@" & pids+=($!); done
for pid in "${pids[@]}"; do wait "$pid" || exit; done
"""


@pytest.fixture
def job(bert, reviews):
    shutil.copy(reviews, "my reviews (1).csv")
    return [f"model={bert}", "data=my reviews (1).csv", "device=cpu"]


@pytest.fixture
def environment(tmp_path):
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    return {**os.environ, "PATH": path, "MASTER_PORT": str(free_port()), "OMP_NUM_THREADS": "1"}


def descendants(process):
    members = []
    for member in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.Error):
            member.info = {"cmdline": member.cmdline()}
            members.append(member)
    return members


def assert_one_model(outcome, alone):
    assert [rank["dry_run"] for rank in outcome.expect(0).report["ranks"]] == ["passed", "passed"]
    assert [s["loss"] for s in outcome.steps] == pytest.approx([s["loss"] for s in alone.steps], abs=1e-5)
    assert (outcome.output.count("step 1/"), outcome.output.count("finished; model")) == (1, 1)


@pytest.mark.parametrize("launcher", ["nproc", "torchrun.sh", "deepspeed.sh", "slurm.sbatch", "accelerate"])
def test_each_launcher_trains_one_model_and_one_rank_prints(safetrain, arguments, job, environment, tmp_path, launcher):
    argv, folder = arguments([*job, "nproc=2", *(["strategy=zero2"] if launcher == "deepspeed.sh" else [])])
    program, environment["NPROC"] = [LAUNCH / launcher], "2"
    if launcher == "nproc":
        program = ["safetrain"]
        (tmp_path / "tokenizers.py").write_text("raise SystemExit('a file of the user was imported')")
    elif launcher == "accelerate":
        program = ["accelerate", "launch", "--multi_gpu", "--num_processes", "2", "--main_process_ip", "127.0.0.1"]
        program += ["--main_process_port", environment["MASTER_PORT"], "-m", "safetrain"]
    elif launcher == "slurm.sbatch":
        (tmp_path / "srun").write_text(SRUN)
        (tmp_path / "srun").chmod(0o755)
        environment |= {"SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_ID": "7", "SLURMD_NODENAME": "127.0.0.1", "NPROC": "1"}

    assert_one_model(Outcome(*finish([*program, *argv], env=environment), folder), safetrain(*job))


def test_other_libraries_say_nothing_and_a_broken_deepspeed_does_no_harm(arguments, job, tmp_path):
    (tmp_path / "deepspeed.py").write_text("raise RuntimeError('CUDA_HOME does not exist')")

    status, output = finish([*SAFETRAIN, *arguments(job)[0]], env={**os.environ, "PYTHONPATH": str(tmp_path)})

    assert status == 0, output
    assert [line for line in output.splitlines() if line[10:12] != "  " and not line.startswith(OURS)] == []


def test_two_nodes_with_separate_folders_train_one_model(safetrain, job, environment, tmp_path):
    nodes = [tmp_path / "first", tmp_path / "second"]
    for node in nodes:
        node.mkdir()
        shutil.copy("my reviews (1).csv", node)
    command = [LAUNCH / "torchrun_nodes.sh", *job, "data.cache_dir=cache", "output_dir=out"]
    environment |= {"NNODES": "2", "NPROC": "1", "MASTER_ADDR": "127.0.0.1"}

    with started(command, cwd=nodes[1], env={**environment, "NODE_RANK": "1"}) as second:
        status, output = finish(command, cwd=nodes[0], env={**environment, "NODE_RANK": "0"})
        output += second.communicate(timeout=60)[0]

    assert second.returncode == 0
    assert_one_model(Outcome(status, output, nodes[0] / "out"), safetrain(*job))
    caches = [sorted(path.name for path in (node / "cache").glob("*.arrows")) for node in nodes]
    assert caches[0] == caches[1] != []
    assert not (nodes[1] / "out").exists()


@pytest.mark.parametrize("script", ["torchrun.sh", "deepspeed.sh"])
def test_a_script_passes_slurms_signal_on_and_waits_for_the_save(arguments, job, environment, script):
    argv, folder = arguments([*job, "train.epochs=100000"])
    # A torchrun that got the signal would not wait at all.
    environment |= {"NPROC": "2", "MAX_RESTARTS": "1", "PET_SHUTDOWN_TIMEOUT": "0"}

    with started([LAUNCH / script, *argv], env=environment) as process:
        wait_for_steps(process, folder)
        process.send_signal(signal.SIGUSR1)
        output = process.communicate(timeout=60)[0]

    done = Outcome(0, output, folder).report["steps"]["done"]
    assert [path.name for path in (folder / "checkpoints").iterdir()] == [f"step-{done:08}"]
    assert (process.returncode, output.count("to resume")) == (128 + signal.SIGUSR1, 1)


RESTARTS_WHEN_STOPPED = """
import os, signal, subprocess, sys, time

def restart(*_):
    subprocess.Popen(["sleep", "100"], env={**os.environ, "RANK": "0"}, start_new_session=True)
    sys.exit(1)

signal.signal(signal.SIGTERM, restart)
while True:  # Until the supervisor is listening.
    os.kill(os.getppid(), signal.SIGUSR1)
    time.sleep(0.5)
"""


def test_a_rank_that_is_restarted_as_the_launcher_stops_is_not_left_behind():
    command = [sys.executable, "-m", "safetrain.cli.supervise", sys.executable, "-c", RESTARTS_WHEN_STOPPED]

    with started(command) as process:
        process.communicate(timeout=20)  # A rank that lived on would keep the pipe open.

    assert process.returncode == 128 + signal.SIGUSR1


def test_the_slurm_script_requeues_itself_and_goes_on(arguments, job, environment, tmp_path):
    argv, folder = arguments([*job, "train.max_steps=300", "eval.every=1000", "resume=never"])
    for name, text in {"srun": SRUN, "scontrol": '#!/usr/bin/env bash\necho "scontrol $*"'}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    environment |= {"SLURM_JOB_NUM_NODES": "1", "SLURM_JOB_ID": "7", "SLURMD_NODENAME": "127.0.0.1", "NPROC": "1"}

    with started([LAUNCH / "slurm.sbatch", *argv], env=environment) as process:
        for member in wait_for_steps(process, folder):
            if member.name() != "bash" and "srun" not in member.name():  # As on a site that signals every process.
                member.send_signal(signal.SIGUSR1)
        assert "scontrol requeue 7" in process.communicate(timeout=60)[0]
    status, output = finish([LAUNCH / "slurm.sbatch", *argv], env=environment | {"SLURM_RESTART_COUNT": "1"})

    assert (status, "resume  after step" in output, "scontrol" in output) == (0, True, False), output


def test_torchrun_restarts_from_the_last_checkpoint(arguments, job, environment):
    argv, folder = arguments([*job, "train.max_steps=150", "checkpoint.every=1", "eval.every=1000"])

    with started([LAUNCH / "torchrun.sh", *argv], env={**environment, "NPROC": "2", "MAX_RESTARTS": "1"}) as process:
        victim = rank_process(wait_for_steps(process, folder), 1)
        while not list(folder.glob("checkpoints/step-*")):
            assert process.poll() is None
        victim.kill()
        output = process.communicate(timeout=200)[0]

    assert (process.returncode, output.count("resume  after step")) == (0, 1), output
    assert [step["step"] for step in Outcome(0, output, folder).steps] == list(range(1, 151))


def test_a_replacement_node_meets_the_node_that_has_restarted(arguments, job, environment):
    """Its agent counts restarts from 0, and the surviving agent from 1."""
    argv, folder = arguments([*job, "train.max_steps=200", "checkpoint.every=1", "eval.every=1000"])
    elastic = ["--nnodes", "2", "--max-restarts", "3", "--rdzv-backend", "c10d", "--local-addr", "127.0.0.1"]
    elastic += ["--rdzv-endpoint", f"127.0.0.1:{environment['MASTER_PORT']}", "--rdzv-id", "job"]
    environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # Without it, torchrun's own agents do not meet again.

    def node(is_host):
        settings = f"is_host={is_host},keep_alive_interval=1,keep_alive_max_attempt=5,last_call_timeout=1"
        return ["torchrun", *elastic, "--rdzv-conf", settings, "-m", "safetrain", *argv]

    with started(node(1), env=environment) as survivor:
        with started(node(0), env=environment):
            wait_for_steps(survivor, folder)
            while not list(folder.glob("checkpoints/step-*")):
                assert survivor.poll() is None
        status, output = finish(node(0), env=environment)
        output += survivor.communicate(timeout=60)[0]

    assert (status, survivor.returncode, output.count("resume  after step")) == (0, 0, 1), output
    assert [step["step"] for step in Outcome(0, output, folder).steps] == list(range(1, 201))


def test_a_signal_before_the_ranks_have_started_leaves_no_process(arguments, job, environment):
    with started([LAUNCH / "deepspeed.sh", *arguments(job)[0]], env={**environment, "NPROC": "2"}) as process:
        # DeepSpeed's runner starts a second process, and that starts the ranks.
        while not any("deepspeed.launcher.launch" in each.info["cmdline"] for each in descendants(process)):
            assert process.poll() is None
            time.sleep(0.1)
        members = descendants(process)
        process.send_signal(signal.SIGTERM)
        process.communicate(timeout=60)

    assert process.returncode == 128 + signal.SIGTERM
    assert not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in members)
