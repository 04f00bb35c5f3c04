"""How a delimited file is laid out: its separator, its quoting, and whether it has a header."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from safetrain.config.schema import DataConfig
from safetrain.data.columns import KNOWN_NAMES, normalised
from safetrain.data.decoding import TextFile
from safetrain.findings.text import override

_SEPARATORS = ("\t", ",", ";", "|")
_SAMPLE_CHARACTERS = 1 << 20
_TITLE_ROWS = 8
_LARGEST_CELL = 1 << 30
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?")
_NAME = re.compile(r"[^\W\d][\w .\-]{0,39}")


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quote: str | None = '"'
    header: bool = False

    def reader(self, lines: Iterable[str]) -> Any:
        csv.field_size_limit(max(csv.field_size_limit(), _LARGEST_CELL))
        quoting: Any = csv.QUOTE_NONE if self.quote is None else csv.QUOTE_MINIMAL
        return csv.reader(lines, delimiter=self.delimiter, quotechar=self.quote, quoting=quoting, strict=True)


def is_blank(cells: list[str]) -> bool:
    return not any(cell.strip() for cell in cells)


def sample_lines(file: TextFile) -> list[str]:
    lines, size = [], 0
    for line in file.lines():
        lines.append(line)
        if (size := size + len(line)) > _SAMPLE_CHARACTERS:
            break
    return lines


def is_tab_separated(lines: list[str]) -> bool:
    """Whether a file whose name says nothing is a table: tabs that only indent do not make one."""
    width, share = _shape(_records(Dialect("\t", None), [line.lstrip("\t") for line in lines]))
    return width > 1 and share >= 0.9


def find_dialect(file: TextFile, data: DataConfig, usual_delimiter: str) -> Dialect:
    lines = sample_lines(file)
    if data.delimiter is None:
        delimiter = _find_delimiter(file, lines, data, usual_delimiter)
    else:
        delimiter = data.delimiter if len(data.delimiter) == 1 else "\t"
    dialect = _with_quoting(delimiter, lines, data)
    records = _records(dialect, lines)
    if not records:
        return dialect
    first_line = next(number for number, line in enumerate(lines, start=1) if line.strip())
    width, share = _shape(records)
    if len(records[0]) != width and share > 0.5:
        what = f"starts with a row of {len(records[0])} cells, and most rows have {width}"
        raise file.unreadable(first_line, what, "remove any title above the table, or set data.delimiter")
    if data.header == "auto" and _has_title(records):
        fix = "remove the rows above the header; if there is no header, set data.header=false"
        raise file.unreadable(first_line, "seems to have a title above the table", fix)
    header = _has_header(records, data) if data.header == "auto" else data.header
    if header is None:
        fix = "data.header=true if it alone does; set that to false if it is data, and remove it if it is a title"
        raise file.unreadable(first_line, "starts with a row that may or may not name the columns", fix)
    return replace(dialect, header=header)


def _records(dialect: Dialect, lines: list[str]) -> list[list[str]]:
    """As many records as can be read. The reader reports a quoting error when it reads the whole file."""
    records: list[list[str]] = []
    try:
        records.extend(cells for cells in dialect.reader(lines) if not is_blank(cells))
    except csv.Error:
        return records
    return records


def _shape(records: list[list[str]]) -> tuple[int, float]:
    """The commonest width, and the share of records that have it."""
    if not records:
        return 0, 0.0
    width, count = Counter(map(len, records)).most_common(1)[0]
    return width, count / len(records)


def _find_delimiter(file: TextFile, lines: list[str], data: DataConfig, usual: str) -> str:
    shapes = {each: _shape(_records(_with_quoting(each, lines, data), lines)) for each in _SEPARATORS}
    shares = {each: share for each, (width, share) in shapes.items() if width > 1 and share > 0.5}
    best = [each for each, share in shares.items() if share == max(shares.values())]
    if len(best) > 1 and "\t" not in best:
        fix = ", or ".join(override("data.delimiter", each) for each in best)
        raise file.unreadable(1, "can be split at more than one separator", fix)
    return best[0] if best else usual


def _with_quoting(delimiter: str, lines: list[str], data: DataConfig) -> Dialect:
    if data.quote is not None:
        return Dialect(delimiter, None if data.quote == "none" else data.quote)
    # Text is full of commas, so those files need quotes. Tab-separated files come in both kinds.
    if delimiter == "\t" and any(_quotes_as_text(lines)) and _shape(_records(Dialect("\t", None), lines))[1] == 1:
        return Dialect(delimiter, None)
    return Dialect(delimiter)


def _quotes_as_text(lines: list[str]) -> Iterator[bool]:
    """For each cell with a quote in it: is that something no CSV writer would produce?"""
    for line in lines:
        for cell in line.rstrip("\r\n").split("\t") if '"' in line else ():
            if '"' in cell:
                yield re.fullmatch(r'"([^"]|"")*"', cell) is None


def _has_title(records: list[list[str]]) -> bool:
    """Spreadsheets pad a title to the table's width, so it passes for a header, and the header for a row of data."""

    def known(record: list[str]) -> int:
        return sum(normalised(cell) in KNOWN_NAMES for cell in record)

    filled = [sum(bool(cell.strip()) for cell in record) for record in records[:_TITLE_ROWS]]
    if known(records[0]) == 0 and filled[0] == 1 and min(filled[-2:]) > 1 and records[0][0].strip():
        return True
    return any(known(record) > max(known(records[0]), 1) for record in records[1:_TITLE_ROWS])


def _has_header(records: list[list[str]], data: DataConfig) -> bool | None:
    first = [cell.strip() for cell in records[0]]
    body = [record for record in records[1:] if len(record) == len(first)]
    asked = [*(data.text if isinstance(data.text, list) else [data.text]), data.text_pair, data.label, data.target]
    if any(name in first for name in asked if name and not name.isdigit()):
        return True
    votes = {_vote(cell, [record[i].strip() for record in body]) for i, cell in enumerate(first) if cell} - {None}
    named = [normalised(cell) in KNOWN_NAMES for cell in first]
    # A header may repeat further down, where files were joined; a class may be called "review".
    if all(named) or (any(named) and False not in votes):
        return True
    all_names = all(_NAME.fullmatch(cell) for cell in [first[0] or "index", *first[1:]])
    if votes == {True} and all_names:
        return True
    return False if votes == {False} or (not votes and not all_names and all(first)) else None


def _vote(cell: str, below: list[str]) -> bool | None:
    """Whether a first cell stands apart from its column, where the column is regular enough to tell."""
    if not below:
        return None
    if all(_NUMBER.fullmatch(value) for value in below if value):
        return _NUMBER.fullmatch(cell) is None
    if len(set(below)) <= len(below) / 2:
        return cell not in below
    return None
