"""What can be wrong with compared answers."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from safetrain.data.rows import Ints, Rows
from safetrain.data.violations import UNUSABLE, Cause, Violation, rows_with_problem, violations_at
from safetrain.findings import Finding
from safetrain.findings.finding import MAX_EXAMPLES
from safetrain.findings.text import counted
from safetrain.scores.statistic import Statistic, mean
from safetrain.tasks.preferences.encoding import ANSWER_TOKENS, DESIRABLE, IDENTICAL, KEY, PREFIXES, PROMPTS_DIFFER
from safetrain.tasks.preprocessing.causal_rows import PROBLEM
from safetrain.tasks.preprocessing.tokenise import FULL_LENGTH, overlong_rows

_OTHER_PROMPTS = Cause(
    "prompts-differ",
    "pair has answers to two different prompts",
    "pairs have answers to two different prompts",
    "the loss would compare the prompts, and not the answers",
    advice="correct the rows, or name a column of prompts in data.text",
)
_EQUAL = Cause(
    "identical-pair",
    "pair has the same text as chosen and as rejected",
    "pairs have the same text as chosen and as rejected",
    "such a pair has no gradient",
    advice="check data.chosen and data.rejected",
)
# People disagree, so any real set has a few contradictions.
_USUAL_CONTRADICTIONS = 0.02
# In sets that people have rated, the longer answer wins about two pairs in three.
_MOST_BY_LENGTH = 0.85
_FEWEST_PAIRS = 40


def unusable_rows(rows: Rows, budget: int | None, policy: str, is_labelled: bool) -> list[Violation]:
    has_problem = rows.filled(PROBLEM)
    differ = rows.flagged(PROMPTS_DIFFER)
    found = rows_with_problem(UNUSABLE, rows, PROBLEM)
    found += violations_at(_OTHER_PROMPTS, rows, differ, rows.example)
    found += overlong_rows(rows, FULL_LENGTH, budget, policy, "prompt and answer")
    if not is_labelled:
        return found
    identical = rows.flagged(IDENTICAL)
    found += violations_at(_EQUAL, rows, identical, rows.example)
    if policy in ("skip", "stop"):
        return found
    prefixes = [prefix for prefix in PREFIXES if prefix + KEY in rows.columns]
    usable = ~(has_problem | differ | identical)
    lost = usable & np.any([rows.values(prefix + ANSWER_TOKENS) == 0 for prefix in prefixes], axis=0)
    setting = "data.overlong=truncate_left" if policy == "truncate" else "data.overlong=skip"
    one, many = (f"{subject} a whole answer to the budget of {budget} tokens" for subject in ("row loses", "rows lose"))
    cut = Cause("no-target-tokens", one, many, "the prompt fills it", setting, "raise data.max_length")
    found += violations_at(cut, rows, lost, rows.example)
    if len(prefixes) == 2:
        one, many = (f"{subject} equal answers once cut to {budget} tokens" for subject in ("pair has", "pairs have"))
        same = usable & ~lost & (rows.values(KEY) == rows.values(f"rejected_{KEY}"))
        cause = Cause("identical-pair", one, many, "they differ only after the cut", "data.overlong=skip", cut.advice)
        found += violations_at(cause, rows, same, rows.example)
    return found


def contradictions(rows: Rows) -> list[Finding]:
    keys = rows.values(KEY)
    if f"rejected_{KEY}" in rows.columns:
        others = rows.values(f"rejected_{KEY}")
        # Swapping the answers of a pair negates the difference of their hashes.
        is_contradicted = np.isin(keys - others, others - keys)
        subject = ("pair stands", "pairs stand")
    else:
        desirable = rows.flagged(DESIRABLE)
        is_contradicted = np.isin(keys, keys[desirable]) & np.isin(keys, keys[~desirable])
        subject = ("answer stands", "answers stand")
    indices = np.flatnonzero(is_contradicted)
    if not len(indices):
        return []
    message = f"{counted(len(indices), *subject)} in the training rows with the opposite verdict too"
    examples = tuple(rows.example(index) for index in indices[:MAX_EXAMPLES].tolist())
    finding = Finding("contradicting-pairs", "note", message, count=len(indices), examples=examples)
    if len(indices) <= _USUAL_CONTRADICTIONS * len(rows):
        return [finding]
    return [replace(finding, severity="warning", fix="keep one verdict for each", why="their gradients cancel")]


def win_rate(indices: list[int], margins: ArrayLike) -> Statistic:
    """The share of pairs whose chosen answer is ahead. A tie counts half."""
    return mean(indices, (np.sign(margins) + 1) / 2)


def longer_wins(rows: Rows, indices: list[int]) -> Statistic:
    """The accuracy of always choosing the longer answer."""
    return win_rate(indices, _length_gaps(rows)[indices])


def _length_gaps(rows: Rows) -> Ints:
    return rows.lengths("input_ids") - rows.lengths("rejected_input_ids")


def length_bias(rows: Rows) -> list[Finding]:
    if "rejected_input_ids" not in rows.columns or len(rows) < _FEWEST_PAIRS:
        return []
    share = float(np.sign(_length_gaps(rows)).mean() + 1) / 2
    if max(share, 1 - share) < _MOST_BY_LENGTH:
        return []
    winner = "longer" if share > 0.5 else "shorter"
    message = f"the {winner} answer is the chosen one in {max(share, 1 - share):.0%} of the pairs"
    fix = "add pairs of like length, or checks.allow=length-bias if length is what you prefer"
    return [Finding("length-bias", "warning", message, fix, "the model can learn the length and nothing else")]
