"""How many flipped labels `safetrain audit` finds in banking77, and how many cleanlab finds from the same folds.

python -m benchmarks.audit DATA_FOLDER [--seed N] [SETTINGS...]

It needs `pip install cleanlab`, which gets the probabilities that the audit's own models gave.
"""

import argparse
import csv
import random
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import numpy as np
from cleanlab.rank import get_label_quality_scores

from safetrain.cli.main import main
from safetrain.commands import audit

ROWS = 2000
FLIPS = 80


def write_flipped(source: Path, path: Path, seed: int) -> set[int]:
    """Each flipped row gets any other class."""
    rng = random.Random(seed)
    with source.open(newline="", encoding="utf-8") as stream:
        rows = rng.sample(list(csv.DictReader(stream)), ROWS)
    names = sorted({row["category"] for row in rows})
    flipped = rng.sample(range(ROWS), FLIPS)
    for at in flipped:
        rows[at]["category"] = rng.choice([name for name in names if name != rows[at]["category"]])
    with path.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.DictWriter(stream, ["text", "category"])
        writer.writeheader()
        writer.writerows(rows)
    return set(flipped)


def run_audit(data: Path, folder: Path, settings: list[str]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Returns the labels, and the folds' probabilities before and after the bag of words is blended in."""
    command = ["audit", "model=minilm", f"data={data}", f"output_dir={folder}", *settings]
    with mock.patch.object(audit, "blended", wraps=audit.blended) as blended, redirect_stdout(sys.stderr):
        assert main(command) == 0
    tuned, words, labels = blended.call_args.args
    return labels, {"fine-tuned": tuned, "blended": audit.blended(tuned, words, labels)[0]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("settings", nargs="*")
    arguments = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        flipped = write_flipped(arguments.data / "banking77/train.csv", folder / "flipped.csv", arguments.seed)
        started = time.perf_counter()
        labels, probabilities = run_audit(folder / "flipped.csv", folder / "audit", arguments.settings)
        seconds = time.perf_counter() - started
        with (folder / "audit/suspects.csv").open(newline="", encoding="utf-8-sig") as stream:
            rankings = {"safetrain audit": [int(row["row"]) for row in csv.DictReader(stream)]}
    print(f"{seconds:.0f} s")
    for name, own in probabilities.items():
        for method in ("self_confidence", "normalized_margin", "confidence_weighted_entropy"):
            rankings[f"cleanlab, {name}, {method}"] = np.argsort(get_label_quality_scores(labels, own, method=method))
    for name, ranking in rankings.items():
        found = len(flipped & set(ranking[:FLIPS]))
        print(f"| {name} | {found} of {FLIPS} | {found / FLIPS:.1%} |")
