"""From a survey of somebody else's data and model to all of its findings."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from transformers import PreTrainedModel

from safetrain.checks.rules import FitsPositions, InTable
from safetrain.checks.sheet import Sheet
from safetrain.checks.slips import Slip, Tally, finding_of
from safetrain.checks.subject import Subject
from safetrain.data.faults import Cause
from safetrain.findings import Example, Finding
from safetrain.findings.text import listed, nearest
from safetrain.models.probe import LENGTH, TARGET_LENGTH, growing_setting
from safetrain.models.provenance import was_loaded
from safetrain.models.special_tokens import as_ids
from safetrain.models.twin import Twin
from safetrain.models.watched import Watched
from safetrain.tasks.tokenised import BY_PRODUCTS

_RESIZE = "model.resize_token_embeddings(len(tokenizer))"


def row_findings(subject: Subject, tally: Tally) -> list[Finding]:
    return [finding_of(_cured(subject, cause, slips), slips) for cause, slips in tally.slips()]


def _cured(subject: Subject, cause: Cause, slips: list[Slip]) -> Cause:
    rule = slips[0].rule
    if not isinstance(rule, InTable | FitsPositions):
        return cause
    extreme = max(int(slip.example.value or 0) for slip in slips)
    if isinstance(rule, FitsPositions):
        setting = _longer_table(subject, rule, extreme)
        return replace(cause, cure=f"build the model with {setting[0]}={setting[1]}") if setting else cause
    if rule.bound.limit in subject.word_tables.values() and 0 <= extreme < (size := tokenizer_size(subject.tokenizer)):
        why = f"{cause.why}, and the tokenizer has {size} ids"
        return replace(
            cause, code="tokenizer-larger-than-model", why=why, cure=_RESIZE, advice="use the model's own tokenizer"
        )
    if rule.role == "labels" and extreme == rule.bound.limit and rule.bound.limit not in subject.word_tables.values():
        return replace(cause, advice=f"number the classes from 0, or build the model with num_labels={extreme + 1}")
    return cause


def _longer_table(subject: Subject, rule: FitsPositions, needed: int) -> tuple[str, int] | None:
    """Only for a model that is trained from scratch: pretrained weights would no longer fit."""
    core = (
        next((each for each in subject.model.modules() if isinstance(each, PreTrainedModel)), None)
        if subject.model
        else None
    )
    if core is None or any(map(was_loaded, core.parameters())):
        return None
    twin = Twin.of(core)
    twin.construct = type(core)
    return growing_setting(twin, TARGET_LENGTH if rule.is_target else LENGTH, rule.bound, needed)


def tokenizer_size(tokenizer: Any) -> int:
    return max(tokenizer.get_vocab().values()) + 1 if hasattr(tokenizer, "get_vocab") else 0


def tokenizer_findings(subject: Subject, generates: bool, found: list[Finding]) -> list[Finding]:
    tokenizer, results = subject.tokenizer, []
    size, rows = tokenizer_size(tokenizer), max(subject.word_tables.values(), default=0)
    if 0 < rows < size and not any(_RESIZE in finding.fix for finding in found):
        message = f"the tokenizer has {size} ids, and the model's word table has {rows} rows"
        why = "no row uses the rest, but the model would fail on a text that does"
        results.append(Finding("tokenizer-larger-than-model", "warning", message, _RESIZE, why))
    cores = [each for each in subject.twin.model.modules() if isinstance(each, PreTrainedModel)]
    stops = as_ids(getattr(getattr(cores[0], "generation_config", None), "eos_token_id", None)) if cores else []
    if generates and stops and (end := getattr(tokenizer, "eos_token_id", None)) not in (None, *stops):
        message = f"the tokenizer ends a text with id {end}, and generation stops at {listed(stops)}"
        fix = f"model.generation_config.eos_token_id = {end}"
        results.append(Finding("special-token-mismatch", "warning", message, fix, "the trained model would not stop"))
    return results


def unused_columns(subject: Subject, split: str, row: Any, batched: Iterable[str]) -> list[Finding]:
    """Columns that look as if they were meant for the model. An id or the original text does not."""
    if not subject.positions or not hasattr(row, "keys"):
        return []
    batched = list(batched)
    # Not inputs_embeds and the like, which stand in for an input that is there.
    absent = [name for name in subject.arguments if name not in row and not re.search("embeds|cache|past", name)]
    absent = [name for name in absent if name not in batched or name != "labels"]  # Collators rename `label`.
    findings = []
    for column in dict.fromkeys([*(key for key in row.keys() if isinstance(key, str)), *batched]):  # noqa: SIM118
        reaches = column in batched and column in subject.arguments
        if reaches or column in BY_PRODUCTS or isinstance(row.get(column), str):
            continue
        guess = nearest(column, absent, cutoff=0.8) if column not in subject.arguments else None
        if guess or (column in batched and column.endswith(("label", "labels"))):
            fix = (
                f"rename it if it is meant to be {guess}" if guess else "pass it to a model that takes it, or remove it"
            )
            message = f"the column {column} never reaches the model"
            findings.append(
                Finding("unused-column", "warning", message, fix, examples=(Example(split, column=column),))
            )
    return findings


def fails_as_replica(subject: Subject, sheet: Sheet) -> bool:
    """Whether the model stops when its weights are plain attributes, as they are in torch's own replicas."""
    assert subject.model is not None
    twin = Watched(subject.model, subject.forward)
    for module in twin.model.modules():
        vars(module).update(module._parameters, _parameters={})
    error = twin.run(sheet.batch).error
    return isinstance(error, StopIteration) or isinstance(getattr(error, "__cause__", None), StopIteration)
