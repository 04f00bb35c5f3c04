"""The change that fixes a broken rule, spelt for the command or for Python. Only what is sure to work is offered."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from safetrain.checks.rules.ranges import FitsBudget, FitsPositions, InTable, Rule
from safetrain.data.violations import Cause, Violation
from safetrain.findings import Finding
from safetrain.findings.text import listed
from safetrain.models.probing.probe import LENGTH, TARGET_LENGTH, growing_setting
from safetrain.models.probing.prober import Prober

# An id this many times the table's size is a damaged row, and no reason for a larger table.
_WILD = 16


@dataclass(frozen=True)
class Spelling:
    """How a user resizes the embeddings, and sets a field of the model's config."""

    resize: str
    config_field: str


COMMAND = Spelling("model.resize_embeddings=true", "model.config.{}={}")
PYTHON = Spelling("model.resize_token_embeddings(len(tokenizer))", "build the model with {}={}")


@dataclass(frozen=True)
class Fixes:
    """`vocabulary_sizes` are those of the model's embedding matrices.

    `from_scratch` makes a prober that can build the model at other sizes. It returns None for pretrained weights,
    which would no longer fit.
    """

    spelling: Spelling
    tokenizer: Any
    vocabulary_sizes: Collection[int]
    from_scratch: Callable[[], Prober | None] = lambda: None

    @cached_property
    def _tokenizer_size(self) -> int:
        """One more than the largest id. `vocab_size` leaves added tokens out, and `len` misses gaps."""
        return max(self.tokenizer.get_vocab().values()) + 1 if hasattr(self.tokenizer, "get_vocab") else 0

    def added_to(self, violations: list[Violation]) -> list[Violation]:
        """Diagnoses each broken rule once, by its largest value, so that one change covers all of its rows."""
        extremes: dict[Rule, int] = {}
        for each in violations:
            if each.rule is not None:
                extremes[each.rule] = max(extremes.get(each.rule, each.extreme), each.extreme)
        causes = {rule: self._diagnose(rule, extreme) for rule, extreme in extremes.items()}
        return [each if each.rule is None else replace(each, cause=causes[each.rule]) for each in violations]

    def _diagnose(self, rule: Rule, extreme: int) -> Cause:
        cause = rule.cause()
        if isinstance(rule, FitsBudget):
            return replace(cause, setting=f"{rule.why}={min(extreme, rule.model_limit or extreme)}")
        if isinstance(rule, FitsPositions):
            return self._with_larger_table(rule, TARGET_LENGTH if rule.is_target else LENGTH, extreme)
        if not isinstance(rule, InTable) or rule.below:
            return cause
        holds_tokens = rule.role != "token_type_ids" and rule.bound.limit in self.vocabulary_sizes
        if holds_tokens and extreme < self._tokenizer_size:
            return replace(
                cause,
                code="tokenizer-larger-than-model",
                why=f"{cause.why}, and the tokenizer has {self._tokenizer_size} ids",
                setting=self.spelling.resize,
                advice="use the model's own tokenizer",
            )
        if rule.role == "labels" and not holds_tokens and extreme == rule.bound.limit:
            wider = self.spelling.config_field.format("num_labels", extreme + 1)
            return replace(cause, advice=f"number the classes from 0, or {wider}")
        return cause if extreme > _WILD * rule.bound.limit else self._with_larger_table(rule, rule.role, extreme + 1)

    def _with_larger_table(self, rule: InTable | FitsPositions, what: str, needed: int) -> Cause:
        prober = self.from_scratch()
        field = growing_setting(prober, what, rule.bound, needed) if prober else None
        return replace(rule.cause(), setting=self.spelling.config_field.format(*field)) if field else rule.cause()

    def tokenizer_too_large(self, found: list[Finding]) -> list[Finding]:
        """Warns of ids that the model lacks and that no row uses, unless a finding in `found` covers them."""
        size = max(self.vocabulary_sizes, default=0)
        if not 0 < size < self._tokenizer_size or any(self.spelling.resize in finding.fix for finding in found):
            return []
        extra = sorted((index, token) for token, index in self.tokenizer.get_vocab().items() if index >= size)
        message = f"the tokenizer has {self._tokenizer_size} ids, and the model's embedding matrix has {size} rows"
        why = f"no row uses the rest, but the trained model would fail on text with {listed((t for _, t in extra), 4)}"
        return [Finding("tokenizer-larger-than-model", "warning", message, self.spelling.resize, why)]
