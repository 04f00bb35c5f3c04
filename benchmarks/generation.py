"""A run's generated answers and their scores, beside those of a plain `generate` loop on its export.

python -m benchmarks.generation DATA [NAME ...]

It needs `pip install rouge-score`. The loop reads the file itself and answers one prompt at a time.
"""

import json
import os
import re
import shlex
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path
from statistics import fmean

import sacrebleu
import transformers as hf
from rouge_score.rouge_scorer import RougeScorer

from safetrain.cli.main import main

NUMBER = r"-?\d[\d,]*"
COMMON = "model=smollm2 nproc=1 checkpoint.keep=0 checks.dry_run=false train.lr=3e-4"
# The most new tokens, and the settings.
RUNS = {
    "gsm8k": (128, f"train.max_steps=12 train.batch_size=4 eval.max_rows=16 'eval.answer_pattern={NUMBER}'"),
    "taskmaster_tools": (48, "train.max_steps=16 train.batch_size=1 eval.max_rows=3"),
}


def questions(row, tokenizer):
    """Yields each answer's prompt, its text and its tool calls."""
    turns = [{"role": "user", "content": row.get("question")}, {"role": "assistant", "content": row.get("answer")}]
    messages = [each | {"content": each["content"] or ""} for each in row.get("messages", turns)]
    for call in (call["function"] for each in messages for call in each.get("tool_calls", ())):
        call["arguments"] = json.loads(call["arguments"])
    for at, message in enumerate(messages):
        if at and message["role"] == "assistant":
            calls = [call["function"] for call in message.get("tool_calls", ())]
            spelt = "\n".join(f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>" for call in calls)
            options = {"tools": row.get("tools"), "add_generation_prompt": True, "return_tensors": "pt"}
            yield tokenizer.apply_chat_template(messages[:at], **options), spelt or message["content"], calls


def parsed_calls(text):
    try:
        return [json.loads(each) for each in re.findall(r"<tool_call>(.*?)(?:</tool_call>|$)", text, re.DOTALL)]
    except ValueError:
        return []


def plain_scores(folder, rows, most, pattern):
    """Returns the answers, and their scores."""
    model = hf.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    prompts, references, calls = zip(*(each for row in rows for each in questions(row, tokenizer)), strict=True)
    written = [
        model.generate(**each, max_new_tokens=most, do_sample=False)[0, each["input_ids"].shape[1] :]
        for each in prompts
    ]
    texts = [tokenizer.decode(ids, skip_special_tokens=True) for ids in written]
    pairs = list(zip(references, texts, strict=True))
    answer = (lambda text: re.findall(pattern, text)[-1:]) if pattern else str.strip
    rouge = [RougeScorer(["rouge1", "rouge2", "rougeL"]).score(*pair) for pair in pairs]
    scores = {
        "exact_match": fmean(answer(reference) == answer(text) for reference, text in pairs),
        **{f"rouge_{kind.lower()}": fmean(each[f"rouge{kind}"].fmeasure for each in rouge) for kind in "12L"},
        "chrf": sacrebleu.corpus_chrf(texts, [references]).score,
        "ended": fmean(ids[-1].item() == tokenizer.eos_token_id for ids in written),
    }
    asked = [(parsed_calls(text), wanted) for text, wanted in zip(texts, calls, strict=True) if wanted]
    if asked:
        names = [[[call.get("name") for call in side] for side in pair] for pair in asked]
        scores["tool_call_json"] = fmean(bool(given) for given, _ in asked)
        scores["tool_call_name"] = fmean(given == wanted for given, wanted in names)
        scores["tool_call_arguments"] = fmean(given == wanted for given, wanted in asked)
    return texts, scores


def measure(name, folder):
    most, settings = RUNS[name]
    files = [f"data={name}/train.jsonl", f"data.validation={name}/test.jsonl", f"output_dir={folder}"]
    with redirect_stdout(sys.stderr):
        assert main([*shlex.split(f"{COMMON} {settings}"), *files, f"generate.max_new_tokens={most}"]) == 0
    report = json.loads((folder / "report.json").read_text())
    lines = Path(name, "test.jsonl").read_text(encoding="utf-8").splitlines()
    rows = [json.loads(lines[row]) for row in dict.fromkeys(each["row"] for each in report["answers"])]
    started = time.perf_counter()
    texts, scores = plain_scores(folder / "model", rows, most, NUMBER if "answer_pattern" in settings else None)
    same = sum(each["given"] == text for each, text in zip(report["answers"], texts, strict=True))
    print(f"{name}: {same} of {len(texts)} answers are the same; the loop took {time.perf_counter() - started:.0f} s")
    before = report["baselines"]["validation"]["before training"]
    for metric, score in scores.items():
        ours = report["metrics"]["validation"][metric]
        print(f"| {name} | {metric} | {before[metric]:.4f} | {ours:.4f} | {score:.4f} |", flush=True)


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    for each in sys.argv[2:] or RUNS:
        with tempfile.TemporaryDirectory() as temporary:
            measure(each, Path(temporary))
