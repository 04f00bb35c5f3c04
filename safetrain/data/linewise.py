"""Files with one record a line: JSON Lines, plain text, and two texts that match line for line."""

import json
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from safetrain.data.decoding import TextFile
from safetrain.data.source import Record


def read_json_lines(file: TextFile) -> Iterator[Record]:
    for row, (line, text) in enumerate(_filled_lines(file)):
        if row == 0 and (text.lstrip().startswith("[") or text.strip() == "{"):
            raise file.unreadable(line, "is not JSON Lines", "write one JSON object on each line")
        try:
            value = json.loads(text)
            record = Record(line, row, dict(_flattened(value)), len(text))
        except (ValueError, RecursionError) as error:
            record = Record(line, row, {}, len(text), f"is not a JSON object: {getattr(error, 'msg', error)}")
        yield record


def read_plain_text(file: TextFile) -> Iterator[Record]:
    for row, (line, text) in enumerate(_filled_lines(file)):
        yield Record(line, row, {"text": text}, len(text))


def read_aligned(sources: TextFile, targets: TextFile) -> Iterator[Record]:
    row = 0
    for line, (source, target) in enumerate(zip_longest(sources.lines(), targets.lines()), start=1):
        if not (source or "").strip() and not (target or "").strip():
            continue
        if source is None or target is None:
            longer, shorter = (targets, sources) if source is None else (sources, targets)
            what = f"goes on after {shorter.path} has ended"
            raise longer.unreadable(line, what, "the two files must match line for line")
        cells = {"text": source.rstrip("\r\n"), "target": target.rstrip("\r\n")}
        yield Record(line, row, cells, len(source) + len(target))
        row += 1


def _filled_lines(file: TextFile) -> Iterator[tuple[int, str]]:
    return ((number, line.rstrip("\r\n")) for number, line in enumerate(file.lines(), start=1) if line.strip())


def _flattened(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict):
        raise ValueError(f"it is a {type(value).__name__}")
    for name, item in value.items():
        if isinstance(item, dict) and item:
            yield from _flattened(item, f"{prefix}{name}.")
        else:
            yield prefix + name, item
