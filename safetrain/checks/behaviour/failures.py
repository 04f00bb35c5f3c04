"""A fault in one row of somebody else's batch, and how many of those become findings."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from safetrain.checks.behaviour.named_batch import NamedBatch
from safetrain.checks.rules.ranges import FitsPositions, Rule, row_cause
from safetrain.data.violations import Cause
from safetrain.findings import Example, Finding
from safetrain.findings.finding import MAX_EXAMPLES
from safetrain.findings.text import describe_error
from safetrain.models.probing.model_copy import Pass
from safetrain.models.probing.watch import OverrunError

CANNOT_RUN = "dry-run-failed"
_INDEX_ERROR = re.compile(r"out of (range|bounds?)|index out of", re.IGNORECASE)
_SPECIAL_TOKEN = re.compile(r"(pad|eos|decoder_start)_token_id|padding token|<eos> token")
_WRONG_LOSS = (
    "a class is one integer a row, a regression one float with num_labels=1, and several classes a float for each"
)


@dataclass(frozen=True)
class Slip:
    """`place` is in the batch. Unless `is_certain`, the row may only have shared a batch with the one at fault."""

    cause: Cause
    place: int
    example: Example
    is_certain: bool = True
    rule: Rule | None = None

    @classmethod
    def of_failure(cls, result: Pass, place: int, is_certain: bool) -> "Slip":
        assert result.error is not None
        example = Example(detail=describe_error(result.error))
        if isinstance(result.error, OverrunError):
            lookup = result.error.lookup
            column = " and ".join(sorted(lookup.sources)) or None
            detail = f"{column or 'its size'} gives {result.error}".replace(" overruns", ", which overruns", 1)
            example = Example(column=column, value=str(lookup.overrun), detail=detail)
        return cls(cause_of_failure(result), place, example, is_certain)


def slips_of(rule: Rule, sheet: NamedBatch) -> Iterator[Slip]:
    if (breach := rule.apply(sheet.columns)) is None:
        return
    by_rows = sheet.has_rows(rule.column)
    # Padding makes every row as long as the longest.
    certain = by_rows and not (isinstance(rule, FitsPositions) and len(breach.rows) == sheet.count > 1)
    for nth, place in enumerate(breach.rows if by_rows else range(sheet.count)):
        value, context = (each[nth if by_rows else 0].item() for each in (breach.values, breach.context))
        example = Example(column=rule.column, value=str(value), detail=f"{rule.column} {rule.detail(value, context)}")
        yield Slip(rule.cause(), int(place), example, certain, rule)


def is_index_error(error: Exception) -> bool:
    return isinstance(error, OverrunError) or bool(
        _INDEX_ERROR.search(str(error))
        and "index" in repr(error).lower()
        and "tuple" not in str(error)
        and "Dimension" not in str(error)
    )


def cause_of_failure(result: Pass) -> Cause:
    error = result.error
    assert error is not None
    if isinstance(error, OverrunError):
        table, size = error.lookup.table, error.lookup.size
        why = f"{table} has {size} rows" if table else ""
        if error.lookup.in_loss:
            return row_cause("label-out-of-range", "a label that the loss has no class for", why, "correct the labels")
        what = f"an index that overruns {table or 'a tensor of the model'}"
        return row_cause("index-out-of-range", what, why, "correct the rows, or make the table larger")
    if is_index_error(error):
        return row_cause("index-out-of-range", "an index that is out of range", "", "correct the rows")
    if result.losses and not result.losses[-1].finished:
        what = f"labels that do not suit the model's loss, {result.losses[-1].function}"
        return row_cause("task-mismatch", what, _WRONG_LOSS, "change the labels' type, num_labels or problem_type")
    if _SPECIAL_TOKEN.search(str(error)):
        what, advice = (
            "a special token that the model's config does not match",
            "copy the id from the tokenizer to model.config",
        )
        return row_cause("special-token-mismatch", what, "", advice)
    advice = "read the error; if your loop calls the model in another way, pass forward=lambda model, batch: loss"
    return Cause(CANNOT_RUN, "row makes the model raise an error", "rows make the model raise an error", advice=advice)


class Tally:
    """Slips by cause, each row once."""

    def __init__(self) -> None:
        self._rows: dict[Cause, dict[tuple[str | None, int | None], Slip]] = defaultdict(dict)

    def add(self, slip: Slip, split: str | None, row: int | None) -> None:
        located = replace(slip, example=replace(slip.example, split=split, row=row))
        self._rows[slip.cause].setdefault((split, row), located)

    def slips(self) -> Iterable[tuple[Cause, list[Slip]]]:
        return [(cause, list(rows.values())) for cause, rows in self._rows.items()]

    @property
    def unruled(self) -> int:
        """The rows that each took a forward pass to find."""
        return sum(len(slips) for _, slips in self.slips() if slips[0].rule is None)


def finding_of(cause: Cause, slips: list[Slip]) -> Finding:
    fix, examples = ", or ".join(filter(None, (cause.setting, cause.advice))), [slip.example for slip in slips]
    return Finding(
        cause.code,
        cause.severity,
        cause.headline(len(slips)),
        fix,
        cause.why,
        len(slips),
        (),
        tuple(examples[:MAX_EXAMPLES]),
    )
