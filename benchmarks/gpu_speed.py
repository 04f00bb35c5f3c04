"""Speed and memory on a GPU, on random weights of real sizes and random rows. Nothing is downloaded.

python -m benchmarks.gpu_speed PART [--tiny]   prints one JSON object
"""

import argparse
import json
import os
import sys
import tempfile
from dataclasses import replace
from functools import partial
from statistics import median

import numpy as np
import torch
import transformers as hf

from benchmarks import timed_steps
from benchmarks.overheads import measure, typical
from safetrain.planning.machine import CUDA_CONTEXT_BYTES, FRAGMENTATION

# The sizes of roberta-base and of Qwen2.5-0.5B. Both fit a card of 24 GB under the Trainer too.
ENCODER = hf.RobertaConfig(vocab_size=50265, max_position_embeddings=514, type_vocab_size=1)
DECODER = hf.Qwen2Config(
    vocab_size=151936,
    hidden_size=896,
    intermediate_size=4864,
    num_hidden_layers=24,
    num_attention_heads=14,
    num_key_value_heads=2,
    tie_word_embeddings=True,
    pad_token_id=1,
    bos_token_id=0,
    eos_token_id=2,
)
TINY = {"vocab_size": 200, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
# The task, the model, the rows of a step and the median length of a row.
WORKLOADS = {
    "classification": ("classification", ENCODER, 64, 60),
    "masked": ("masked_lm", ENCODER, 32, 150),
    "completion": ("causal_lm", DECODER, 8, 200),
}
STEPS = 30
REPEATS = 2


def random_row(task, vocab_size, length, rng):
    ids = np.array([0, *rng.integers(5, vocab_size, length - 2), 2])
    if task == "classification":
        return {"input_ids": ids.tolist(), "labels": int(rng.integers(77))}
    if task == "causal_lm":
        return {"input_ids": ids.tolist(), "labels": np.where(np.arange(length) < length // 3, -100, ids).tolist()}
    hidden = rng.random(length) < 0.15
    hidden[1] = True
    return {"input_ids": np.where(hidden, 4, ids).tolist(), "labels": np.where(hidden, ids, -100).tolist()}


def workload(name, folder, tiny):
    """Returns the work on random batches, and on batches that are grouped by length."""
    task, config, size, median_length = WORKLOADS[name]
    steps = STEPS
    if tiny:
        settings = {key: value for key, value in config.to_dict().items() if key != "layer_types"}
        config = type(config)(**settings | TINY)
        size = 8
        median_length = 12
        steps = 3
    hf.set_seed(0)
    auto_class = hf.AutoModelForCausalLM if task == "causal_lm" else hf.AutoModelForMaskedLM
    auto_class.from_config(config).save_pretrained(folder)
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(np.log(median_length), 0.6, size * steps * 3).clip(6, 512).astype(int)
    rows = [random_row(task, config.vocab_size, length, rng) for length in lengths]
    work = timed_steps.Work(folder, task, typical(rows, range(len(rows)), size, steps), "cuda", has_tokenizer=False)
    work = replace(work, settings=["checkpoint.keep=0"])
    return work, replace(work, batches=typical(rows, np.argsort(lengths), size, steps))


def compared(runs, repeats):
    """Measures the sides in turn. Each gets its median, and its time and memory as multiples of the first side's."""
    results = {name: [] for name in runs}
    for _ in range(repeats):
        for name, run in runs.items():
            results[name].append(measure(*run))
    medians = {name: {key: median(each[key] for each in own) for key in own[0]} for name, own in results.items()}
    first = next(iter(medians.values()))
    return {
        name: {
            "seconds_a_step": own["step"],
            "peak_bytes": own["peak"],
            "time_a_token_ratio": own["cost"] / first["cost"],
            "peak_ratio": own["peak"] / first["peak"] if first["peak"] else None,
        }
        for name, own in medians.items()
    }


def against_trainer(name, folder, tiny):
    work, grouped = workload(name, folder, tiny)
    runs = {
        "safetrain": (timed_steps.ours_while_training, work),
        "Trainer": (timed_steps.trainer, work),
        "Trainer, grouped by length": (timed_steps.trainer, grouped),
    }
    return compared(runs, 1 if tiny else REPEATS)


def ddp(folder, tiny):
    """With one GPU the two ranks share it over gloo, which shows their memory and says nothing about their speed."""
    work = workload("masked", folder, tiny)[0]
    work = replace(work, settings=[*work.settings, f"train.micro_batch_tokens={24 if tiny else 1024}"])
    runs = {
        "one process": (timed_steps.ours_while_training, work),
        "two ranks": (timed_steps.ours_while_training, work, 2),
    }
    return compared(runs, 1) | {"ranks share one GPU": torch.cuda.device_count() < 2}


def against_plan(folder, tiny):
    works = {name: workload(name, f"{folder}/{name}", tiny)[0] for name in WORKLOADS}
    allowed = {"context_bytes": CUDA_CONTEXT_BYTES, "reserved_to_planned": FRAGMENTATION}
    return {name: measure(timed_steps.planned_and_used, work) for name, work in works.items()} | {"allowed": allowed}


OTHERS = {"ddp": ddp, "plan": against_plan}
PARTS = [*WORKLOADS, *OTHERS]

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--tiny", action="store_true", help="only show that the benchmark runs")
    args = parser.parse_args()
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    with tempfile.TemporaryDirectory() as scratch:
        figures = OTHERS.get(args.part, partial(against_trainer, args.part))(scratch, args.tiny)
    print(json.dumps(figures))
