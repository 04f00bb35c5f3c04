"""Numbers as people write them, with a decimal point or a decimal comma."""

import re
from collections.abc import Iterable

_GROUPS = " '\u2019\u202f\xa0"


def _pattern(mark: str, group: str) -> re.Pattern[str]:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{group}{_GROUPS}]\d{{3}})+)"
    return re.compile(rf"[-+\u2212]?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?", re.ASCII)


_STYLES = {"point": _pattern(".", ","), "comma": _pattern(",", ".")}
_NOT_FINITE = re.compile(r"(?i)[-+]?(nan|inf|infinity)")


def is_number(text: str) -> bool:
    return any(pattern.fullmatch(text) for pattern in _STYLES.values())


def decimal_style(texts: Iterable[str]) -> str | None:
    """`point` or `comma`, as most of the numbers that fit only one have it; None where 1,234 could be either."""
    votes = dict.fromkeys(_STYLES, 0)
    has_commas = False
    for text in texts:
        fitting = [style for style, pattern in _STYLES.items() if pattern.fullmatch(text)]
        if len(fitting) == 1:
            votes[fitting[0]] += 1
        has_commas |= bool(fitting) and "," in text
    if not any(votes.values()):
        return None if has_commas else "point"
    return max(votes, key=lambda style: votes[style])


def parse_number(text: str, style: str) -> float | None:
    if _NOT_FINITE.fullmatch(text):
        return float(text)
    if not _STYLES[style].fullmatch(text):
        return None
    bare = re.sub(f"[{',' if style == 'point' else '.'}{_GROUPS}]", "", text)
    return float(bare.replace(",", ".").replace("\u2212", "-"))
