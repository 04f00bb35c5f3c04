"""A short run on real data for preferences, retrieval, speech and images, with intervals and the untuned model's score.

python -m benchmarks.composite_tasks DATA [NAME ...]
"""

import json
import os
import shlex
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import soundfile
import transformers as hf

from safetrain.cli.main import main
from safetrain.findings import Report

BASH = "data=nl2bash/train.jsonl data.validation=nl2bash/test.jsonl"
GPT = "model=distilbert/distilgpt2"
# The metric, the model with its data, and the settings of training.
RUNS = {
    "embedding": (
        "ndcg_at_10",
        f"model=minilm {BASH}",
        "train.max_steps=40",
    ),
    "reranking": (
        "ndcg_at_10",
        f"model=cross-encoder/ms-marco-MiniLM-L6-v2 {BASH} eval.max_rows=200",
        "train.max_steps=50",
    ),
    "whisper": (
        "wer",
        "model=openai/whisper-tiny data=speechocean/train data.validation=speechocean/test data.source_lang=en",
        "data.lower_case=true train.epochs=1 train.batch_size=8 train.lr=1e-5 'train.freeze=[model.encoder]'",
    ),
    "ctc": (
        "wer",
        "model=facebook/wav2vec2-base-960h data=speechocean/train data.validation=speechocean/test",
        "train.max_steps=8 train.batch_size=8 'train.freeze=[wav2vec2.feature_extractor]'",
    ),
    "reward": (
        "accuracy",
        "model=google/bert_uncased_L-2_H-128_A-2 data=pandalm/train.jsonl data.validation=pandalm/test.jsonl",
        "train.epochs=2 train.batch_size=16 train.lr=3e-4",
    ),
    "dpo": (
        "reward_accuracy",
        f"{GPT} data=pandalm/train.jsonl data.validation=pandalm/test.jsonl eval.max_rows=40",
        "train.max_steps=8 train.batch_size=8 train.lr=1e-5",
    ),
    "kto": (
        "reward_accuracy",
        f"{GPT} data=taskmaster_feedback/train.jsonl data.validation=taskmaster_feedback/test.jsonl"
        " eval.max_rows=60 data.max_length=160 data.overlong=truncate_left",
        "train.max_steps=6 train.batch_size=8 train.lr=1e-5 preference.undesirable_weight=4",
    ),
    "images": (
        "token_accuracy",
        "model=HuggingFaceTB/SmolVLM-256M-Instruct data=nlvr/train.jsonl data.validation=nlvr/test.jsonl"
        " eval.max_rows=8 model.processor.do_image_splitting=false",
        "train.max_steps=4 train.batch_size=2 adapter=lora adapter.merge=true train.freeze_vision=true",
    ),
}


def check_pipeline(report, model):
    """The export must write, through `pipeline`, what the validation did."""
    served = hf.pipeline("automatic-speech-recognition", model)
    options = {"generate_kwargs": {"num_beams": 1}} if served.model.can_generate() else {}
    for mistake in report.mistakes[:3]:
        clip = soundfile.read(f"speechocean/test/{mistake['input']}", dtype="float32")[0]
        assert served(clip, **options)["text"].strip() == mistake["given"], mistake


def measure(name):
    metric, common, training = RUNS[name]
    with tempfile.TemporaryDirectory() as folder:
        usual = ["nproc=1", "checkpoint.keep=0", "checks.dry_run=false", "eval.every=1000", "eval.generate=false"]
        with redirect_stdout(sys.stderr):
            assert main([*shlex.split(f"{common} {training}"), *usual, f"output_dir={folder}"]) == 0
        report = Report.from_dict(json.loads(Path(folder, "report.json").read_text()))
        report.headline = metric
        print(f"| {name} | {report.result_of('validation')} |", flush=True)
        if metric == "wer":
            check_pipeline(report, f"{folder}/model")


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    for each in sys.argv[2:] or RUNS:
        measure(each)
