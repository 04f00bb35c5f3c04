"""Kill a run with SIGKILL at seeded moments, type the same command, and compare the model's bytes.

python -m benchmarks.crashes [KILLS]
"""

import os
import random
import signal
import sys
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path

import transformers as hf

from safetrain.training import loop
from tests.support import models, rows
from tests.support.faults import on_file_operations
from tests.support.outcome import Outcome
from tests.support.ranks import run_ranks

STEPS = 15
FILE_OPERATIONS = 60
LAYOUTS = [("ddp", 1), ("ddp", 1), ("ddp", 2), ("fsdp", 2), ("zero2", 2), ("zero3", 2)]


@dataclass
class Kill:
    """Rank 0 at one of its file operations after the first step; or, with none, any rank some time into a step."""

    folder: Path
    rank: int
    operation: int | None
    step: int
    delay: float

    def __call__(self, rank):
        plain = loop.run_step
        seen = []

        def die(where):
            Path(f"{self.folder}.killed").write_text(where)
            os.kill(os.getpid(), signal.SIGKILL)

        def count(operation):
            seen.extend([operation] * ("metrics.jsonl" not in operation))
            if len(seen) == self.operation:
                die(f"in a save, before {operation.partition('-')[0]}")

        def run_step(job, strategy, step, *args):
            if self.operation and step == 1:
                on_file_operations(self.folder, count)
            elif not self.operation and step == self.step:
                threading.Timer(self.delay, die, [f"{self.delay * 1000:.0f} ms into step {step}"]).start()
            return plain(job, strategy, step, *args)

        if rank == self.rank:
            loop.run_step = run_step


def trials(work, seeds):
    """For each seed: the layout, where the run was killed, and whether it then ended as an uninterrupted one does."""
    model = models.save(work / "bert", hf.BertModel, models.bert_config(), models.tokenizer())
    job = [
        f"model={model}",
        f"data={rows.write_csv(work / 'rows.csv', rows.labelled(44))}",
        *models.DROPOUT,
        "device=cpu",
    ]
    job += [
        f"data.cache_dir={work / 'cache'}",
        "train.batch_size=8",
        "train.lr=1e-2",
        "checkpoint.every=2",
        "checks.dry_run=false",
    ]

    def run(name, strategy, ranks, kill=None):
        statuses, output = run_ranks([*job, f"strategy={strategy}", f"output_dir={work / name}"], ranks, kill)
        return Outcome(max(statuses, key=abs), output, work / name)

    def result(outcome):
        return (outcome.model / "model.safetensors").read_bytes(), [(s["step"], s["loss"]) for s in outcome.steps]

    expected = {}
    for seed in seeds:
        rng = random.Random(seed)
        layout = LAYOUTS[seed % len(LAYOUTS)]
        in_save = rng.random() < 0.6
        if layout not in expected:
            expected[layout] = result(run(f"whole{seed}", *layout).expect(0))
        moment = (0, rng.randint(1, FILE_OPERATIONS)) if in_save else (rng.randrange(layout[1]), None)
        killed = run(
            f"run{seed}", *layout, Kill(work / f"run{seed}", *moment, rng.randint(1, STEPS - 1), rng.random() / 50)
        )
        assert killed.status != 0, "the run was not killed"
        again = run(f"run{seed}", *layout)
        yield layout, (work / f"run{seed}.killed").read_text(), again.status == 0 and result(again) == expected[layout]


if __name__ == "__main__":
    from benchmarks import crashes  # So that the ranks can import Kill by name.

    results = []
    with tempfile.TemporaryDirectory() as folder:
        for (strategy, ranks), where, same in crashes.trials(Path(folder), range(int([*sys.argv, 50][1]))):
            results.append((where.startswith("in a save"), same))
            print(f"{strategy} on {ranks}: killed {where}: {'bit-identical' if same else 'DIFFERENT'}", flush=True)
    in_saves, identical = map(sum, zip(*results, strict=True))
    print(f"\n{identical} of {len(results)} bit-identical; {in_saves} were killed inside a save")
    sys.exit(identical < len(results))
