"""CSV and TSV, through the standard csv module: it keeps NA and 007 as text, and counts lines truly."""

import csv
from collections.abc import Iterator

from safetrain.data.decoding import TextFile
from safetrain.data.dialect import Dialect, is_blank
from safetrain.data.source import Record
from safetrain.findings.text import counted


def read_delimited(file: TextFile, dialect: Dialect, quoting_is_certain: bool) -> Iterator[Record]:
    names: list[str] | None = None
    header: list[str] | None = None
    row = 0
    for line, cells in _records(file, dialect, quoting_is_certain):
        if names is None:
            names = _names(file, line, cells) if dialect.header else [str(i) for i in range(len(cells))]
            if dialect.header:
                header = cells
                continue
        size = sum(map(len, cells))
        if cells == header:
            yield Record(line, row, {}, size, "repeats the header")
        elif len(cells) != len(names):
            yield Record(line, row, {}, size, f"has {counted(len(cells), 'cell')}; the first row has {len(names)}")
        else:
            yield Record(line, row, dict(zip(names, cells, strict=True)), size)
        row += 1


def _records(file: TextFile, dialect: Dialect, quoting_is_certain: bool) -> Iterator[tuple[int, list[str]]]:
    reader = dialect.reader(file.lines())
    line = 1
    try:
        for cells in reader:
            if reader.line_num > line and not quoting_is_certain and _swallows_rows(cells, dialect):
                fix = "data.quote=none if quotes are only text; if cells do hold line breaks, set it to '\"'"
                raise file.unreadable(line, "has a quoted cell that spans what look like several rows", fix)
            if not is_blank(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        # Skipping is no cure here: where the next row begins is unknown.
        fix = 'data.quote=none if quotes are only text; otherwise close the cell, and write a quote inside it as ""'
        raise file.unreadable(
            line, "has a cell whose quotes do not pair up", fix, f"the reader says: {error}"
        ) from None


def _swallows_rows(cells: list[str], dialect: Dialect) -> bool:
    """Tabs and line breaks in one quoted cell are more likely two stray quotes than one text."""
    return dialect.delimiter == "\t" and any("\t" in cell and ("\n" in cell or "\r" in cell) for cell in cells)


def _names(file: TextFile, line: int, cells: list[str]) -> list[str]:
    names = [cell.strip() or str(position) for position, cell in enumerate(cells)]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise file.unreadable(line, f"has two columns named {repeated}", "rename one of them")
    return names
