"""A small job for each task, and what plain transformers or peft predicts from its export."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import peft
import soundfile
import torch
import transformers as hf
from PIL import Image

from tests.support import models, rows

ROWS = 26
NAMES = ["Ann", "Bo", "Cyril", "Di"]


def multilabel(count):
    rng = random.Random(0)
    kinds = [rng.sample(range(3), rng.randint(0, 2)) for _ in range(count)]
    return [
        {"text": " ".join(f"w{k}" for k in own) + f" {rows.sentence(rng)}", "labels": ["abc"[k] for k in own]}
        for own in kinds
    ]


def measured(count):
    rng = random.Random(0)
    return [{"text": f"w{i % 3} {rows.sentence(rng)}", "label": round(i % 3 + rng.random(), 3)} for i in range(count)]


def tagged(count):
    rng = random.Random(0)
    sentences = [rng.choices([*NAMES, "saw", "and", "met"], k=rng.randint(2, 6)) for _ in range(count)]
    return [{"tokens": words, "tags": ["B-PER" if word in NAMES else "O" for word in words]} for words in sentences]


def questions(count):
    rng, made = random.Random(0), []
    for i in range(count):
        context = f"{'so ' * rng.randint(0, 4)}{(name := rng.choice(NAMES))} ran {i}"
        made.append(
            {"question": "who?", "context": context, "answers": {"text": [name], "answer_start": [context.index(name)]}}
        )
    return made


def chats(count):
    rng = random.Random(0)
    turns = [[("user", f"hi {'o' * rng.randint(0, 5)}{i}"), ("assistant", rng.choice(NAMES))] for i in range(count)]
    return [{"messages": [{"role": role, "content": content} for role, content in own]} for own in turns]


def images(count, folder="pictures"):
    rng = np.random.default_rng(0)
    for i in range(count):
        (path := Path(folder, ["dark", "light"][i % 2], f"{i:02}.png")).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 128, (9 + i, 20), np.uint8) + np.uint8(127 * (i % 2))).save(path)
    return folder


def audio_clips(count, folder="sounds", rate=16000):
    for i in range(count):
        (path := Path(folder, ["low", "high"][i % 2], f"{i:02}.wav")).parent.mkdir(parents=True, exist_ok=True)
        seconds = np.arange(int(rate * (0.1 + 0.02 * (i % 3)))) / rate
        soundfile.write(path, np.sin(2 * np.pi * (200 + 1500 * (i % 2) + i) * seconds) / 2, rate)
    return folder


def preferences(count):
    rng = random.Random(0)
    prompts = [f"who is {'o' * rng.randint(0, 9)}{i}?" for i in range(count)]
    return [dict(zip(("prompt", "chosen", "rejected"), (each, *rng.sample(NAMES, 2)), strict=True)) for each in prompts]


def thumbs(count):
    turns = [row["messages"] for row in chats(count)]
    return [{"prompt": own[:1], "completion": own[1:], "label": len(own[1]["content"]) > 2} for own in turns]


def queries(count):
    rng = random.Random(0)
    return [{"query": f"w{i} {rows.sentence(rng, 5)}", "positive": f"w{i} {rows.sentence(rng)}"} for i in range(count)]


def transcribed(count):
    paths = sorted(Path(audio_clips(count)).rglob("*.wav"))
    return [
        {"audio": str(path), "transcription": f"{path.parent.name} {NAMES[i % 4]}".upper()}
        for i, path in enumerate(paths)
    ]


def about_images(count):
    """Every third row has no image, and some have two."""
    paths = sorted(map(str, Path(images(count)).rglob("*.png")))
    return [
        {"images": paths[i : i + (i + 1) % 3], "question": f"who {'o' * (i % 5)}{i}?", "answer": NAMES[i % 4]}
        for i in range(count)
    ]


def exported(folder, auto_class):
    if not (folder / "adapter_config.json").exists():
        return auto_class.from_pretrained(folder).eval()
    base = peft.PeftConfig.from_pretrained(folder).base_model_name_or_path
    model = auto_class.from_pretrained(
        base, config=hf.AutoConfig.from_pretrained(folder / "base"), ignore_mismatched_sizes=True
    )
    if (folder / "generation_config.json").exists():
        model.generation_config = hf.GenerationConfig.from_pretrained(folder)
    return peft.PeftModel.from_pretrained(model, folder).eval()


def _class_of(model, inputs):
    best = model(**inputs).logits[0].softmax(-1).max(-1)
    return model.config.id2label[best.indices.item()], best.values.item()


def _classify(model, tokenizer, row):
    return _class_of(model, tokenizer(row["text"], return_tensors="pt"))


def _choose(model, tokenizer, row):
    scores = model(**tokenizer(row["text"], return_tensors="pt")).logits[0].sigmoid()
    return [model.config.id2label[i] for i in (scores > 0.5).nonzero()[:, 0].tolist()], scores[scores > 0.5].tolist()


def _measure(model, tokenizer, row):
    return model(**tokenizer(row["text"], return_tensors="pt")).logits.item(), None


def _tag(model, tokenizer, row):
    inputs = tokenizer(" ".join(row["tokens"]), return_tensors="pt")
    firsts = [inputs.char_to_token(sum(len(w) + 1 for w in row["tokens"][:i])) for i in range(len(row["tokens"]))]
    best = model(**inputs).logits[0, firsts].softmax(-1).max(-1)
    return [model.config.id2label[i] for i in best.indices.tolist()], best.values.tolist()


def _answer(model, tokenizer, row):
    inputs = tokenizer(row["question"], row["context"], return_tensors="pt")
    output, inside = model(**inputs), [at for at, side in enumerate(inputs.sequence_ids()) if side == 1]
    starts, ends = (logits[0, [0, *inside]].softmax(-1)[1:] for logits in (output.start_logits, output.end_logits))
    first, last = divmod((scores := (starts[:, None] * ends).triu()).argmax().item(), len(inside))
    return row["context"][first : last + 1].strip(), scores.max().item()


def _fill(model, tokenizer, row):
    inputs = tokenizer(row["text"], return_tensors="pt")
    best = model(**inputs).logits[inputs["input_ids"] == models.MASK].softmax(-1).max(-1)
    return tokenizer.convert_ids_to_tokens(best.indices), best.values.tolist()


def _reply(model, tokenizer, row):
    inputs = tokenizer.apply_chat_template(row["messages"][:-1], add_generation_prompt=True, return_tensors="pt")
    written = model.generate(**inputs, max_new_tokens=4, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    return tokenizer.decode(written, skip_special_tokens=True), None


def _translate(model, tokenizer, row):
    written = model.generate(**tokenizer(row["source"], return_tensors="pt"), max_new_tokens=4)
    return tokenizer.decode(written[0], skip_special_tokens=True), None


def _look(model, processor, path):
    return _class_of(model, processor(Image.open(path).convert("RGB"), return_tensors="pt"))


def _listen(model, extractor, path):
    return _class_of(model, extractor(soundfile.read(path)[0], sampling_rate=16000, return_tensors="pt"))


def _continue(model, tokenizer, row):
    if not isinstance(row["prompt"], str):
        return _reply(model, tokenizer, {"messages": row["prompt"] + row["completion"]})
    inputs = tokenizer(row["prompt"] + "\n", return_tensors="pt")
    written = model.generate(**inputs, max_new_tokens=4, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    return tokenizer.decode(written, skip_special_tokens=True), None


def _reward(model, tokenizer, row):
    texts = [f"{row['prompt']}\n{row[side]}</s>" for side in ("chosen", "rejected")]
    return [model(**tokenizer(text, return_tensors="pt")).logits.item() for text in texts], None


def _embed(model, tokenizer, row):
    vector = model(**tokenizer(row["query"], return_tensors="pt")).last_hidden_state[0].mean(0)
    return (vector / vector.norm()).tolist(), None


def _rerank(model, tokenizer, row):
    logit = model(**tokenizer(row["query"], row["positive"], return_tensors="pt")).logits
    return logit.item(), logit.sigmoid().item()


def _transcribe(model, folder, row):
    extractor, tokenizer = hf.AutoFeatureExtractor.from_pretrained(folder), hf.AutoTokenizer.from_pretrained(folder)
    inputs = extractor(soundfile.read(row["audio"])[0], sampling_rate=16000, return_tensors="pt")
    if not model.config.is_encoder_decoder:
        return tokenizer.decode(model(**inputs).logits[0].argmax(-1)), None
    return tokenizer.decode(model.generate(**inputs, max_new_tokens=4)[0], skip_special_tokens=True).strip(), None


def _describe(model, processor, row):
    parts = [*({"type": "image", "path": path} for path in row["images"]), {"type": "text", "text": row["question"]}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template([{"role": "user", "content": parts}], **options)
    written = model.generate(**inputs, max_new_tokens=4, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    return processor.decode(written, skip_special_tokens=True), None


class _Folder:
    from_pretrained = Path


@dataclass
class Job:
    fixture: str
    make: Callable
    auto_class: type
    predict: Callable
    encoder: type = hf.AutoTokenizer
    # What training needs besides the model and the data.
    settings: tuple = ()

    def write(self):
        """The data's path, and its rows or files."""
        made = self.make(ROWS)
        if isinstance(made, str):
            return made, sorted(Path(made).rglob("*.*"))
        return rows.write_jsonl(Path("rows.jsonl"), made), made

    def plainly(self, folder, inputs):
        model, encoder = exported(folder, self.auto_class), self.encoder.from_pretrained(folder)
        with torch.no_grad():
            return [self.predict(model, encoder, each) for each in inputs]


def _with_masks(count):
    return [{"text": row["text"] + " <mask> w5"} for row in rows.labelled(count)]


JOBS = {
    "classification": Job("bert", rows.labelled, hf.AutoModelForSequenceClassification, _classify),
    "multilabel": Job("bert", multilabel, hf.AutoModelForSequenceClassification, _choose),
    "regression": Job("llama", measured, hf.AutoModelForSequenceClassification, _measure),
    "token_classification": Job("char_bert", tagged, hf.AutoModelForTokenClassification, _tag),
    "question_answering": Job("char_bert", questions, hf.AutoModelForQuestionAnswering, _answer),
    "masked_lm": Job("roberta", _with_masks, hf.AutoModelForMaskedLM, _fill),
    "causal_lm": Job("llama", chats, hf.AutoModelForCausalLM, _reply),
    "seq2seq": Job("marian", rows.pairs, hf.AutoModelForSeq2SeqLM, _translate),
    "image_classification": Job("vit", images, hf.AutoModelForImageClassification, _look, hf.AutoImageProcessor),
    "audio_classification": Job(
        "wav2vec2", audio_clips, hf.AutoModelForAudioClassification, _listen, hf.AutoFeatureExtractor
    ),
    "preference": Job("llama", preferences, hf.AutoModelForCausalLM, _continue),
    "preference-kto": Job("llama", thumbs, hf.AutoModelForCausalLM, _continue),
    "reward": Job("llama", preferences, hf.AutoModelForSequenceClassification, _reward, settings=("task=reward",)),
    "embedding": Job("bert", queries, hf.AutoModel, _embed),
    "reranking": Job("cross_encoder", queries, hf.AutoModelForSequenceClassification, _rerank),
    "speech_to_text": Job(
        "whisper", transcribed, hf.AutoModelForSpeechSeq2Seq, _transcribe, _Folder, ("data.source_lang=de",)
    ),
    "speech_to_text-ctc": Job("ctc", transcribed, hf.AutoModelForCTC, _transcribe, _Folder),
    "image_text_to_text": Job("llava", about_images, hf.AutoModelForImageTextToText, _describe, hf.AutoProcessor),
}
# Those with several sequences in a row, a loss over the whole step, or both text and media.
COMPOSITE = list(JOBS)[list(JOBS).index("preference") :]
