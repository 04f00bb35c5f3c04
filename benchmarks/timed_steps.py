"""What each side of `overheads` and `gpu_speed` does, in a process of its own that leaves its figures in a file."""

import ctypes
import json
import os
import re
import resource
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

import datasets
import psutil
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
import transformers as hf

from safetrain.checks.scan import Scan
from safetrain.cli.main import main
from safetrain.tasks.core.base import BaseTask
from safetrain.training import loop
from safetrain.training.plan import Plan
from tests.support.gpu_faults import share_the_first_gpu
from tests.support.reference import padded

_MMAP_THRESHOLD = -3  # mallopt's number for it.


@dataclass
class Work:
    """`batches` are a run's steps, of which the first is not timed. `settings` are safetrain's."""

    model: str
    task: str
    batches: list
    device: str
    settings: list = field(default_factory=list)
    has_tokenizer: bool = True

    def build(self):
        heads = {"classification": hf.AutoModelForSequenceClassification, "masked_lm": hf.AutoModelForMaskedLM}
        more = {"num_labels": 77} if self.task == "classification" else {}
        return heads.get(self.task, hf.AutoModelForCausalLM).from_pretrained(self.model, dtype=torch.float32, **more)

    def collator(self):
        if not self.has_tokenizer:
            return padded
        tokenizer = hf.AutoTokenizer.from_pretrained(self.model)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return (hf.DataCollatorWithPadding if self.task == "classification" else hf.DataCollatorForSeq2Seq)(tokenizer)

    def figures(self, seconds):
        tokens = sum(len(row["input_ids"]) for batch in self.batches[1:] for row in batch)
        on_gpu = self.device == "cuda"
        peak = (
            torch.cuda.max_memory_allocated() if on_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        )
        return {"cost": seconds / tokens, "step": seconds / (len(self.batches) - 1), "peak": peak}

    def now(self):
        if self.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()


def _settings(work, folder):
    """Writes the rows, in the order that makes the run's steps these batches."""
    rows = [row for batch in work.batches for row in batch]
    size = len(work.batches[0])
    plan = Plan(len(rows), size, 0, len(work.batches))
    places = [int(at) for step in range(1, plan.steps + 1) for at in plan.rows(step)]
    path = folder / f"rows{os.environ.get('RANK', '')}.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for _, row in sorted(zip(places, rows, strict=True))))
    settings = [
        f"model={work.model}",
        f"task={work.task}",
        f"data={path}",
        f"train.batch_size={size}",
        "train.epochs=1",
    ]
    settings += ["model.config.num_labels=77"] * (work.task == "classification")
    return [*settings, *work.settings, *_usual(folder, work.device), "data.validation_fraction=0"]


def ours(work, folder):
    """The whole command, every check on."""
    assert main(_settings(work, folder)) == 0
    steps = map(json.loads, (folder / "run" / "metrics.jsonl").read_text().splitlines()[1:])
    return work.figures(sum(step["seconds"] for step in steps))


def ours_while_training(work, folder):
    """Like `ours`, with the peak of memory from the start of the second step to the end of the last."""
    if work.device == "cpu":
        # glibc otherwise keeps what has been freed, and the peak would be the allocator's and not the tensors'.
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 65536)
    elif int(os.environ.get("WORLD_SIZE", 1)) > torch.cuda.device_count():
        share_the_first_gpu(None)
    run_step = loop.run_step
    peaks = []

    def measured_step(job, strategy, step, *args):
        if step == 2:
            _reset_peak(work.device)
        result = run_step(job, strategy, step, *args)
        peaks.append(_peak(work.device))
        return result

    loop.run_step = measured_step
    return ours(work, folder) | {"peak": peaks[-1]}


def planned_and_used(work, folder):
    """The peak of tensors that `safetrain plan` expects, beside what torch and the driver have held for the steps."""
    assert main(["plan", *_settings(work, folder), f"output_dir={folder / 'plan'}"]) == 0
    planned = json.loads((folder / "plan" / "plan.json").read_text())["configured"]["device_bytes"]
    allocated = ours_while_training(work, folder)["peak"]
    free, total = torch.cuda.mem_get_info()
    return {
        "planned_bytes": planned,
        "allocated_bytes": allocated,
        "reserved_bytes": torch.cuda.max_memory_reserved(),
        "context_bytes": total - free - torch.cuda.memory_reserved(),
    }


def _reset_peak(device):
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")


def _peak(device):
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _usual(folder, device="cpu"):
    return [f"output_dir={folder / 'run'}", f"data.cache_dir={folder / 'cache'}", f"device={device}", "nproc=1"]


def trainer(work, folder):
    ends = []

    class Clock(hf.TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(work.now())

    collator = work.collator()
    parts = int(os.environ.get("WORLD_SIZE", 1))
    settings = {"per_device_train_batch_size": len(work.batches[0]) // parts, "train_sampling_strategy": "sequential"}
    settings |= {"use_cpu": work.device == "cpu", "bf16": work.device == "cuda", "disable_tqdm": True}
    args = hf.TrainingArguments(folder, num_train_epochs=1, save_strategy="no", report_to=[], **settings)
    model = work.build()
    rows = datasets.Dataset.from_list([row for batch in work.batches for row in batch])
    model.config.use_cache = False
    hf.Trainer(model, args, collator, rows, callbacks=[Clock]).train()
    return work.figures(ends[-1] - ends[0])


def bare(work, folder):
    model = work.build().to(work.device).train()
    collator = work.collator()
    ends = []
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, weight_decay=0, fused=True)
    for batch in [collator(rows) for rows in work.batches]:
        with torch.autocast(work.device, torch.bfloat16, enabled=work.device == "cuda"):
            loss = model(**batch.to(work.device)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        ends.append(work.now())
    return work.figures(ends[-1] - ends[0])


def _timed(owner, name, seconds):
    plain = getattr(owner, name)

    def timed(*args):
        started = time.perf_counter()
        result = plain(*args)
        seconds.append(time.perf_counter() - started)
        return result

    setattr(owner, name, timed)


def scanning(settings, folder):
    """The middle one of three scans, and of three times the bare minimum and maximum."""
    seconds = []
    parts = []
    for name in ("read", "violations", "findings"):
        _timed(Scan, name, parts)
    for _ in range(3):
        assert main(["prepare", *settings, *_usual(folder)]) == 0
        seconds.append(sum(parts))
        parts.clear()
    ids = pc.list_flatten(pq.read_table(settings[1].removeprefix("data="), columns=["input_ids"])["input_ids"])
    bare_seconds = []
    for _ in range(3):
        started = time.perf_counter()
        pc.min_max(ids)
        bare_seconds.append(time.perf_counter() - started)
    return {"ours": sorted(seconds)[1], "bare": sorted(bare_seconds)[1]}


def tokenising(settings, folder):
    seconds = []
    (model, data) = (each.partition("=")[2] for each in settings[:2])
    _timed(BaseTask, "encode", seconds)
    assert main(["prepare", *settings, *_usual(folder), "data.validation_fraction=0"]) == 0
    rows = datasets.Dataset.from_csv(data, cache_dir=str(folder))
    tokenizer = hf.AutoTokenizer.from_pretrained(model)
    started = time.perf_counter()
    rows.map(lambda some: tokenizer(some["text"], truncation=True), batched=True)
    return {"ours": sum(seconds), "map": time.perf_counter() - started}


def to_step_1(settings, folder):
    """With the libraries already imported. Memory is the peak of what no file backs."""
    process = psutil.Process()
    peaks = []
    plain = loop.run_step
    figures = {}

    def watch():
        while not figures:
            memory = process.memory_info()
            peaks.append(memory.rss - memory.shared)
            time.sleep(0.01)

    def run_step(*args):
        figures.update(seconds=time.perf_counter() - started, peak=max(peaks))
        return plain(*args)

    loop.run_step = run_step
    started = time.perf_counter()
    threading.Thread(target=watch, daemon=True).start()
    assert main([*settings, *_usual(folder), "train.max_steps=1", "eval.max_rows=8"]) == 0
    return figures


def run(side, work, folder, environment):
    os.environ.update(environment)
    if side is trainer and not environment:
        # A Trainer alone would take every GPU, and safetrain is measured on one.
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    if "OMP_NUM_THREADS" in environment:
        torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    figures = side(work, folder)
    if environment.get("RANK", "0") == "0":
        Path(folder, "figures.json").write_text(json.dumps(figures))
