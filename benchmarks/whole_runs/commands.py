"""Each side's command for a workload, and timing it from outside."""

import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.whole_runs.workloads import Workload
from safetrain.cli.launch import PROGRAM, rank_environment
from safetrain.scores.stored import ScoredRun
from tests.support.programs import free_port

PEER = Path(__file__).with_name("peer.py")


@dataclass(frozen=True)
class Timing:
    """Seconds of the whole command and of a steady step, and the resident peak of its largest process."""

    whole: float
    step: float
    peak: int


@dataclass(frozen=True)
class Commands:
    """Both sides write to `folder`. Each whole run starts with an empty cache."""

    work: Workload
    files: list
    folder: Path
    device: str

    @property
    def output(self):
        return self.folder / "run"

    def ours(self, seed):
        work = self.work
        settings = [
            f"model={work.model}",
            f"task={work.task}",
            f"data={self.files[0]}",
            f"data.validation={self.files[1]}",
            f"data.max_length={work.max_length}",
            f"adapter={'lora' if work.lora else 'none'}",
            f"train.batch_size={work.batch_size}",
            f"train.lr={work.lr}",
            f"train.seed={seed}",
            "train.epochs=1",
            f"nproc={work.ranks}",
            # The peer does neither.
            "eval.before=false",
            *["eval.generate=false"] * (work.task == "causal_lm"),
        ]
        return [([*PROGRAM, *settings, *self._places(self.output)], {})]

    def peer(self, seed, setting, every=1):
        """Its ranks are started directly, which spares them a launcher's import of torch."""
        work = self.work
        job = {name: getattr(work, name) for name in ("task", "model", "batch_size", "lr", "max_length", "lora")}
        job |= {"seed": seed, "settings": work.peer_settings[setting], "every": every, "device": self.device}
        job |= {"folder": str(self.output), "cache": str(self.folder / "cache")}
        job["files"] = {"train": str(self.files[0]), "validation": str(self.files[1])}
        command = [sys.executable, str(PEER), json.dumps(job)]
        env = {"THP_MEM_ALLOC_ENABLE": "1"}  # safetrain sets it for itself.
        if work.ranks == 1:
            # A Trainer alone would take every GPU.
            env["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
            return [(command, env)]
        env["MASTER_PORT"] = str(free_port())
        return [
            (command, rank_environment(rank, work.ranks, self.folder / "store") | env) for rank in range(work.ranks)
        ]

    def _places(self, output):
        return [f"output_dir={output}", f"data.cache_dir={self.folder / 'cache'}", f"device={self.device}"]

    def time_whole(self, processes):
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        log = self.folder / "log"
        started = time.perf_counter()
        with log.open("w") as file:
            running = [
                subprocess.Popen(each, env=os.environ | env, stdout=file, stderr=file) for each, env in processes
            ]
            ended = [os.wait4(process.pid, 0) for process in running]
        whole = time.perf_counter() - started
        if any(status for _, status, _ in ended):
            sys.exit(log.read_text())
        steady = self._step_seconds()[1:]  # The first step warms the allocator and the kernels up.
        return Timing(whole, sum(steady) / len(steady), 1024 * max(usage.ru_maxrss for _, _, usage in ended))

    def _step_seconds(self):
        if (self.output / "steps.json").exists():
            return json.loads((self.output / "steps.json").read_text())["seconds"]
        lines = map(json.loads, (self.output / "metrics.jsonl").read_text().splitlines())
        return [line["seconds"] for line in lines if "grad_norm" in line]

    def seconds_a_token(self, setting, every):
        """The peer's, on a sample of its steps. The first is left out."""
        self.time_whole(self.peer(0, setting, every))
        steps = json.loads((self.output / "steps.json").read_text())
        timed = dict(steps["tokens"][1:])
        return sum(steps["seconds"][step] for step in timed) / sum(timed.values())

    def time_to_step_1(self, processes):
        """The cache stays as the last run left it."""
        ((command, env),) = processes
        shutil.rmtree(self.output, ignore_errors=True)
        started = time.perf_counter()
        with subprocess.Popen(
            command, env=os.environ | env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        ) as process:
            next(line for line in process.stdout if line.startswith("step 1/"))
            seconds = time.perf_counter() - started
            process.kill()
        return seconds

    def score_export(self):
        """Scores either side's export in the same way, on the same masked tokens. This is not timed."""
        work = self.work
        scored = self.folder / "scored"
        settings = [f"model={self.output / 'model'}", f"task={work.task}", f"data={self.files[1]}", "nproc=1"]
        settings += [f"data.max_length={work.max_length}", *["eval.generate=false"] * (work.task == "causal_lm")]
        # Not in this process: its memory would count towards the peak of every child.
        done = subprocess.run([*PROGRAM, "eval", *settings, *self._places(scored)], capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        return ScoredRun.load(str(scored)).splits["test"].estimates[work.metric]
