"""Confirming that all ranks are about to do the same thing."""

from collections import Counter
from collections.abc import Mapping, Sequence

from safetrain.findings import Finding
from safetrain.findings.text import listed, shorten

_SHOWN = 4


def disagreements(facts: Sequence[Mapping[str, str]]) -> list[Finding]:
    """`facts` holds each rank's, by name. The majority is taken to be right, and in a tie the lowest rank."""
    names = list(dict.fromkeys(name for own in facts for name in own))
    rows = [tuple(own.get(name, "nothing") for name in names) for own in facts]
    usual = Counter(rows).most_common(1)[0][0]
    findings = []
    for row in dict.fromkeys(row for row in rows if row != usual):
        differences = [(name, own, other) for name, own, other in zip(names, row, usual, strict=True) if own != other]
        ranks = tuple(rank for rank, each in enumerate(rows) if each == row)
        why = "; ".join(
            f"{name} is {shorten(own, 40)} on rank {ranks[0]} and {shorten(other, 40)} on rank {rows.index(usual)}"
            for name, own, other in differences[:_SHOWN]
        )
        message = f"the ranks differ in {listed((name for name, _, _ in differences), _SHOWN)}"
        fix = "give every node the same command, files and packages"
        findings.append(Finding("ranks-disagree", "error", message, fix, why, ranks=ranks))
    return findings
