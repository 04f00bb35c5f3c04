"""Faults of the catalogue, each planted in the arguments of a Trainer. With `fault=False` each is its own fix."""

import random
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import datasets
import peft
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from tests.support import models, rows
from tests.support.models import END, PAD, START, UNKNOWN, VOCAB

ROW = 37
ROWS = 64


@dataclass(frozen=True)
class Planted:
    """`row` is None for a fault that sits in no single row. `cause` matches any message that states the cause."""

    name: str
    code: str
    row: int | None
    cause: str
    build: Callable
    stops: bool


PLANTED: dict[str, Planted] = {}


def plant(code, cause, row=None, stops=True):
    def register(build):
        PLANTED[build.__name__] = Planted(build.__name__.replace("_", " "), code, row, cause, build, stops)
        return build

    return register


def trainer_of(planted, fault, folder):
    hf.set_seed(0)
    parts = planted.build(fault)
    settings = {"per_device_train_batch_size": 8, "num_train_epochs": 1, "save_strategy": "no", "use_cpu": True}
    settings |= {"report_to": [], "disable_tqdm": True, **parts.pop("args", {})}
    return hf.Trainer(args=hf.TrainingArguments(folder, **settings), **parts)


@cache
def _folder():
    return tempfile.TemporaryDirectory()


@cache
def saved(kind):
    model_class, config = {"bert": (hf.BertModel, models.bert_config()), "llama": (hf.LlamaForCausalLM, _llama())}[kind]
    with torch.random.fork_rng():
        return models.save(Path(_folder().name, kind), model_class, config)


def _llama():
    return models.llama_config(vocab_size=VOCAB)


def classifier(change=None, config=None, **parts):
    data = rows.tokenised(ROWS)
    data[ROW] |= change or {}
    model = hf.AutoModelForSequenceClassification.from_config(config or models.bert_config())
    return {"model": model, "train_dataset": data, "processing_class": models.tokenizer(), **parts}


def pretrained_classifier():
    return hf.BertForSequenceClassification.from_pretrained(saved("bert"))


def causal_lm(make=lambda ids: {"input_ids": ids, "labels": ids}, label_pad=-100, **parts):
    rng = random.Random(0)
    tokenizer = models.tokenizer()
    collator = hf.DataCollatorForSeq2Seq(tokenizer, label_pad_token_id=label_pad)
    data = [make(rows.token_ids(rng)) for _ in range(ROWS)]
    return {"model": hf.LlamaForCausalLM(_llama()), "train_dataset": data, "data_collator": collator, **parts}


def translator(change=None, label_pad=-100, **config):
    rng = random.Random(0)
    parts = causal_lm(lambda ids: {"input_ids": ids, "labels": rows.token_ids(rng)[1:]}, label_pad)
    parts["train_dataset"][ROW] |= change or {}
    return parts | {"model": hf.MarianMTModel(models.marian_config(max_position_embeddings=32, **config))}


@plant("token-id-out-of-range", "token id|vocab", ROW)
def an_id_beyond_the_embedding_matrix(fault):
    return classifier(fault and {"input_ids": [START, 9, VOCAB + 7, END]})


@plant("token-id-out-of-range", "token id|vocab", ROW)
def an_id_beyond_the_embedding_matrix_in_validation(fault):
    scored = rows.tokenised(ROWS, seed=1)
    scored[ROW]["input_ids"][1] = VOCAB if fault else 9
    return classifier(eval_dataset=scored, args={"eval_strategy": "epoch"})


@plant("token-id-out-of-range", "negative|-100", ROW)
def minus_100_in_the_inputs(fault):
    return classifier(fault and {"input_ids": [START, -100, END]})


@plant("tokenizer-larger-than-model", "resize", ROW)
def a_token_added_without_a_resize(fault):
    tokenizer = models.tokenizer()
    tokenizer.add_tokens(["covid"])
    parts = classifier({"input_ids": tokenizer("w7 covid")["input_ids"]}, processing_class=tokenizer)
    parts["model"].resize_token_embeddings(VOCAB + (not fault), mean_resizing=False)
    return parts


@plant("tokenizer-larger-than-model", "resize")
def a_pad_token_added_without_a_resize(fault):
    parts = causal_lm()
    parts["data_collator"].tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    parts["model"].resize_token_embeddings(VOCAB + (not fault), mean_resizing=False)
    return parts


@plant("sequence-too-long", "position|too long|maximum sequence", ROW)
def a_row_longer_than_the_positions(fault):
    return classifier({"input_ids": [9] * (32 + fault)})


@plant("sequence-too-long", r"pad_token_id \+ 1", ROW)
def positions_that_start_after_the_pad_id(fault):
    return classifier({"input_ids": [9] * (32 + 2 * fault)}, models.roberta_config())


@plant("sequence-too-long", "position|too long|maximum sequence", ROW)
def a_target_longer_than_the_positions(fault):
    return translator({"labels": [9] * (31 + fault) + [END]})


@plant("token-type-out-of-range", "segment|token.type", ROW)
def segment_1_for_a_model_with_one_segment(fault):
    parts = classifier(config=models.roberta_config(), processing_class=models.tokenizer(segments=True))
    for at, row in enumerate(parts["train_dataset"]):
        row["token_type_ids"] = [0] * (len(row["input_ids"]) - 1) + [int(fault and at == ROW)]
    return parts


@plant("label-out-of-range", "label|Target 2 is out", ROW)
def a_class_beyond_the_head(fault):
    return classifier(fault and {"labels": 2})


@plant("label-out-of-range", "label|Target -1 is out", ROW)
def minus_1_for_no_label(fault):
    return classifier({"labels": -1 if fault else -100})


class WithAuthors(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words = torch.nn.EmbeddingBag(VOCAB, 4)
        self.authors = torch.nn.Parameter(torch.zeros(5, 4))

    def forward(self, input_ids, author, labels, attention_mask):
        return {"loss": torch.nn.functional.cross_entropy(self.words(input_ids) + self.authors[author], labels)}


@plant("index-out-of-range", "author", ROW)
def another_input_beyond_its_table(fault):
    parts = classifier(model=WithAuthors())
    for at, row in enumerate(parts["train_dataset"]):
        row["author"] = 5 if fault and at == ROW else at % 5
    return parts


@plant("special-token-mismatch", "pad")
def no_pad_id_in_the_config(fault):
    parts = classifier(config=models.gpt2_config(pad_token_id=None if fault else PAD), processing_class=None)
    return parts | {"data_collator": hf.DataCollatorWithPadding(models.tokenizer())}


@plant("special-token-mismatch", "pad")
def another_pad_id_in_the_config(fault):
    parts = classifier(config=models.gpt2_config(pad_token_id=UNKNOWN if fault else PAD), processing_class=None)
    return parts | {"data_collator": hf.DataCollatorWithPadding(models.tokenizer())}


@plant("no-target-tokens", "no token to learn", ROW)
def an_answer_lost_to_the_cut(fault):
    parts = causal_lm()
    parts["train_dataset"][ROW] = {"input_ids": [9] * 11 + [END], "labels": [-100] * 11 + [-100 if fault else END]}
    return parts


@plant("no-target-tokens", "no token to learn")
def an_answer_marker_that_is_never_found(fault):
    return causal_lm(lambda ids: {"input_ids": ids, "labels": [-100] * len(ids) if fault else [-100, *ids[1:]]})


@plant("eos-never-trained", "end token|eos", stops=False)
def an_end_token_hidden_as_padding(fault):
    collator = hf.DataCollatorForLanguageModeling(models.tokenizer(pad="</s>" if fault else "<pad>"), mlm=False)
    return causal_lm(lambda ids: {"input_ids": ids}, data_collator=collator)


@plant("eos-never-trained", "end token|eos", stops=False)
def an_end_token_never_appended(fault):
    return causal_lm(lambda ids: dict.fromkeys(("input_ids", "labels"), ids[:-1] if fault else ids))


@plant("padding-in-loss", "padding")
def labels_padded_with_the_pad_id(fault):
    return causal_lm(label_pad=PAD if fault else -100)


@plant("padding-in-loss", "padding")
def targets_padded_with_the_pad_id(fault):
    return translator(label_pad=PAD if fault else -100)


@plant("labels-shifted", "shift")
def labels_that_are_already_shifted(fault):
    return causal_lm(
        lambda ids: {"input_ids": ids[:-1], "labels": ids[1:]} if fault else {"input_ids": ids, "labels": ids}
    )


@plant("duplicate-bos", "start token|bos", stops=False)
def two_start_tokens(fault):
    return causal_lm(lambda ids: dict.fromkeys(("input_ids", "labels"), [START] * fault + ids))


@plant("padding-changes-output", "left")
def padding_on_the_left(fault):
    parts = classifier()
    parts["processing_class"].padding_side = "left" if fault else "right"
    return parts


@plant("padding-changes-output", "attention.mask")
def no_attention_mask(fault):
    tokenizer = models.tokenizer()
    return classifier(
        data_collator=lambda some: tokenizer.pad(some, return_attention_mask=not fault, return_tensors="pt")
    )


@plant("unused-column", "attention_mask", stops=False)
def a_misspelt_column(fault):
    parts = classifier()
    name = "atention_mask" if fault else "attention_mask"
    data = [{"id": at, **row, name: [1] * len(row["input_ids"])} for at, row in enumerate(parts["train_dataset"])]
    return parts | {"train_dataset": datasets.Dataset.from_list(data)}


@plant("tokenizer-mismatch", "another vocabulary")
def ids_from_another_vocabulary(fault):
    own = models.letters()
    rng = random.Random(0)
    texts = [rows.sentence(rng, 6) for _ in range(ROWS)]
    encoded = (models.tokenizer() if fault else own)(texts)["input_ids"]
    data = [
        {"text": text, "input_ids": ids, "labels": at % 2}
        for at, (text, ids) in enumerate(zip(texts, encoded, strict=True))
    ]
    config = models.bert_config(vocab_size=models.LETTERS)
    return classifier(config=config, train_dataset=datasets.Dataset.from_list(data), processing_class=own)


@plant("tokenizer-mismatch", "unknown", stops=False)
def mostly_unknown_tokens(fault):
    parts = classifier()
    for row in parts["train_dataset"] if fault else ():
        row["input_ids"][2:-1] = [UNKNOWN] * len(row["input_ids"][2:-1])
    return parts


@plant("language-code", "lang")
def an_unknown_language(fault):
    parts = translator()
    parts["data_collator"].tokenizer.src_lang = "english" if fault else "w0"
    for row in parts["train_dataset"]:
        row["input_ids"][0] = parts["data_collator"].tokenizer.convert_tokens_to_ids("english" if fault else "w0")
    return parts


@plant("task-mismatch", "regression")
def classes_for_a_head_with_one_output(fault):
    return classifier(config=models.bert_config(num_labels=1 if fault else 2))


@plant("task-mismatch", "0 to 1|between 0 and 1", ROW)
def a_multilabel_value_of_2(fault):
    parts = classifier()
    for at, row in enumerate(parts["train_dataset"]):
        row["labels"] = [float(at % 2), 2.0 if fault and at == ROW else 1.0]
    return parts


def _named_classes(names, seed):
    data = datasets.Dataset.from_list(rows.tokenised(ROWS, seed))
    return data.cast_column("labels", datasets.ClassLabel(names=names))


@plant("suspicious-labels", "numbers its classes")
def label_ids_that_differ_between_splits(fault):
    scored = _named_classes(["spam", "ham"] if fault else ["ham", "spam"], 1)
    return classifier(train_dataset=_named_classes(["ham", "spam"], 0), eval_dataset=scored)


@plant("suspicious-labels", "no training row", ROW, stops=False)
def a_class_only_in_validation(fault):
    scored = rows.tokenised(ROWS, seed=1)
    scored[ROW]["labels"] = 1 + fault
    return classifier(config=models.bert_config(num_labels=3), eval_dataset=scored)


@plant("suspicious-labels", "same label", stops=False)
def one_class_only(fault):
    return classifier(train_dataset=[row | {"labels": row["labels"] * (not fault)} for row in rows.tokenised(ROWS)])


@plant("answer-span-invalid", "answer", ROW)
def an_answer_beyond_its_row(fault):
    data = [{"input_ids": row["input_ids"], "start_positions": 1, "end_positions": 2} for row in rows.tokenised(ROWS)]
    data[ROW]["end_positions"] = 29 if fault else 2
    return classifier(model=hf.BertForQuestionAnswering(models.bert_config()), train_dataset=data)


@plant("split-leak", "training set", stops=False)
def validation_rows_in_the_training_set(fault):
    return classifier(eval_dataset=rows.tokenised(ROWS // 2, seed=0 if fault else 1))


@plant("non-finite-data", "not finite", ROW)
def a_label_that_is_nan(fault):
    parts = classifier(config=models.bert_config(num_labels=1))
    for at, row in enumerate(parts["train_dataset"]):
        row["labels"] = float("nan") if fault and at == ROW else at / ROWS
    return parts


@plant("fp16-overflow", "bf16", stops=False)
def a_bf16_model_in_fp16(fault):
    hf.LlamaForCausalLM(_llama()).bfloat16().save_pretrained(folder := Path(_folder().name, "bf16"))
    model = hf.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float16 if fault else torch.bfloat16)
    return causal_lm(model=peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")))


@plant("half-precision-weights", "round", stops=False)
def trainable_weights_in_bf16(fault):
    return causal_lm(model=hf.LlamaForCausalLM(_llama()).to(torch.bfloat16 if fault else torch.float32))


@plant("nothing-to-train", "trainable|does not require grad")
def every_weight_frozen(fault):
    parts = classifier()
    parts["model"].requires_grad_(not fault)
    return parts


@plant("nothing-to-train", "optimizer")
def an_optimizer_of_another_model(fault):
    parts = classifier()
    optimizer = torch.optim.AdamW((classifier() if fault else parts)["model"].parameters())
    return parts | {"optimizers": (optimizer, None)}


@plant("no-gradient", "requires_grad=True|reentrant")
def reentrant_checkpoints_around_adapters(fault):
    model = peft.get_peft_model(pretrained_classifier(), peft.LoraConfig(task_type="SEQ_CLS"))
    model.activation_checkpointing_enable(activation_checkpointing_kwargs={"use_reentrant": fault})
    model.disable_input_require_grads()
    return classifier(model=model)


@plant("untrained-new-weights", "frozen")
def a_new_head_left_frozen(fault):
    config = peft.LoraConfig(task_type=None if fault else "SEQ_CLS", target_modules=["query"])
    return classifier(model=peft.get_peft_model(pretrained_classifier(), config))


@plant("untrained-new-weights", "frozen")
def new_embedding_rows_left_frozen(fault):
    model = pretrained_classifier()
    model.resize_token_embeddings(VOCAB + 1, mean_resizing=False)
    config = peft.LoraConfig(task_type="SEQ_CLS", modules_to_save=None if fault else ["word_embeddings"])
    return classifier({"input_ids": [START, VOCAB, END]}, model=peft.get_peft_model(model, config))


@plant("untrained-new-weights", "saved adapter")
def a_new_head_left_out_of_the_adapter(fault):
    config = peft.LoraConfig(target_modules=["query"], modules_to_save=None if fault else ["classifier"])
    model = peft.get_peft_model(pretrained_classifier(), config)
    model.classifier.requires_grad_(True) if fault else None
    return classifier(model=model)


def _renamed(rename):
    weights = load_file(saved("bert") / "model.safetensors")
    folder = Path(tempfile.mkdtemp(dir=_folder().name))
    models.bert_config().save_pretrained(folder)
    save_file({rename(name): each for name, each in weights.items()}, folder / "model.safetensors", {"format": "pt"})
    return classifier(model=hf.BertForSequenceClassification.from_pretrained(folder))


@plant("weights-not-loaded", "MISSING|random")
def a_checkpoint_whose_keys_all_differ(fault):
    return _renamed(lambda name: "net.backbone." * fault + name)


@plant("weights-not-loaded", "MISSING|random")
def a_checkpoint_whose_layers_have_other_keys(fault):
    return _renamed(lambda name: name.replace("encoder.layer", "blocks") if fault else name)
