"""One short run for each task on real data, beside its baseline: `python -m benchmarks.tasks DATA_FOLDER [NAME ...]`.

DATA_FOLDER holds the public data sets that docs/benchmarks.md lists, a folder each.
"""

# ruff: noqa: E501
import json
import os
import shlex
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np

from safetrain.cli.main import main
from safetrain.commands.preflight.preparation import prepare_rows
from safetrain.config.compose import ConfigFile, compose
from safetrain.config.validate import validate
from safetrain.data.locating.locate import locate
from safetrain.findings import Report

TINY = "model=google/bert_uncased_L-2_H-128_A-2"
GPT = "model=distilbert/distilgpt2"
NTREX = "data=ntrex/newstest2019-ref.deu.txt data.target_file=ntrex/newstest2019-src.eng.txt"
# Each run's metric, its baseline, what it trains on, and how.
RUNS = {
    "sms_spam": ("accuracy", "majority", f"{TINY} data=sms_spam", "train.epochs=1 train.lr=1e-3"),
    "entailment": ("accuracy", "majority", "model=minilm data=sick data.label=entailment_judgment", "train.epochs=1"),
    "goemotions": ("micro_f1", "majority", f"{TINY} data=goemotions data.labels=goemotions/emotions.txt", "train.epochs=2 train.lr=5e-4"),
    "relatedness": ("rmse", "mean", "model=minilm data=sick data.label=relatedness_score", "train.epochs=1"),
    "wnut17": ("f1", "untrained", f"{TINY} data=wnut17", "train.epochs=4 train.lr=1e-3"),
    "xquad": ("f1", "untrained", f"{TINY} data=xquad data.max_length=256", "train.epochs=4 train.lr=1e-3"),
    "wikitext2": ("loss", "untrained", f"{TINY} data=wikitext2/valid.txt data.block_size=128", "train.epochs=1 train.lr=1e-3"),
    "gsm8k": ("loss", "untrained", f"{GPT} data=gsm8k/train.jsonl eval.max_rows=40", "train.max_steps=20 train.batch_size=4 train.lr=2e-4"),
    "chat": ("loss", "untrained", "model=smollm2 data=chat_messages adapter=lora eval.max_rows=20", "train.max_steps=15 train.batch_size=4"),
    "ntrex": ("loss", "untrained", f"model=t5 {NTREX} 'data.prefix=translate German to English: ' eval.max_rows=32", "train.max_steps=20 train.batch_size=8"),
    "omniglot": ("accuracy", "majority", "model=facebook/dinov2-small data=omniglot adapter=head", "train.epochs=2 train.batch_size=8"),
    "fsdd": ("accuracy", "majority", "model=facebook/wav2vec2-base-960h data=fsdd 'data.label_pattern=^(.)_' adapter=head", "train.epochs=2 train.batch_size=8 train.lr=5e-3"),
}  # fmt: skip


def trained(command, metric):
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        if main([*shlex.split(command), f"output_dir={folder}", "nproc=1"]):
            sys.exit(f"failed: safetrain {command}")
        return json.loads((Path(folder) / "report.json").read_text())["metrics"]["validation"][metric]


def baseline(kind, command, metric):
    if kind == "untrained":
        return trained(f"{command} train.lr=0 train.max_steps=1 train.batch_size=1 checks.dry_run=false", metric)
    config = validate(compose(shlex.split(command), ConfigFile()))
    splits = prepare_rows(config, locate(config.data), Report(), []).splits
    train, held_out = (np.array(splits[name].column("labels").to_pylist()) for name in ("train", "validation"))
    if kind == "mean":
        return np.sqrt(np.mean((held_out - train.mean()) ** 2))
    if train.ndim == 1:
        return np.mean(held_out == np.bincount(train).argmax())
    return 2 * held_out[:, train.sum(axis=0).argmax()].sum() / (held_out.sum() + len(held_out))


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    print("| Command | Validation | Baseline |\n|---|---|---|")
    for name in sys.argv[2:] or RUNS:
        metric, kind, data, training = RUNS[name]
        before = baseline(kind, data, metric)
        after = trained(f"{data} {training}", metric)
        print(f"| `{data} {training}` | {metric} {after:.3f} | {kind} {before:.3f} |", flush=True)
