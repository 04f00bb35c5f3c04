"""The setting that fixes a broken rule. Only what is sure to work is offered."""

from dataclasses import replace

from safetrain.checks.rules.ranges import FitsBudget, FitsPositions, InTable, Rule
from safetrain.data.violations import Cause
from safetrain.findings import Finding
from safetrain.findings.text import listed
from safetrain.models.limits import Limits
from safetrain.models.probing.probe import LENGTH, TARGET_LENGTH, growing_setting
from safetrain.models.probing.prober import Prober
from safetrain.tasks.core.base import Task

_RESIZE = "model.resize_embeddings=true"
# An id this many times the table's size is a damaged row, and no reason for a larger table.
_WILD = 16


def diagnose(rule: Rule, extreme: int, task: Task, prober: Prober, limits: Limits) -> Cause:
    """`extreme` is the largest value or length that breaks the rule."""
    cause, spec = rule.cause(), task.spec
    if cause.code in task.config.checks.allow:
        return replace(cause, severity="warning")  # Its rows stay, and the waiver makes a note of it.
    if isinstance(rule, FitsBudget):
        model_limit = limits.max_length if rule.column == "input_ids" else limits.max_target_length
        return replace(cause, setting=f"{rule.why}={min(extreme, model_limit or extreme)}")
    if isinstance(rule, FitsPositions):
        what, needed = LENGTH if rule.column == "input_ids" else TARGET_LENGTH, extreme
    elif isinstance(rule, InTable) and not rule.below:
        holds_words = rule.column.endswith("input_ids") or (rule.column == "labels" and task.head.writes_words)
        if holds_words and extreme < spec.tokenizer_size and not spec.settings.resize_embeddings:
            why = f"{cause.why}, and the tokenizer has {spec.tokenizer_size} ids"
            code = cause.code if task.tokenised else "tokenizer-larger-than-model"
            return replace(cause, code=code, why=why, setting=_RESIZE, advice="use the model's own tokenizer")
        if extreme > _WILD * rule.bound.limit:
            return cause
        what, needed = rule.column, extreme + 1
    else:
        return cause
    # Pretrained weights would no longer fit a larger table.
    setting = None if spec.settings.pretrained else growing_setting(prober, what, rule.bound, needed)
    return replace(cause, setting=f"model.config.{setting[0]}={setting[1]}") if setting else cause


def tokenizer_against_table(task: Task, limits: Limits, found: list[Finding]) -> list[Finding]:
    """A tokenizer with ids beyond the table, where no finding in `found` already says so."""
    spec, words = task.spec, limits.values.get("input_ids")
    if words is None or spec.tokenizer_size <= words.limit or any(_RESIZE in finding.fix for finding in found):
        return []
    extra = sorted((i, token) for token, i in spec.require_tokenizer().get_vocab().items() if i >= words.limit)
    message = f"the tokenizer has {spec.tokenizer_size} ids, and the model's embedding matrix has {words.limit} rows"
    why = f"no row uses the rest, but the trained model would fail on text with {listed((t for _, t in extra), 4)}"
    return [Finding("tokenizer-larger-than-model", "warning", message, _RESIZE, why)]
