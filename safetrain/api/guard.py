"""`guard`: all of the checks, for a transformers.Trainer."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import wraps
from itertools import takewhile
from typing import Any, TypeVar

import torch
from torch.utils.data import get_worker_info
from transformers import Trainer, TrainerCallback

from safetrain.api.checking import across_ranks, examine_all, failure, settled, waivers_of
from safetrain.api.collator import ValidatedCollator
from safetrain.api.sources import Source, is_stream
from safetrain.api.updates import UpdateGuard
from safetrain.checks.behaviour.batch_checker import BatchChecker
from safetrain.checks.behaviour.checked_model import CheckedModel
from safetrain.checks.behaviour.weights import made_for_bf16, weight_findings
from safetrain.checks.behaviour.wiring import unused_columns
from safetrain.checks.rules.statistics import SAMPLED_ROWS
from safetrain.checks.sources.collated import text_of
from safetrain.checks.sources.collated_scan import CollatedScan
from safetrain.findings import Example, Finding, Report, usage_error
from safetrain.findings.text import listed, render
from safetrain.models.calling import Forward
from safetrain.models.randomness import random_state_kept
from safetrain.strategies.replicas import patch_data_parallel

T = TypeVar("T", bound=Trainer)


def guard(trainer: T, allow: Iterable[str] = ()) -> T:
    """The same trainer. Its `train()` now checks every row and rehearses first, and raises SafetrainError.

    Afterwards `trainer.safetrain_report` holds the findings.
    """
    if not isinstance(trainer, Trainer):
        raise usage_error(
            f"a {type(trainer).__name__} is not a transformers.Trainer", "use safetrain.check for other loops"
        )
    existing = next((each for each in trainer.callback_handler.callbacks if isinstance(each, _Guard)), None)
    (existing or _Guard(trainer)).allow = waivers_of(allow).allow
    return trainer


class _Guard(TrainerCallback):
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.allow: list[str] = []
        self._updates = UpdateGuard(trainer)
        self._training = self._examined = False
        self._plain_loader = trainer.get_train_dataloader
        trainer.train = self._guarded(trainer.train)
        trainer.get_train_dataloader = self._loader
        trainer.evaluate, trainer.predict = (
            patch_data_parallel()(each) for each in (trainer.evaluate, trainer.predict)
        )
        trainer.add_callback(self)
        trainer.add_callback(self._updates)

    def _guarded(self, train: Any) -> Any:
        @wraps(train)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            collator = self._trainer.data_collator
            self._training = True
            self._examined = False
            try:
                with patch_data_parallel():
                    return train(*args, **kwargs)
            finally:
                self._trainer.data_collator = collator
                self._training = False

        return guarded

    def _loader(self) -> Any:
        """This is the first thing that `train` does once the model is final, and the last before it is wrapped."""
        if not self._training or self._examined:
            return self._plain_loader()
        trainer = self._trainer
        self._examined = True
        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        tokenizer = tokenizer if hasattr(tokenizer, "get_vocab") else getattr(trainer.data_collator, "tokenizer", None)
        # Each rank rehearses a batch of its own.
        scan = CollatedScan(BatchChecker(_checked(trainer, tokenizer)), trainer.args.process_index + 1)
        trainer.data_collator = collator = _TrainersCollator(trainer, scan.checker, self.allow)
        loader = self._plain_loader()
        with random_state_kept():
            try:
                report = self._examine(scan, loader)
            except Exception as error:  # The other ranks are waiting for this one's verdict.
                report = Report([failure(error)], dry_runs=["failed"])
        self._conclude(report)
        collator.active = True
        self._updates.scan = scan
        return loader

    def _examine(self, scan: CollatedScan, loader: Any) -> Report:
        trainer = self._trainer
        args = self._trainer.args
        sources = {"train": _source(loader, args.per_device_train_batch_size)}
        for split, name in _eval_splits(trainer):
            sources[split] = _source(trainer.get_eval_dataloader(name), args.per_device_eval_batch_size)
        # The Trainer drops the text that the rows were made from.
        sampled = 0 if sources["train"].is_stream else min(len(trainer.train_dataset), SAMPLED_ROWS)
        texts = [str(text) for text in takewhile(bool, (text_of(trainer.train_dataset[at]) for at in range(sampled)))]
        # Reading a stream may use it up, or change its order.
        streams = [split for split, source in sources.items() if source.is_stream]
        report = examine_all(scan, {split: each for split, each in sources.items() if split not in streams}, texts)
        report.checks_not_run |= {f"scan of the {split} split": "a stream is checked as it passes" for split in streams}
        if scan.input_names and "train" not in streams:
            # The Trainer has dropped the columns that the model does not name.
            dropped = unused_columns(scan.checker.checked, "train", trainer.train_dataset[0], scan.input_names)
            report.findings += [finding for finding in dropped if finding not in report.findings]
        report.findings += weight_findings(trainer.model, trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled)
        if args.fp16 and not any(finding.code == "fp16-overflow" for finding in report.findings):
            report.findings += made_for_bf16(trainer.model)
        report.findings += [*_optimizer_findings(trainer), *_label_maps(trainer)]
        return report

    def _conclude(self, report: Report) -> None:
        report.devices = [str(self._trainer.args.device)]
        self._trainer.safetrain_report = report = across_ranks(settled(report, waivers_of(self.allow)))
        report.raise_on_error()
        if self._trainer.args.process_index == 0:
            for finding in report.findings:
                print(render(finding), file=sys.stderr)


class _TrainersCollator(ValidatedCollator):
    """It knows the data sets, and so can say which row of which."""

    def __init__(self, trainer: Any, checker: BatchChecker, allow: list[str]) -> None:
        self.collator = trainer.data_collator
        self._checker = checker
        self._waivers = waivers_of(allow)
        self._said = {"duplicate-bos"} if not is_stream(trainer.train_dataset) else set()
        self.active = False
        self._splits = {"train": trainer.train_dataset}
        self._splits |= {
            split: trainer.eval_dataset[name] if name else trainer.eval_dataset for split, name in _eval_splits(trainer)
        }
        # In one process that reads one stream, the rows can be counted as they pass.
        self._passed = (
            0 if is_stream(trainer.train_dataset) and len(self._splits) == trainer.args.world_size == 1 else None
        )

    def __call__(self, rows: Any) -> Any:
        if not self.active:
            return self.collator(rows)
        batch = super().__call__(rows)
        self._passed = None if self._passed is None else self._passed + len(rows)
        return batch

    def _locate(self, example: Example, row: Any, place: int) -> Example:
        if self._passed is not None and get_worker_info() is None:
            return replace(example, split="train", row=self._passed + place)
        for split, rows in self._splits.items():
            for index in range(0 if is_stream(rows) else len(rows)):
                if _same_row(row, rows[index]):
                    return replace(example, split=split, row=index)
        return super()._locate(example, row, place)

    def __getstate__(self) -> bytes:
        """A worker that is spawned gets neither the data sets nor the Trainer's own loss, which holds the model."""
        sent = object.__new__(ValidatedCollator)
        vars(sent).update(vars(self), _splits={})
        vars(sent)["active"] &= not isinstance(self._checker.checked.forward, _OwnLoss)
        vars(sent)["_checker"] = self._checker if sent.active else None
        return sent.__getstate__()


class _OwnLoss:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def __call__(self, model: Any, batch: Any) -> Any:
        return self._trainer.compute_loss(model, batch)


def _checked(trainer: Any, tokenizer: Any) -> CheckedModel:
    args = trainer.args
    autocast = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(trainer.accelerator.mixed_precision)
    if args.n_gpu > 1:
        autocast = None  # The Trainer does not hand its DataParallel to accelerate, which is what applies autocast.
    shards = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
    return CheckedModel(trainer.model, _forward(trainer), tokenizer, autocast, args.device if shards else None)


def _forward(trainer: Any) -> Forward | None:
    own = type(trainer).compute_loss is not Trainer.compute_loss or trainer.compute_loss_func is not None
    return _OwnLoss(trainer) if own else None


def _source(loader: Any, batch_size: int) -> Source:
    # accelerate's loader wraps torch's, and shards a stream in a data set of its own.
    return replace(
        Source.of(getattr(loader, "base_dataloader", loader), loader.collate_fn, batch_size), batch_size=batch_size
    )


def _eval_splits(trainer: Any) -> Iterator[tuple[str, str | None]]:
    if isinstance(trainer.eval_dataset, Mapping):
        yield from ((f"eval_{name}", name) for name in trainer.eval_dataset)
    elif trainer.eval_dataset is not None:
        yield "validation", None


def _same_row(given: Any, stored: Any) -> bool:
    """The Trainer has removed some of a row's columns."""
    if isinstance(given, Mapping) and isinstance(stored, Mapping):
        return all(key in stored and _same_row(value, stored[key]) for key, value in given.items())
    try:
        return (
            bool(given == stored)
            if not hasattr(given, "shape")
            else torch.equal(torch.as_tensor(given), torch.as_tensor(stored))
        )
    except (RuntimeError, TypeError, ValueError):
        return False


def _optimizer_findings(trainer: Any) -> list[Finding]:
    """An optimizer that the user made may be from before a layer was replaced or unfrozen."""
    if trainer.optimizer is None or trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        return []
    held = {id(each) for group in trainer.optimizer.param_groups for each in group["params"]}
    trainable = {name: each for name, each in trainer.model.named_parameters() if each.requires_grad}
    if not trainable or any(id(each) in held for each in trainable.values()):
        return []
    message = f"the optimizer holds none of the trainable parameters: {listed(trainable, 2)}"
    return [Finding("nothing-to-train", "error", message, "build the optimizer after the model is final")]


def _label_maps(trainer: Any) -> list[Finding]:
    def names(rows: Any) -> list[str] | None:
        features = getattr(rows, "features", None) or {}
        return getattr(features.get("label") or features.get("labels"), "names", None)

    trained = names(trainer.train_dataset)
    findings = []
    for split, name in _eval_splits(trainer):
        scored = names(trainer.eval_dataset[name] if name else trainer.eval_dataset)
        if (
            trained
            and scored
            and (ids := [i for i, each in enumerate(scored) if each in trained and trained.index(each) != i])
        ):
            why = f"{scored[ids[0]]!r} is {trained.index(scored[ids[0]])} in the training set and {ids[0]} there"
            message = f"the {split} split numbers its classes in another way"
            fix = "cast both to one ClassLabel by name"
            findings.append(
                Finding("suspicious-labels", "error", message, fix, why, examples=(Example(split, column="label"),))
            )
    return findings
