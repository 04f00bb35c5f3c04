"""Findings and users' values as terminal text."""

import difflib
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest

from safetrain.findings.finding import Example, Finding

_SHOWN_EXAMPLES = 3
_REORDERING = frozenset("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")


def printable(text: str) -> str:
    """Spell out whatever would move the cursor, start an escape sequence or reorder the line."""
    return "".join(
        ascii(char)[1:-1] if char in _REORDERING or unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp") else char
        for char in text
    )


def shorten(text: str, width: int = 60) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def abridged(text: str, width: int) -> str:
    """Keeps both ends, since a prompt's question and an answer's result come last."""
    return text if len(text) <= width else f"{text[: width // 2 - 3]} ... {text[-(width // 2 - 2) :]}"


def counted(count: int, singular: str, plural: str | None = None) -> str:
    """`counted(2, "row has", "rows have")` is "2 rows have"."""
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def listed(items: Iterable[object], most: int = 8) -> str:
    names = [shorten(str(item)) for item in items]
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """The lines of a table. A row may lack its last cells."""
    widths = [max(map(len, column)) for column in zip_longest(*rows, fillvalue="")]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=False)).rstrip() for row in rows]


def format_bytes(count: float) -> str:
    if count >= 1e12:
        return f"{count / 1e12:,.2f} TB"
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.{2 if count < 1e7 else 0}f} MB"


def format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{math.ceil(seconds)} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"


def format_metrics(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {format_score(value)}" for name, value in metrics.items())


def format_score(value: float | None, signed: bool = False) -> str:
    """JSON has turned NaN into None. The perplexity of a run that diverged has hundreds of digits."""
    number = math.nan if value is None else value
    return format(number, "+" * signed + (".3e" if abs(number) >= 1e6 else ".4f"))


def format_interval(interval: Sequence[float | None], signed: bool = False) -> str:
    return " to ".join(format_score(each, signed) for each in interval)


def nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    matches = difflib.get_close_matches(word, list(known), n=1, cutoff=cutoff)
    return matches[0] if matches else None


def describe_error(error: BaseException) -> str:
    """Another library's exception on one line. Of a long one the end is kept too, where a nested error stands."""
    text = f"{type(error).__name__}: {' '.join(str(error).split())}"
    return text if len(text) <= 400 else f"{text[:235]} ... {text[-160:]}"


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {listed(ranks)}"


def render(finding: Finding) -> str:
    """A finding in the form of a compiler error: headline, places, reason, remedy."""
    headline = f"{finding.severity}[{finding.code}]: {finding.message}"
    lines = [headline + (f" (on {name_ranks(finding.ranks)})" if finding.ranks else "")]
    shown = finding.examples[:_SHOWN_EXAMPLES]
    lines += [f"  {place_of(example)}   {example.detail}".rstrip() for example in shown]
    if shown and finding.count > len(shown):
        lines[-1] += f"   (and {counted(finding.count - len(shown), 'more row')})"
    lines += [f"  {label}: {text}" for label, text in (("why", finding.why), ("fix", finding.fix)) if text]
    return "\n".join(printable(line) for line in lines)


def place_of(example: Example) -> str:
    source = example.file or example.split or ""
    if example.line is not None:
        return f"{source}:{example.line}"
    return source if example.row is None else f"{source} row {example.row}".lstrip()


def shown_url(url: str) -> str:
    """Leaves out a password and a signature. A path stays as it is."""
    bare = url.partition("?")[0] if url.startswith(("http://", "https://")) else url
    return re.sub(r"://[^/@]*@", "://", bare)
