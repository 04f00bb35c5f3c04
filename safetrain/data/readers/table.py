"""Rows of cells, from a delimited file or a sheet, as records: where the table starts, and whether it has a header."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from safetrain.data.names import AMBIGUOUS_NAMES, KNOWN_NAMES, normalised
from safetrain.data.readers.decoding import unreadable
from safetrain.data.readers.options import ReadingOptions
from safetrain.data.source import Record
from safetrain.findings import Example, Finding
from safetrain.findings.text import counted, shorten

_SAMPLE_ROWS = 4096
_TITLE_ROWS = 12
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)*([eE][-+]?\d+)?")
_NAME = re.compile(r"[^\W\d][\w .\-()/%?]{0,39}")

# A row's cells, and the line on which it starts.
Line = tuple[int, list[str]]


@dataclass(frozen=True)
class Table:
    """`lines` gives the rows that are not blank, after skipping as many lines of the file as it is told."""

    path: Path
    lines: Callable[[int], Iterator[Line]]
    skip: int
    header: bool

    def records(self) -> Iterator[Record]:
        names: list[str] | None = None
        header: list[str] | None = None
        row = 0
        for line, cells in self.lines(self.skip):
            if names is None:
                names = self._names(line, cells) if self.header else [str(i) for i in range(len(cells))]
                if self.header:
                    header = cells
                    continue
            size = sum(map(len, cells))
            if cells == header:
                yield Record(line, row, {}, size, "repeats the header")
            elif len(cells) < len(names) or not is_blank(cells[len(names) :]):
                yield Record(line, row, {}, size, f"has {counted(len(cells), 'cell')}; the first row has {len(names)}")
            else:
                yield Record(line, row, dict(zip(names, cells, strict=False)), size)
            row += 1

    def _names(self, line: int, cells: list[str]) -> list[str]:
        names = [cell.strip() or str(position) for position, cell in enumerate(cells)]
        repeated = [name for name, count in Counter(names).items() if count > 1]
        if repeated:
            raise unreadable(self.path, line, f"has two columns named {shorten(repeated[0])}", "rename one of them")
        return names


def is_blank(cells: Iterable[str]) -> bool:
    return not any(cell.strip() for cell in cells)


def names_columns(cells: list[str]) -> int:
    """How many of the cells are usual column names."""
    return len({normalised(cell) for cell in cells if len(cell) < 40} & KNOWN_NAMES)


def count_column_names(cells: list[str], options: ReadingOptions) -> int:
    """The usual column names among the cells, plus those that the user's settings name."""
    return names_columns(cells) + _count_expected(cells, options)


def _count_expected(cells: list[str], options: ReadingOptions) -> int:
    expected = {normalised(name) for name in options.expected_columns}
    return sum(normalised(cell) in expected for cell in cells)


def find_table(
    path: Path, lines: Callable[[int], Iterator[Line]], options: ReadingOptions
) -> tuple[Table, list[Finding]]:
    skip = 0 if options.skip_lines == "auto" else options.skip_lines
    notes = []
    sample = list(islice(lines(skip), _SAMPLE_ROWS))
    if not sample:
        return Table(path, lines, skip, header=False), []
    if options.skip_lines == "auto" and (titles := _count_titles(path, sample, options)):
        where = Example(file=str(path), line=sample[0][0], detail=shorten(" ".join(sample[0][1]).strip()))
        skip = sample[titles][0] - 1
        sample = sample[titles:]
        message = f"the table in {path} starts on line {skip + 1}, and what is above it is taken for a title"
        notes.append(Finding("reading-assumed", "note", message, examples=(where,)))
    header = _has_header([cells for _, cells in sample], options) if options.header == "auto" else options.header
    if header is None:
        fix = "data.header=true if it does; otherwise set that to false, or data.skip_lines if it is a title"
        raise unreadable(path, sample[0][0], "starts with a row that may or may not name the columns", fix)
    return Table(path, lines, skip, header), notes


def _count_titles(path: Path, sample: list[Line], options: ReadingOptions) -> int:
    """Rows above a clear header are titles. Above anything else they may be data, so the user is asked."""
    records = [cells for _, cells in sample]
    top = records[:_TITLE_ROWS]
    named = [count_column_names(cells, options) for cells in top]
    if named[0] and (named[0] > 1 or len(top[0]) > 1) and named[0] == max(named):
        return 0
    if max(named) > 1 and options.header is not False:
        return named.index(max(named))
    width, count = Counter(map(len, records[1:] or records)).most_common(1)[0]
    filled = [sum(bool(cell.strip()) for cell in cells) for cells in top]
    # Spreadsheets pad a title to the table's width. pandas leaves the first cell of a header blank.
    sparse = [
        len(cells) < width or (n == 1 and min(filled[-2:]) > 1 and bool(cells[0].strip()))
        for cells, n in zip(top, filled, strict=True)
    ]
    titles = sparse.index(False) if False in sparse else 0
    if titles and options.header is not False and _has_header(records[titles:], options):
        return titles
    if titles and (len(top[0]) < width or options.header is not False):
        fix = f"data.skip_lines={sample[titles][0] - 1} if that is a title; otherwise complete the row"
        raise unreadable(path, sample[0][0], "starts with a row that has fewer cells than the rest", fix)
    if width > 1 and count > len(records) / 2 and not is_blank(top[0][width:]) and not named[0]:
        what = f"starts with a row of {len(top[0])} cells, and most rows have {width}"
        raise unreadable(path, sample[0][0], what, f"data.skip_lines={sample[0][0]} if that is a title")
    return 0


def _has_header(records: list[list[str]], options: ReadingOptions) -> bool | None:
    first = [cell.strip() for cell in records[0]]
    body = [record for record in records[1:] if len(record) >= len(first)]
    if _count_expected(first, options):
        return True
    votes = {_vote(cell, [record[i].strip() for record in body]) for i, cell in enumerate(first) if cell} - {None}
    named = [normalised(cell) in KNOWN_NAMES for cell in first]
    filled = [normalised(cell) for cell in first if cell]
    if len(filled) > 1 and set(filled) <= KNOWN_NAMES | AMBIGUOUS_NAMES:
        return True
    # A header may repeat further down, where files were joined; a class may be called "review".
    if all(named) or (any(named) and False not in votes):
        return True
    all_names = all(_NAME.fullmatch(cell) for cell in [first[0] or "index", *first[1:]] if cell)
    if votes == {True} and all_names:
        return True
    return False if votes == {False} or (not votes and not all_names and all(first)) else None


def _vote(cell: str, below: list[str]) -> bool | None:
    """Whether a first cell stands apart from its column, where the column is regular enough to tell."""
    if not any(below):
        return None
    if all(_NUMBER.fullmatch(value) for value in below if value):
        return _NUMBER.fullmatch(cell) is None
    if len(set(below)) <= len(below) / 2:
        return cell not in below
    return None
