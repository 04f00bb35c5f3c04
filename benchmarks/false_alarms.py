"""Every finding on healthy pairings of real data and pretrained models.

python -m benchmarks.false_alarms DATA_FOLDER
"""

import csv
import json
import os
import shlex
import sys
import tempfile
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path

import transformers as hf

import safetrain
from benchmarks.tasks import RUNS

MORE = [
    "model=distilbert/distilroberta-base data=banking77",
    "model=distilbert/distilgpt2 data=wikitext2 data.split=valid",
]
ROWS = 400


def commands():
    for settings in [*(run[2] for run in RUNS.values()), *MORE]:
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(StringIO()), redirect_stderr(StringIO()):
            report = safetrain.train(["check", *shlex.split(settings), "train.batch_size=2", f"output_dir={folder}"])
        yield settings, report


def scripts():
    """As people write them with transformers' own collators, on an even sample of each file."""

    def sample(rows):
        return rows[:: max(len(rows) // ROWS, 1)]

    def lines(name):
        return Path(name).read_text("utf-8").splitlines()

    with Path("banking77/train.csv").open(newline="", encoding="utf-8") as file:
        table = list(csv.DictReader(file))
    classes = sorted({row["category"] for row in table})
    for name in ("sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilroberta-base"):
        tokenizer = hf.AutoTokenizer.from_pretrained(name)
        rows = [
            {"id": at, "text": row["text"], **tokenizer(row["text"]), "label": classes.index(row["category"])}
            for at, row in enumerate(sample(table))
        ]
        model = hf.AutoModelForSequenceClassification.from_pretrained(name, num_labels=len(classes))
        yield f"check: {name}, banking77", safetrain.check(model, rows, tokenizer)

    rows = [
        tokenizer(line, truncation=True, max_length=64) for line in sample(lines("wikitext2/valid.txt")) if line.strip()
    ]
    model = hf.AutoModelForMaskedLM.from_pretrained(name)
    collator = hf.DataCollatorForLanguageModeling(tokenizer)
    yield f"check: {name}, wikitext2", safetrain.check(model, rows, tokenizer, collator)

    tokenizer = hf.AutoTokenizer.from_pretrained(name := "distilbert/distilgpt2", pad_token="<|endoftext|>")
    texts = [
        f"{row['question']}\n{row['answer']}<|endoftext|>"
        for row in map(json.loads, sample(lines("gsm8k/train.jsonl")))
    ]
    rows = [{"input_ids": ids, "labels": ids} for ids in tokenizer(texts)["input_ids"]]
    model = hf.AutoModelForCausalLM.from_pretrained(name)
    collator = hf.DataCollatorForSeq2Seq(tokenizer)
    yield f"check: {name}, gsm8k", safetrain.check(model, rows, tokenizer, collator, batch_size=2)

    tokenizer = hf.AutoTokenizer.from_pretrained(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
    chats = [json.loads(line)["messages"] for line in lines("chat_messages/chat_validation.jsonl")]
    rows = [{"input_ids": ids, "labels": ids} for ids in tokenizer.apply_chat_template(chats)["input_ids"]]
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    collator = hf.DataCollatorForSeq2Seq(tokenizer)
    yield f"check: {name}, chat_messages", safetrain.check(model, rows, tokenizer, collator, batch_size=2)

    tokenizer = hf.AutoTokenizer.from_pretrained(name := "google-t5/t5-small")
    pairs = sample(
        list(zip(lines("ntrex/newstest2019-src.eng.txt"), lines("ntrex/newstest2019-ref.deu.txt"), strict=True))
    )
    rows = [tokenizer(source, text_target=target) for source, target in pairs]
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(name)
    yield (
        f"check: {name}, ntrex",
        safetrain.check(model, rows, tokenizer, hf.DataCollatorForSeq2Seq(tokenizer, model), batch_size=4),
    )


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    counts = Counter()
    pairings = 0
    for source in (scripts, commands):
        for title, report in source():
            pairings += 1
            print(f"{title}: {report.status}", flush=True)
            for finding in report.findings:
                counts[finding.severity] += 1
                print(f"    {finding.severity}[{finding.code}]: {finding.message}", flush=True)
    print(
        f"\n{pairings} healthy pairings: {counts['error']} errors, {counts['warning']} warnings, {counts['note']} notes"
    )
    sys.exit(counts["error"] > 0)
