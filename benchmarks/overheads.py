"""What safetrain's own parts cost beside the bare libraries, as ratios within one run.

python -m benchmarks.overheads DATA_FOLDER [--device cuda] [--repeats 3] [--only scan ...]
"""

import argparse
import csv
import json
import multiprocessing
import os
import random
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import transformers as hf

from benchmarks import timed_steps
from safetrain.cli.launch import rank_environment
from tests.support.programs import free_port

ROBERTA = "distilbert/distilroberta-base"
TINY = "google/bert_uncased_L-2_H-128_A-2"
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["benchmarks.timed_steps", "safetrain.commands.execute", "transformers.trainer"])


def measure(side, work, ranks=1):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        port = {"MASTER_PORT": str(free_port())}
        places = (
            [rank_environment(rank, ranks, folder / "store") | port for rank in range(ranks)] if ranks > 1 else [{}]
        )
        places = [{key: value for key, value in each.items() if "LAUNCHER_PID" not in key} for each in places]
        # An import may start CUDA, which does not survive a fork.
        context = multiprocessing.get_context("spawn") if getattr(work, "device", None) == "cuda" else CONTEXT
        processes = [context.Process(target=timed_steps.run, args=(side, work, folder, each)) for each in places]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        if not (folder / "figures.json").exists():
            sys.exit((folder / "log").read_text())
        return json.loads((folder / "figures.json").read_text())


def ratio(above, below, key="cost"):
    """The median over repeats, and their range."""
    each = [first[key] / second[key] for first, second in zip(above, below, strict=True)]
    return f"{median(each):.2f}x ({min(each):.2f} to {max(each):.2f})"


def say(what, result):
    print(f"| {what} | {result} |", flush=True)


def banking(data):
    with (data / "banking77" / "train.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def encoded(name, data):
    """The model, the task, the rows, the rows of a step, and the steps to time."""
    tokenizer = hf.AutoTokenizer.from_pretrained(ROBERTA)
    rng = random.Random(0)
    if name == "masked":
        lines = [line for line in (data / "wikitext2" / "valid.txt").read_text("utf-8").splitlines() if line.strip()]
        rows = []
        for ids in tokenizer(lines, truncation=True, max_length=256)["input_ids"]:
            hide = [0 < at < len(ids) - 1 and rng.random() < 0.15 for at in range(len(ids))]
            masked = np.where(hide, tokenizer.mask_token_id, ids).tolist()
            rows.append({"input_ids": masked, "labels": np.where(hide, ids, -100).tolist()})
        return ROBERTA, "masked_lm", rows, 16, 2
    table = banking(data)
    classes = sorted({row["category"] for row in table})
    ids = tokenizer([row["text"] for row in table])["input_ids"]
    rows = [{"input_ids": each, "labels": classes.index(row["category"])} for each, row in zip(ids, table, strict=True)]
    return ROBERTA, "classification", rows, 32, 5


def lengths(batch):
    return [len(row["input_ids"]) for row in batch]


def typical(rows, order, size, steps):
    """Evenly spaced batches of an epoch when it is sorted by their width, after the narrowest for a warm-up."""
    epoch = sorted(
        ([rows[at] for at in order[start : start + size]] for start in range(0, len(order) - size, size)),
        key=lambda batch: (max(lengths(batch)), sum(lengths(batch))),
    )
    return [epoch[0], *(epoch[int((nth + 0.5) * len(epoch) / steps)] for nth in range(steps))]


def unpadded(batch):
    """As many rows and tokens, in rows of one length."""
    length = sum(lengths(batch)) // len(batch)
    flat = {key: [value for row in batch for value in row[key]] for key in batch[0] if isinstance(batch[0][key], list)}
    return [
        row | {key: each[nth * length : (nth + 1) * length] for key, each in flat.items()}
        for nth, row in enumerate(batch)
    ]


def workload(name, args):
    model, task, rows, size, steps = encoded(name, args.data)
    hf.set_seed(0)
    steps *= 10 if args.device == "cuda" else 1
    return timed_steps.Work(model, task, typical(rows, np.random.permutation(len(rows)), size, steps), args.device)


def ddp_memory(args):
    """Both sides have the same passes, and several in a step, as a run that is short of memory does."""
    work = replace(workload("masked", args), settings=["train.micro_batch_tokens=512", "checkpoint.keep=0"])
    pairs = [[measure(timed_steps.ours_while_training, work, ranks) for ranks in (2, 1)] for _ in range(args.repeats)]
    result = ratio(*zip(*pairs, strict=True), "peak")
    say("Peak memory of a DDP rank against one process, masked", result)


def equal_rows(args):
    work = workload("classification", args)
    work = replace(work, batches=[unpadded(work.batches[len(work.batches) // 2])] * (len(work.batches) + 1))
    pairs = [[measure(side, work) for side in (timed_steps.ours, timed_steps.bare)] for _ in range(args.repeats)]
    say("Equal-length rows: step time against a bare torch loop", ratio(*zip(*pairs, strict=True)))


def scan(args):
    count = 1_000_000
    path = args.scratch / "ids.parquet"
    ids = np.random.default_rng(0).integers(1000, 30000, count * 128, np.int32)
    columns = {"input_ids": ids, "attention_mask": np.ones(len(ids), np.int8)}
    columns = {name: pa.FixedSizeListArray.from_arrays(each, 128) for name, each in columns.items()}
    pq.write_table(
        pa.table({**columns, "labels": np.arange(count) % 2}), path, compression="none", row_group_size=65536
    )
    figures = measure(
        timed_steps.scanning,
        [f"model={TINY}", f"data={path}", "data.validation_fraction=0", "checks.allow=[tokenizer-mismatch]"],
    )
    result = f"{figures['ours'] / figures['bare']:.0f}x ({figures['ours']:.2f} s and {figures['bare']:.3f} s)"
    say("Scan of a million rows of 128 tokens against Arrow's min and max", result)


def raw_rows(args, count):
    table = banking(args.data)
    path = args.scratch / f"{count}.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        rows = ((f"{table[at % len(table)]['text']} {at}", table[at % len(table)]["category"]) for at in range(count))
        csv.writer(file).writerows([("text", "label"), *rows])
    return f"data={path}"


def tokenise(args):
    settings = [f"model={ROBERTA}", raw_rows(args, 100_000)]
    runs = [measure(timed_steps.tokenising, settings) for _ in range(args.repeats)]
    say(
        "Tokenising against `datasets.map`",
        ratio(*([{"cost": run[key]} for run in runs] for key in ("map", "ours"))),
    )


def scale(args):
    small, large = (
        measure(timed_steps.to_step_1, [f"model={TINY}", raw_rows(args, count)]) for count in (10**5, 10**6)
    )
    seconds = f"{large['seconds'] / small['seconds']:.1f}x ({small['seconds']:.1f} s and {large['seconds']:.1f} s)"
    say("From 100 thousand raw rows to a million: time to step 1", seconds)
    say(
        "The same: growth of memory that no file backs",
        f"{(large['peak'] - small['peak']) / 1e6:.0f} MB",
    )


PARTS = {part.__name__: part for part in (ddp_memory, equal_rows, scan, tokenise, scale)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = parser.parse_args()
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    print("| Measure | Result |\n|---|---|")
    for part in arguments.only:
        with tempfile.TemporaryDirectory() as scratch:
            arguments.scratch = Path(scratch)
            PARTS[part](arguments)
