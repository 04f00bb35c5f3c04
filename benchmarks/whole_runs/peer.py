"""The script that a user of Trainer or TRL would write: load, tokenise, train, validate, checkpoint and export.

It takes one JSON object, and imports nothing of safetrain.
With `every` above 1 it only times a sample of the steps: one in so many.
"""

import json
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import datasets
import torch
import transformers as hf


def classification(job, rows, tokenizer):
    names = sorted({label for split in rows.unique("label").values() for label in split})
    rows = rows.cast_column("label", datasets.ClassLabel(names=names))
    rows = rows.map(lambda some: tokenizer(some["text"], truncation=True, max_length=job.max_length), batched=True)
    model = hf.AutoModelForSequenceClassification.from_pretrained(job.model, id2label=dict(enumerate(names)))

    def accuracy(output):
        return {"accuracy": (output.predictions.argmax(-1) == output.label_ids).mean()}

    return rows, {"model": model, "compute_metrics": accuracy}


def masked_lm(job, rows, tokenizer):
    rows = rows.map(lambda some: tokenizer(some["text"], truncation=True, max_length=job.max_length), batched=True)
    model = hf.AutoModelForMaskedLM.from_pretrained(job.model)
    return rows, {"model": model, "data_collator": hf.DataCollatorForLanguageModeling(tokenizer)}


def causal_lm(job, rows, tokenizer):
    def encode(row):
        prompt, answer = tokenizer([row["prompt"] + "\n", row["completion"] + tokenizer.eos_token])["input_ids"]
        return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}

    tokenizer.pad_token = tokenizer.eos_token
    flatten = job.settings.pop("flatten", False)
    collator = hf.DataCollatorWithFlattening() if flatten else hf.DataCollatorForSeq2Seq(tokenizer)
    model = hf.AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32, use_cache=False)
    return rows.map(encode), {"model": model, "data_collator": collator}


def chat_with_lora(job, rows, tokenizer):
    import peft

    rows = rows.map(
        lambda row: {"prompt": row["messages"][:-1], "completion": row["messages"][-1:]}, remove_columns="messages"
    )
    model = hf.AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    return rows, {"model": model, "peft_config": lora}


class Progress(hf.TrainerCallback):
    """Prints step 1 as safetrain does, and keeps each step's seconds."""

    def __init__(self):
        self.seconds = []

    def on_train_begin(self, *_, **__):
        self.last = time.perf_counter()

    def on_step_end(self, args, state, *_, **__):
        if args.device.type == "cuda":
            torch.cuda.synchronize()
        now = time.perf_counter()
        self.seconds.append(now - self.last)
        self.last = now
        if state.global_step == 1:
            print("step 1/", flush=True)


def sampling(trainer_class, every, tokens):
    """A Trainer that skips most steps, and adds the real tokens of the others to `tokens`, by step."""

    class Sampling(trainer_class):
        def training_step(self, model, inputs, *rest):
            step = self.state.global_step
            if step % every:
                return torch.zeros((), device=self.args.device)
            mask = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"]))
            tokens[step] = tokens.get(step, 0) + int(mask.sum())
            return super().training_step(model, inputs, *rest)

    return Sampling


def main(job):
    hf.set_seed(job.seed)
    folder = Path(job.folder)
    tokenizer = hf.AutoTokenizer.from_pretrained(job.model)
    rows = datasets.load_dataset("json", data_files=job.files, cache_dir=job.cache)
    builders = {each.__name__: each for each in (classification, masked_lm, causal_lm)}
    rows, parts = (chat_with_lora if job.lora else builders[job.task])(job, rows, tokenizer)
    if job.lora:
        from trl import SFTConfig as Arguments
        from trl import SFTTrainer as Trainer
    else:
        Arguments, Trainer = hf.TrainingArguments, hf.Trainer
    passes = int(os.environ.get("WORLD_SIZE", 1)) * job.settings.get("gradient_accumulation_steps", 1)
    is_whole = job.every == 1
    args = Arguments(
        output_dir=job.folder,
        num_train_epochs=1,
        per_device_train_batch_size=job.batch_size // passes,
        per_device_eval_batch_size=job.batch_size,
        learning_rate=job.lr,
        seed=job.seed,
        eval_strategy="epoch" if is_whole else "no",
        save_strategy="epoch" if is_whole else "no",
        use_cpu=job.device == "cpu",
        bf16=job.device == "cuda",
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
        report_to=[],
        **job.settings,
    )
    progress = Progress()
    tokens = {}
    trainer = (Trainer if is_whole else sampling(Trainer, job.every, tokens))(
        args=args,
        train_dataset=rows["train"],
        eval_dataset=rows["validation"],
        processing_class=tokenizer,
        callbacks=[progress],
        **parts,
    )
    trainer.train()
    if is_whole:
        trainer.save_model(folder / "model")
    if trainer.is_world_process_zero():
        (folder / "steps.json").write_text(json.dumps({"seconds": progress.seconds, "tokens": list(tokens.items())}))


if __name__ == "__main__":
    main(SimpleNamespace(**json.loads(sys.argv[1])))
