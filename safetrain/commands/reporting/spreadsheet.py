"""Writing CSV in which users' text stays text when a spreadsheet opens it."""

import csv
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from safetrain.findings.report import finite
from safetrain.findings.text import printable
from safetrain.training.checkpoint.durable import replacing

# Spreadsheets run a cell that starts with one of these, also after white space and in their full-width forms.
_FORMULA = re.compile(r"[\t\r\n]|[\s\x00-\x1f\ufeff]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
# What a terminal would act on when the file is shown. Tabs and line breaks stay.
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_NUMBER = re.compile(r"-\d+(\.\d+)?")


def write_table(path: Path, names: Sequence[str], lines: Iterable[Mapping[str, Any]]) -> None:
    """Excel takes a file for UTF-8 only if it has a byte order mark, which plain ASCII does not need."""
    rows = list(lines)
    with replacing(path) as stream:
        if not all(str(cell).isascii() for row in rows for cell in row.values()):
            stream.write("\ufeff")
        write_csv(stream, names, rows)


def write_csv(stream: TextIO, names: Sequence[str], lines: Iterable[Mapping[str, Any]]) -> None:
    writer = csv.writer(stream, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_cell, names))
    writer.writerows([_cell(finite(line.get(name))) for name in names] for line in lines)


def _cell(value: Any) -> Any:
    """An apostrophe makes a spreadsheet take the rest as text."""
    if value is None or isinstance(value, int | float):
        return value
    text = value if isinstance(value, str) else as_json(value)
    text = f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
    return _CONTROLS.sub(lambda match: printable(match[0]), text)


def as_json(value: Any) -> str:
    text = json.dumps(finite(value), ensure_ascii=False, default=str)
    # Some readers break lines at these, and terminals act on others of them.
    return re.sub("[\x7f-\x9f\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", text)
