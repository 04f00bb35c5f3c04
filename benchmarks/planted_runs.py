"""Faults of whole runs: of replicas and ranks, and those that come late. Each gives what Trainer and the command did.

Both sides get the same fault, and the same settings where both have them.
A result is the outcome, whether it came in time, whether its cause was named or prevented, and None for the row.
"""

import json
import os
import re
import shutil
import signal
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import partial
from io import StringIO
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers as hf

import safetrain
from benchmarks.planted import Planted, causal_lm, classifier, trainer_of
from tests.support import faults, models, replicas, rows
from tests.support.programs import free_port
from tests.support.ranks import run_ranks
from tests.support.reference import padded

RUNS = {}
STALL_SECONDS = 4
PREVENTED = ("prevented", True, True, None)


def run(function):
    RUNS[function.__name__] = function
    return function


def trainer(folder, parts, **args):
    return trainer_of(Planted("", "", None, "", lambda _: parts | {"args": args}, True), True, f"{folder}/theirs")


def attempt(each, cause, **options):
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        try:
            each.train(**options)
        except Exception as error:
            done = each.state.global_step
            return f"crashes after {done} steps", done == 0, bool(re.search(cause, repr(error))), None
    return "trains to the end", False, False, None


def job(folder, config=None):
    model = models.save(Path(folder, "bert"), hf.BertModel, config or models.bert_config(), models.tokenizer())
    data = rows.write_csv(Path(folder, "rows.csv"), rows.labelled(64))
    usual = [f"output_dir={folder}/ours", f"data.cache_dir={folder}/cache", "device=cpu", "train.batch_size=8"]
    return [f"model={model}", f"data={data}", "train.epochs=1", *usual]


def command(*settings):
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        return safetrain.train(settings)


def says(report, code):
    found = [each for each in report.findings if each.code == code]
    return f"{found[0].severity}[{code}]" if found else "missed", bool(found), bool(found), None


def agrees(first, second):
    return PREVENTED if abs(first - second) < 1e-5 else ("another loss", False, False, None)


def first_loss(folder):
    return json.loads(Path(folder, "ours", "metrics.jsonl").read_text().splitlines()[0])["loss"]


@run
def a_replica_without_parameters(folder):
    class Asks(hf.BertForSequenceClassification):
        def forward(self, input_ids, attention_mask, labels):
            return super().forward(input_ids, attention_mask.to(next(self.parameters()).dtype), labels=labels)

    results = []
    for wrap in (lambda each: each, safetrain.guard):
        with pytest.MonkeyPatch.context() as patch:
            replicas.pretend_two_devices(patch)
            each = trainer(folder, classifier(model=Asks(models.bert_config())), per_device_train_batch_size=4)
            patch.setattr(type(each.args), "n_gpu", 2)
            patch.setattr(each, "_wrap_model", lambda model, **_: replicas.on_two_devices(torch.nn.DataParallel(model)))
            results.append(attempt(wrap(each), "has no parameters"))
    return results[0], PREVENTED if results[1][0] == "trains to the end" else results[1]


@run
def means_of_micro_batches_averaged(folder):
    data = rows.masked(8)
    model = models.save(Path(folder, "mlm"), hf.BertForMaskedLM, models.bert_config(initializer_range=0.5))
    expected = hf.BertForMaskedLM.from_pretrained(model)(**padded(data)).loss.item()
    parts = {"model": hf.BertForMaskedLM.from_pretrained(model), "train_dataset": data, "data_collator": padded}
    with redirect_stdout(StringIO()):
        theirs = (
            trainer(folder, parts, per_device_train_batch_size=1, gradient_accumulation_steps=8).train().training_loss
        )
    settings = [
        f"model={model}",
        f"data={rows.write_jsonl(Path(folder, 'a.jsonl'), data)}",
        "data.validation_fraction=0",
    ]
    command(*job(folder), *settings, "train.micro_batch_tokens=1")
    return agrees(theirs, expected), agrees(first_loss(folder), expected)


@run
def packed_rows_that_attend_to_each_other(folder):
    parts = causal_lm(data_collator=hf.DataCollatorWithFlattening(return_position_ids=False))
    data = parts["train_dataset"][:8]
    model = Path(folder, "llama")
    parts["model"].save_pretrained(model)
    expected = parts["model"](**padded(data)).loss.item()
    with redirect_stdout(StringIO()):
        theirs = trainer(folder, parts | {"train_dataset": data}).train().training_loss
    ours = command(
        *job(folder),
        f"model={model}",
        f"data={rows.write_jsonl(Path(folder, 'a.jsonl'), data)}",
        "data.validation_fraction=0",
        "collator._target_=transformers.DataCollatorWithFlattening",
        "collator.return_position_ids=false",
    )
    if ours.status == "finished":
        return agrees(theirs, expected), agrees(first_loss(folder), expected)
    error = next(each for each in ours.findings if each.severity == "error")
    names_cause = bool(re.search("attend|position_ids", f"{error.message} {error.why}"))
    return agrees(theirs, expected), (f"error[{error.code}]", True, names_cause, None)


def crashing_metric(*_):
    return 1 / 0


@run
def metric_code_that_crashes(folder):
    parts = classifier(eval_dataset=rows.tokenised(8, 1), compute_metrics=crashing_metric)
    theirs = attempt(trainer(folder, parts, eval_strategy="epoch"), "ZeroDivision")
    return theirs, says(command(*job(folder), f"eval.metrics=[{__name__}.crashing_metric]"), "metric-failed")


@run
def a_late_batch_that_does_not_fit(folder):
    plain = hf.BertModel.forward

    def forward(self, input_ids, *args, **kwargs):
        if input_ids.numel() > 150 and torch.is_grad_enabled():
            raise torch.OutOfMemoryError("out of memory")
        return plain(self, input_ids, *args, **kwargs)

    parts = classifier({"input_ids": [9] * 30})
    data = rows.write_jsonl(Path(folder, "a.jsonl"), parts["train_dataset"])
    with mock.patch.object(hf.BertModel, "forward", forward):
        ours = command(*job(folder), f"data={data}", "data.validation_fraction=0")
        return attempt(trainer(folder, parts), "out of memory"), says(ours, "out-of-memory")


def _halfway(folder):
    attempt(trainer(folder, classifier(), save_strategy="steps", save_steps=2, max_steps=4), "")
    command(*(settings := [*job(folder), "checkpoint.every=2"]), "train.max_steps=4")
    return settings


@run
def a_damaged_newest_checkpoint(folder):
    settings = _halfway(folder)
    for file in [
        *Path(folder).glob("theirs/checkpoint-4/model.safetensors"),
        *Path(folder).glob("ours/checkpoints/*4/*.safetensors"),
    ]:
        file.write_bytes(file.read_bytes()[:-9])
    return attempt(trainer(folder, classifier()), "damaged|incomplete", resume_from_checkpoint=True), says(
        command(*settings), "checkpoint-damaged"
    )


@run
def a_resume_on_other_data(folder):
    settings = _halfway(folder)
    rows.write_csv(Path(folder, "rows.csv"), rows.labelled(64, seed=1))
    other = classifier(train_dataset=rows.tokenised(64, seed=1))
    return attempt(trainer(folder, other), "data", resume_from_checkpoint=True), says(
        command(*settings), "resume-mismatch"
    )


@run
def a_disk_too_small(folder):
    settings = job(folder)
    with (
        mock.patch.object(shutil, "disk_usage", lambda _: SimpleNamespace(free=99)),
        mock.patch.object(hf.PreTrainedModel, "save_pretrained", side_effect=OSError(28, "No space left")),
    ):
        return attempt(trainer(folder, classifier(), save_strategy="epoch"), "No space"), says(
            command(*settings), "disk-space"
        )


@run
def placeholders_saved_for_weights(folder):
    settings = job(folder)
    plain = hf.PreTrainedModel.save_pretrained

    def save(model, path, **_):
        plain(model, path, state_dict={name: each * 0 for name, each in model.state_dict().items()})

    with mock.patch.object(hf.PreTrainedModel, "save_pretrained", save):
        return attempt(trainer(folder, classifier(), save_strategy="epoch"), "export"), says(
            command(*settings), "export-mismatch"
        )


@dataclass
class TheirRank:
    """Runs a Trainer in the place of the command. A rank that is still there after a minute is taken to hang."""

    folder: str
    fault: str
    port: int

    def __call__(self, rank):
        os.environ["MASTER_PORT"] = str(self.port)
        signal.alarm(60)
        config = models.bert_config(is_decoder=True, add_cross_attention=True) if self.fault == "unused" else None
        args = {"ddp_timeout": STALL_SECONDS, "gradient_checkpointing": self.fault == "unused"}
        args["seed"] = 7 if rank == 1 and self.fault == "differ" else 0
        each = trainer(self.folder, classifier(config=config), **args)
        if rank == 1 and self.fault in ("raise", "stall"):
            inject = (faults.RaiseInForward if self.fault == "raise" else faults.SleepInForward)((), 0, None).inject
            each.model.register_forward_pre_hook(lambda *_: inject() if each.state.global_step == 2 else None)
        result = attempt(each, {"unused": "not used in producing loss", "raise": "planted"}.get(self.fault, "rank 1"))
        Path(self.folder, f"rank{rank}").write_text(json.dumps(result))
        os._exit(0)


def on_two_ranks(fault, code, prepare, folder):
    run_ranks([], 2, TheirRank(folder, fault, free_port()))
    results = [tuple(json.loads(path.read_text())) for path in Path(folder).glob("rank?")]
    config = models.bert_config(is_decoder=True, add_cross_attention=True) if fault == "unused" else None
    settings = [f"checks.stall_seconds={STALL_SECONDS}", f"train.gradient_checkpointing={fault == 'unused'}"]
    run_ranks([*job(folder, config), *settings], 2, prepare(Path(folder, "stamp")))
    ours = safetrain.Report.from_dict(json.loads(Path(folder, "ours", "report.json").read_text()))
    # A launcher ends the job when any rank has crashed.
    outcome, _, cause, _ = max(results, key=lambda each: each[2], default=("hangs", False, False, None))
    if fault == "unused" and outcome == "trains to the end":
        return PREVENTED, says(ours, code)
    # A rank's failure cannot be foreseen, so ending the job is in time.
    return (outcome, fault in ("raise", "stall") and outcome.startswith("crashes"), cause, None), says(ours, code)


RUNS["parameters_that_ddp_waits_for"] = partial(on_two_ranks, "unused", "unused-parameters", lambda _: None)
RUNS["ranks_with_other_settings"] = partial(
    on_two_ranks, "differ", "ranks-disagree", lambda _: faults.OnRank(1, faults.change_the_seed)
)
RUNS["a_rank_that_raises"] = partial(on_two_ranks, "raise", "rank-failed", partial(faults.RaiseInForward, (1,), 5))
RUNS["a_rank_that_stalls"] = partial(on_two_ranks, "stall", "rank-stalled", partial(faults.SleepInForward, (1,), 5))
