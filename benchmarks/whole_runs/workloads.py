"""The jobs that both sides run: a model, a sample of a public data set, and the peer's settings that may be fastest."""

import csv
import json
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path


def _banking(data, split):
    with (data / "banking77" / f"{split}.csv").open(newline="", encoding="utf-8") as file:
        return [{"text": row["text"], "label": row["category"]} for row in csv.DictReader(file)]


def _wikitext(data, split):
    lines = (data / "wikitext2" / {"train": "test.txt", "test": "valid.txt"}[split]).read_text("utf-8").splitlines()
    return [{"text": line.strip()} for line in lines if line.strip()]


def _commands(data, split):
    pairs = map(json.loads, (data / "nl2bash" / f"{split}.jsonl").read_text("utf-8").splitlines())
    return [{"prompt": pair["query"], "completion": pair["positive"]} for pair in pairs]


def _chats(data, split):
    return [
        {
            "messages": [
                {"role": "user", "content": row["prompt"]},
                {"role": "assistant", "content": row["completion"]},
            ]
        }
        for row in _commands(data, split)
    ]


@dataclass(frozen=True)
class Workload:
    """One epoch of `steps` steps, then one validation. `peer_settings` are arguments of the peer's script, by name."""

    task: str
    model: str
    read: Callable[[Path, str], list]
    batch_size: int
    steps: int
    validation_rows: int
    lr: float
    metric: str
    peer_settings: dict
    max_length: int = 128
    lora: bool = False
    ranks: int = 1

    def write(self, data, folder):
        """Writes a fixed random sample of each split, and returns the two files."""
        counts = {"train": self.batch_size * self.steps, "test": self.validation_rows}
        for split, count in counts.items():
            rows = random.Random(0).sample(self.read(data, split), count)
            (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return [folder / f"{split}.jsonl" for split in counts]


GROUPED = {"train_sampling_strategy": "group_by_length"}
TRAINER = {
    "its defaults": {},
    "group_by_length": GROUPED,
    "batch_rebalance": {"train_sampling_strategy": "batch_rebalance", "gradient_accumulation_steps": 2},
}
UNCHECKPOINTED = {"gradient_checkpointing": False}
TRL = {
    "its defaults": {},
    "no checkpointing": UNCHECKPOINTED,
    "no checkpointing, group_by_length": UNCHECKPOINTED | GROUPED,
    "no checkpointing, padding_free": UNCHECKPOINTED | {"padding_free": True, "max_length": None},
}
CLASSIFICATION = Workload(
    "classification",
    "sentence-transformers/all-MiniLM-L6-v2",
    _banking,
    batch_size=32,
    steps=150,
    validation_rows=500,
    lr=2e-4,
    metric="accuracy",
    peer_settings=TRAINER,
)
WORKLOADS = {
    "classification": CLASSIFICATION,
    "masked": Workload(
        "masked_lm",
        # Its head and its layers are of like size, as in roberta-base. The head starts untrained on both sides.
        "sentence-transformers/all-MiniLM-L6-v2",
        _wikitext,
        batch_size=8,
        steps=100,
        validation_rows=160,
        lr=5e-4,
        metric="loss",
        peer_settings=TRAINER,
        max_length=96,
    ),
    "completion": Workload(
        "causal_lm",
        "distilbert/distilgpt2",
        _commands,
        batch_size=4,
        steps=100,
        validation_rows=80,
        lr=1e-4,
        metric="loss",
        peer_settings=TRAINER | {"flattening": {"flatten": True}},
        max_length=256,
    ),
    "chat": Workload(
        "causal_lm",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        _chats,
        batch_size=4,
        steps=100,
        validation_rows=60,
        lr=5e-4,
        metric="loss",
        peer_settings=TRL,
        max_length=256,
        lora=True,
    ),
    "two_ranks": replace(CLASSIFICATION, ranks=2),
}
