"""How a delimited file is written: its separator, the spaces after it, and its quoting."""

import csv
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from safetrain.data.readers.bounds import CELL_CHARACTERS
from safetrain.data.readers.decoding import TextFile
from safetrain.data.readers.options import ReadingOptions
from safetrain.data.readers.table import count_column_names, is_blank, names_columns
from safetrain.findings.commands import override

_SEPARATORS = ("\t", ",", ";", "|")
_SAMPLE_CHARACTERS = 1 << 20
_TOP_ROWS = 12
# Excel writes and reads this first line.
SEPARATOR_HINT = re.compile(r'"?sep=(.)"?\s*')


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quote: str | None = '"'
    skips_spaces: bool = False

    def reader(self, lines: Iterable[str]) -> Any:
        csv.field_size_limit(max(csv.field_size_limit(), CELL_CHARACTERS))
        quoting: Any = csv.QUOTE_NONE if self.quote is None else csv.QUOTE_MINIMAL
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            quotechar=self.quote,
            quoting=quoting,
            skipinitialspace=self.skips_spaces,
            strict=True,
        )


def sample_lines(file: TextFile) -> list[str]:
    lines = []
    size = 0
    for line in file.lines():
        lines.append(line)
        size = size + len(line)
        if size > _SAMPLE_CHARACTERS:
            break
    return lines


def is_table(lines: list[str]) -> bool:
    """For a file whose name says nothing. Tabs that only indent make no table, nor do commas without a header."""
    unindented = [line.lstrip("\t") for line in lines]
    if any(_fit(_records(Dialect("\t", quote), unindented)) >= 0.9 for quote in (None, '"')):
        return True
    tables = (_records(Dialect(each), lines) for each in _SEPARATORS)
    return any(_fit(records) >= 0.9 and names_columns(records[0]) > 1 for records in tables)


def find_dialect(file: TextFile, options: ReadingOptions, usual_delimiter: str) -> Dialect:
    lines = sample_lines(file)
    hint = SEPARATOR_HINT.fullmatch(lines[0]) if lines else None
    lines = lines[bool(hint) if options.skip_lines == "auto" else options.skip_lines :]
    delimiter = options.separator or (hint[1] if hint else _find_delimiter(file, lines, options, usual_delimiter))
    dialect = _dialect_with(delimiter, lines, options)
    # Apostrophes pair up by chance far more often than double quotes do.
    is_doubtful = dialect.quote == "'" and options.quote is None and not lines[0].startswith("'")
    if is_doubtful and _fit(_records(replace(dialect, quote='"'), lines)) == 1:
        fix = f"""{override("data.quote", "'")} if they enclose cells, or {override("data.quote", '"')}"""
        raise file.unreadable(1, "has apostrophes that may be quotes or text", fix)
    return dialect


def _records(dialect: Dialect, lines: list[str]) -> list[list[str]]:
    """As many records as can be read. The reader reports a quoting error when it reads the whole file."""
    records: list[list[str]] = []
    try:
        records.extend(cells for cells in dialect.reader(lines) if not is_blank(cells))
    except csv.Error:
        return records
    return records


def _fit(records: list[list[str]]) -> float:
    """The share of records that have the commonest width, titles aside; 0 where they have one cell."""
    top = next((i for i, record in enumerate(records[:_TOP_ROWS]) if names_columns(record) > 1), 0)
    width, count = Counter(map(len, records[top:])).most_common(1)[0] if records else (0, 0)
    return count / len(records[top:]) if width > 1 else 0.0


def _find_delimiter(file: TextFile, lines: list[str], options: ReadingOptions, usual: str) -> str:
    tables = {each: _records(_dialect_with(each, lines, options), lines) for each in _SEPARATORS}
    # A header of known names settles it, however many rows below it are malformed.
    named = {each: max(map(names_columns, records[:_TOP_ROWS]), default=0) for each, records in tables.items()}
    scores = {each: (named[each] > 1, _fit(records)) for each, records in tables.items()}
    best = [each for each, score in scores.items() if score == max(scores.values()) and score > (False, 0.5)]
    if len(best) > 1 and "\t" not in best:
        fix = ", or ".join(override("data.delimiter", each) for each in best)
        raise file.unreadable(1, "can be split at more than one separator", fix)
    return best[0] if best else usual


def _has_spaced_header(delimiter: str, lines: list[str], options: ReadingOptions) -> bool:
    """Only a header can show that spaces belong to the separator: a completion may well begin with one."""
    for cells in _records(Dialect(delimiter, None), lines[:_TOP_ROWS]):
        names = [cell.strip().strip("\"'") for cell in cells]
        if len(cells) > 1 and count_column_names(names, options):
            return all(cell.startswith(" ") for cell in cells[1:])
    return False


def _dialect_with(delimiter: str, lines: list[str], options: ReadingOptions) -> Dialect:
    dialect = Dialect(delimiter, skips_spaces=_has_spaced_header(delimiter, lines, options))
    if options.quote is not None:
        return replace(dialect, quote=None if options.quote == "none" else options.quote)
    text = "".join(lines)
    double, single = (_Quoting.of(text, dialect, quote) for quote in "\"'")
    if not single.stray and single.is_deliberate and (double.stray or not double.enclosed or single.holds_other):
        return replace(dialect, quote="'")
    # Quotes that no CSV writer would produce, in a table that is regular without them, are only text.
    unquoted = replace(dialect, quote=None)
    if double.stray and not double.is_habitual and _fit(_records(unquoted, lines)) == 1:
        return unquoted
    return dialect


@dataclass(frozen=True)
class _Quoting:
    """How a character is used: around cells, around cells that need it, and where no CSV writer would put it."""

    rows: int
    enclosed: int
    needed: int
    stray: int
    holds_other: bool

    @classmethod
    def of(cls, text: str, dialect: Dialect, quote: str) -> "_Quoting":
        ends = re.escape(dialect.delimiter) + r"\r\n"
        spaces = " *+" if dialect.skips_spaces else ""
        # The sample may end inside a cell.
        close = rf"{quote}(?![^{ends}])" + (r"|\Z" if len(text) > _SAMPLE_CHARACTERS else "")
        cells = re.findall(rf"{spaces}{quote}((?:[^{quote}]++|{quote}{{2}})*+)(?:{close})|([^{ends}]+)", text)
        enclosed = [inside for inside, bare in cells if not bare]
        needed = sum(re.search(f"[{ends}{quote}]", inside) is not None for inside in enclosed)
        holds_other = any('"' in inside for inside in enclosed)
        return cls(text.count("\n"), len(enclosed), needed, sum(quote in bare for _, bare in cells), holds_other)

    @property
    def is_habitual(self) -> bool:
        return self.enclosed > max(self.rows / 2, 1)

    @property
    def is_deliberate(self) -> bool:
        return self.needed > 0 or self.is_habitual
