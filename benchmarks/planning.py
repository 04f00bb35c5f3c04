"""The peak that `safetrain plan` predicts, beside that of the same run on the CPU. It needs glibc.

python -m benchmarks.planning [PART OF A CASE'S NAME ...]
"""

import ctypes
import gc
import json
import os
import random
import statistics
import sys
import tempfile
import time
from contextlib import chdir, redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from unittest import mock

import transformers as hf
from torch.utils._python_dispatch import TorchDispatchMode

from safetrain.cli.main import main as run_command
from safetrain.commands import train
from safetrain.training import loop
from tests.support import jobs, models, ranks, rows

WIDE = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 6, "intermediate_size": 1024}
VOCABULARY = 16_000
DECODER = {**WIDE, "vocab_size": VOCABULARY, "num_key_value_heads": 2, "pad_token_id": models.PAD}
ENCODER = {**WIDE, "vocab_size": VOCABULARY, "pad_token_id": models.PAD}
T5 = {"d_model": 256, "d_ff": 1024, "num_layers": 5, "num_heads": 4, "vocab_size": VOCABULARY}
T5_IDS = {"pad_token_id": models.PAD, "decoder_start_token_id": models.PAD, "eos_token_id": models.END}
MODERN_IDS = {"bos_token_id": 0, "cls_token_id": 0, "eos_token_id": 2, "sep_token_id": 2}
MODELS = {
    "bert": (hf.BertForMaskedLM, hf.BertConfig(**ENCODER)),
    "modernbert": (hf.ModernBertForMaskedLM, hf.ModernBertConfig(**ENCODER, **MODERN_IDS)),
    "llama": (hf.LlamaForCausalLM, hf.LlamaConfig(**DECODER)),
    "gpt2": (hf.GPT2LMHeadModel, models.gpt2_config(n_embd=384, n_layer=6, n_positions=512, vocab_size=VOCABULARY)),
    "mixtral": (hf.MixtralForCausalLM, hf.MixtralConfig(**DECODER | {"intermediate_size": 256}, num_local_experts=4)),
    "t5": (hf.T5ForConditionalGeneration, hf.T5Config(**T5, **T5_IDS)),
    "vit": (hf.ViTModel, hf.ViTConfig(**WIDE, image_size=128)),
    "resnet": (hf.ResNetModel, hf.ResNetConfig(depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512])),
}
CHECKPOINTING = "train.gradient_checkpointing=true"
# The model, the data, the ranks and further settings.
CASES = {
    "BERT, classification": ("bert", "labelled.jsonl", 1),
    "BERT, masked LM, DDP on 2": ("bert", "texts.jsonl", 2),
    "ModernBERT, classification": ("modernbert", "labelled.jsonl", 1),
    "Llama": ("llama", "texts.jsonl", 1),
    "Llama, checkpointing": ("llama", "texts.jsonl", 1, CHECKPOINTING),
    "Llama, LoRA": ("llama", "texts.jsonl", 1, "adapter=lora"),
    "Llama, QLoRA, checkpointing": ("llama", "texts.jsonl", 1, "adapter=lora", "model.quantize=nf4", CHECKPOINTING),
    "GPT-2, no fast paths": ("gpt2", "texts.jsonl", 1, "train.fast_paths=false"),
    "Mixtral": ("mixtral", "texts.jsonl", 1),
    "T5, Adafactor": ("t5", "pairs.jsonl", 1, "train.optimizer=adafactor"),
    "ViT": ("vit", "pictures", 1),
    "ResNet": ("resnet", "pictures", 1),
    "Llama, FSDP on 2": ("llama", "texts.jsonl", 2, "strategy=fsdp"),
    "Llama, FSDP on 4, checkpointing": ("llama", "texts.jsonl", 4, "strategy=fsdp", CHECKPOINTING),
    "Llama, LoRA, FSDP on 2": ("llama", "texts.jsonl", 2, "strategy=fsdp", "adapter=lora"),
    "BERT, ZeRO-1 on 2": ("bert", "labelled.jsonl", 2, "strategy=zero1"),
    "Llama, ZeRO-2 on 2": ("llama", "texts.jsonl", 2, "strategy=zero2"),
    "Llama, ZeRO-3 on 2": ("llama", "texts.jsonl", 2, "strategy=zero3"),
}
SETTINGS = ["train.batch_size=8", "train.max_steps=2", "data.validation_fraction=0", "checkpoint.keep=0", "device=cpu"]


def write_data():
    rng = random.Random(0)

    def text():
        return " ".join(rng.choices(models.WORDS, k=rng.randint(60, 160)))

    rows.write_jsonl(Path("labelled.jsonl"), [{"text": text(), "label": "ab"[i % 2]} for i in range(8)])
    rows.write_jsonl(Path("texts.jsonl"), [{"text": text()} for _ in range(8)])
    rows.write_jsonl(Path("pairs.jsonl"), [{"source": text(), "target": text()} for _ in range(8)])
    jobs.images(8)


def save_model(name):
    if not Path(name).exists():
        processor = hf.ViTImageProcessorPil(size={"height": 128, "width": 128})
        models.save(Path(name), *MODELS[name], processor if name in ("vit", "resnet") else models.tokenizer())


class Mallinfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in ("a", "b", "c", "d", "mapped", "e", "f", "in_heap", "g", "h")]


class Watch(TorchDispatchMode):
    """Asks malloc after each operator. torch's profiler misses the buffers that gloo frees in its own threads."""

    def __init__(self):
        super().__init__()
        self._mallinfo = ctypes.CDLL(None).mallinfo2
        self._mallinfo.restype = Mallinfo
        self.start = self.peak = 0

    def held(self):
        info = self._mallinfo()
        return info.mapped + info.in_heap

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.peak = max(self.peak, self.held())
        return result


def profiled_rank():
    """Writes the peak during the steps, above what the process held before it placed the model."""
    watch = Watch()
    place, run_step = train.training_strategy, loop.run_step

    def placed(*arguments):
        gc.collect()
        watch.start = watch.held()
        return place(*arguments)

    def recording(*arguments):
        with watch:
            return run_step(*arguments)

    with mock.patch.object(train, "training_strategy", placed), mock.patch.object(loop, "run_step", recording):
        status = run_command(json.loads(Path("argv.json").read_text()))
    Path(f"peak-{os.environ['RANK']}.json").write_text(json.dumps(watch.peak - watch.start))
    sys.exit(status)


def planned(arguments, folder):
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()) as errors:
        status = run_command(["plan", *arguments, f"output_dir={folder}"])
    assert status == 0, errors.getvalue()
    return json.loads(Path(folder, "plan.json").read_text())


def measure(number, model, data, count, *settings):
    save_model(model)
    arguments = [f"model={model}", f"data={data}", f"nproc={count}", "data.cache_dir=cache", *SETTINGS, *settings]
    predicted = planned(arguments, f"plan{number}")["configured"]["device_bytes"]
    argv = [*arguments, f"output_dir=run{number}"]
    Path("argv.json").write_text(json.dumps(argv))
    statuses, output = ranks.run_ranks("benchmarks.planning:profiled_rank", count, seconds=900)
    assert statuses == [0] * count, output
    return predicted, max(json.loads(Path(f"peak-{rank}.json").read_text()) for rank in range(count))


def time_for_70b():
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
    hf.LlamaConfig(**sizes, num_key_value_heads=8, vocab_size=128256, dtype="bfloat16").save_pretrained("70b")
    models.tokenizer().save_pretrained("70b")
    rows.write_jsonl(Path("long.jsonl"), [{"text": f"w{i % 50} " * (500 + 7 * i)} for i in range(200)])
    machine = ["plan.gpus=8", "plan.gpu_memory=80GB", "plan.host_memory=2TB"]
    started = time.perf_counter()
    planned(["model=70b", "data=long.jsonl", "data.cache_dir=cache", *machine], "plan70")
    return time.perf_counter() - started


def main(wanted):
    print("| Run | Planned, MB | Measured | Error |\n|---|---|---|---|")
    errors = []
    for number, (name, case) in enumerate(CASES.items()):
        if any(part in name for part in wanted or [""]):
            predicted, steps = measure(number, *case)
            errors.append(predicted / steps - 1)
            sizes = f"{predicted / 1e6:.0f} | {steps / 1e6:.0f} | {errors[-1]:+.1%}"
            print(f"| {name} | {sizes} |", flush=True)
    print(f"\nError: {statistics.mean(map(abs, errors)):.1%} on average, {max(map(abs, errors)):.1%} at worst")
    if not wanted:
        print(f"A plan for 70B parameters on 8 GPUs: {time_for_70b():.0f} s after the imports")


if __name__ == "__main__":
    sys.path.insert(0, str(Path.cwd()))
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        write_data()
        main(sys.argv[1:])
