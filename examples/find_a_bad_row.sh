#!/usr/bin/env bash
# One token id out of range among 500 tokenised rows: first the finding, then the run that its fix allows.
set -euo pipefail
cd "$(mktemp -d)"

python - <<'PYTHON'
import json
import random

random.seed(0)
with open("train.jsonl", "w") as file:
    for row in range(500):
        words = [2204 if row % 2 else 2919, *random.choices(range(2000, 9000), k=8)]  # "good" or "bad", then noise
        if row == 137:
            words[3] = 50300
        print(json.dumps({"input_ids": [101, *words, 102], "labels": row % 2}), file=file)
PYTHON

run=(safetrain model=google/bert_uncased_L-2_H-128_A-2 data=train.jsonl train.lr=1e-3)
"${run[@]}" || echo "exit status $?"
"${run[@]}" checks.bad_rows=skip
