"""Seeded rows, and files that hold them."""

import csv
import json
import random

from tests.support.models import END, SPECIALS, START, VOCAB, WORDS


def sentence(rng, longest=12):
    return " ".join(rng.choices(WORDS[3:], k=rng.randint(2, longest)))


def labelled(count, classes=("ham", "spam", "eggs"), seed=0, longest=12):
    """The first word gives the class away."""
    rng = random.Random(seed)
    kinds = [i % len(classes) for i in range(count)]
    return [{"text": f"{WORDS[kind]} {sentence(rng, longest)}", "label": classes[kind]} for kind in kinds]


def pairs(count, seed=0):
    rng = random.Random(seed)
    return [{"source": sentence(rng), "target": sentence(rng, 6)} for _ in range(count)]


def token_ids(rng, length=None):
    inner = length - 2 if length else rng.randint(2, 12)
    return [START, *rng.choices(range(len(SPECIALS), VOCAB), k=inner), END]


def tokenised(count, seed=0):
    rng = random.Random(seed)
    return [{"input_ids": token_ids(rng), "labels": i % 2} for i in range(count)]


def masked(count, seed=0):
    """Rows for masked LM whose numbers of targets differ widely."""
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        ids, share = token_ids(rng), rng.choice([0.1, 0.9])
        hidden = [i == 1 or rng.random() < share for i in range(len(ids))]
        inputs = [4 if hide else token for token, hide in zip(ids, hidden, strict=True)]
        rows.append({"input_ids": inputs, "labels": [t if h else -100 for t, h in zip(ids, hidden, strict=True)]})
    return rows


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_csv(path, rows):
    with path.open("w", newline="") as stream:
        writer = csv.DictWriter(stream, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path
