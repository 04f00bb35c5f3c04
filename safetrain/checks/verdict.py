"""From a survey of somebody else's data and model to all of its findings."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from transformers import PreTrainedModel

from safetrain.checks.behaviour.checked_model import CheckedModel
from safetrain.checks.behaviour.failures import Slip, Tally, finding_of
from safetrain.checks.behaviour.named_batch import NamedBatch
from safetrain.checks.rules.ranges import FitsPositions, InTable
from safetrain.data.violations import Cause
from safetrain.findings import Example, Finding
from safetrain.findings.text import listed, nearest
from safetrain.models.probing.model_copy import ModelCopy
from safetrain.models.probing.probe import LENGTH, TARGET_LENGTH, growing_setting
from safetrain.models.probing.prober import Prober
from safetrain.models.provenance import was_loaded
from safetrain.models.special_tokens import as_ids
from safetrain.tasks.preprocessing.tokenised import BY_PRODUCTS

_RESIZE = "model.resize_token_embeddings(len(tokenizer))"


def row_findings(checked: CheckedModel, tally: Tally) -> list[Finding]:
    return [finding_of(_with_fix(checked, cause, slips), slips) for cause, slips in tally.slips()]


def _with_fix(checked: CheckedModel, cause: Cause, slips: list[Slip]) -> Cause:
    rule = slips[0].rule
    if not isinstance(rule, InTable | FitsPositions):
        return cause
    extreme = max(int(slip.example.value or 0) for slip in slips)
    if isinstance(rule, FitsPositions):
        setting = _longer_table(checked, rule, extreme)
        return replace(cause, setting=f"build the model with {setting[0]}={setting[1]}") if setting else cause
    if rule.bound.limit in checked.embedding_sizes.values() and 0 <= extreme < (
        size := tokenizer_size(checked.tokenizer)
    ):
        why = f"{cause.why}, and the tokenizer has {size} ids"
        return replace(
            cause, code="tokenizer-larger-than-model", why=why, setting=_RESIZE, advice="use the model's own tokenizer"
        )
    if (
        rule.role == "labels"
        and extreme == rule.bound.limit
        and rule.bound.limit not in checked.embedding_sizes.values()
    ):
        return replace(cause, advice=f"number the classes from 0, or build the model with num_labels={extreme + 1}")
    return cause


def _longer_table(checked: CheckedModel, rule: FitsPositions, needed: int) -> tuple[str, int] | None:
    """Only for a model that is trained from scratch: pretrained weights would no longer fit."""
    core = (
        next((each for each in checked.model.modules() if isinstance(each, PreTrainedModel)), None)
        if checked.model
        else None
    )
    if core is None or any(map(was_loaded, core.parameters())):
        return None
    prober = Prober.of(core)
    prober.construct = type(core)
    return growing_setting(prober, TARGET_LENGTH if rule.is_target else LENGTH, rule.bound, needed)


def tokenizer_size(tokenizer: Any) -> int:
    return max(tokenizer.get_vocab().values()) + 1 if hasattr(tokenizer, "get_vocab") else 0


def tokenizer_findings(checked: CheckedModel, generates: bool, found: list[Finding]) -> list[Finding]:
    tokenizer, results = checked.tokenizer, []
    size, rows = tokenizer_size(tokenizer), max(checked.embedding_sizes.values(), default=0)
    if 0 < rows < size and not any(_RESIZE in finding.fix for finding in found):
        message = f"the tokenizer has {size} ids, and the model's embedding matrix has {rows} rows"
        why = "no row uses the rest, but the model would fail on a text that does"
        results.append(Finding("tokenizer-larger-than-model", "warning", message, _RESIZE, why))
    cores = [each for each in checked.prober.model.modules() if isinstance(each, PreTrainedModel)]
    stops = as_ids(getattr(getattr(cores[0], "generation_config", None), "eos_token_id", None)) if cores else []
    if generates and stops and (end := getattr(tokenizer, "eos_token_id", None)) not in (None, *stops):
        message = f"the tokenizer ends a text with id {end}, and generation stops at {listed(stops)}"
        fix = f"model.generation_config.eos_token_id = {end}"
        results.append(Finding("special-token-mismatch", "warning", message, fix, "the trained model would not stop"))
    return results


def unused_columns(checked: CheckedModel, split: str, row: Any, batched: Iterable[str]) -> list[Finding]:
    """Columns that look as if they were meant for the model. An id or the original text does not."""
    if not checked.positions or not hasattr(row, "keys"):
        return []
    batched = list(batched)
    # Not inputs_embeds and the like, which stand in for an input that is there.
    absent = [name for name in checked.arguments if name not in row and not re.search("embeds|cache|past", name)]
    absent = [name for name in absent if name not in batched or name != "labels"]  # Collators rename `label`.
    findings = []
    for column in dict.fromkeys([*(key for key in row.keys() if isinstance(key, str)), *batched]):  # noqa: SIM118
        reaches = column in batched and column in checked.arguments
        if reaches or column in BY_PRODUCTS or isinstance(row.get(column), str):
            continue
        guess = nearest(column, absent, cutoff=0.8) if column not in checked.arguments else None
        if guess or (column in batched and column.endswith(("label", "labels"))):
            fix = (
                f"rename it if it is meant to be {guess}" if guess else "pass it to a model that takes it, or remove it"
            )
            message = f"the column {column} never reaches the model"
            findings.append(
                Finding("unused-column", "warning", message, fix, examples=(Example(split, column=column),))
            )
    return findings


def fails_as_replica(checked: CheckedModel, sheet: NamedBatch) -> bool:
    """Whether the model stops when its weights are plain attributes, as they are in torch's own replicas."""
    assert checked.model is not None
    prober = ModelCopy(checked.model, checked.forward)
    for module in prober.model.modules():
        vars(module).update(module._parameters, _parameters={})
    error = prober.run(sheet.batch).error
    return isinstance(error, StopIteration) or isinstance(getattr(error, "__cause__", None), StopIteration)
