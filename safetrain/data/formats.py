"""Choosing the reader for a file."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from safetrain.config.schema import DataConfig
from safetrain.data.cache import cache_key
from safetrain.data.decoding import TextFile
from safetrain.data.delimited import read_delimited
from safetrain.data.dialect import find_dialect, is_tab_separated, sample_lines
from safetrain.data.linewise import read_aligned, read_json_lines, read_plain_text
from safetrain.data.locate import Location
from safetrain.data.source import Record, Source, in_chunks
from safetrain.data.typed import open_parquet, open_saved
from safetrain.findings import refusal

_ENDINGS = {".csv": "csv", ".tsv": "tsv", ".tab": "tsv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl"}
_OTHER_KINDS = {
    b"PK\x03\x04": "a spreadsheet or a zip archive",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"\x1f\x8b": "compressed with gzip",
}
_HOW_TO_READ = {"format", "delimiter", "quote", "header", "encoding"}


def open_source(location: Location, data: DataConfig) -> Source:
    """Open a split, and refuse it if it has no rows."""
    source = _open(location, data)
    if not source.preview.rows:
        raise refusal("empty-data", f"{source.file} has no rows", "check the path, and that the file was saved whole")
    return source


def _open(location: Location, data: DataConfig) -> Source:
    path = location.path
    key = cache_key(location.digest, data.model_dump(include=_HOW_TO_READ))
    if path.is_dir():
        return open_saved(path, key)
    file = TextFile(path, data.encoding)

    def source(form: str, read: Callable[[], Iterator[Record]], plain: bool = False) -> Source:
        return Source(str(path), cache_key(key, form), form, lambda: in_chunks(read()), is_plain_text=plain)

    if location.target_path:
        return source("line-aligned text", partial(read_aligned, file, TextFile(location.target_path, data.encoding)))
    kind = _detect(file, data) if data.format == "auto" else data.format
    if kind == "parquet":
        return open_parquet(path, key)
    if kind == "jsonl":
        return source("JSON Lines", partial(read_json_lines, file))
    if kind == "text":
        return source("plain text", partial(read_plain_text, file), plain=True)
    dialect = find_dialect(file, data, "\t" if kind == "tsv" else ",")
    traits = [
        {",": "CSV", "\t": "TSV"}.get(dialect.delimiter, f"cells split at {dialect.delimiter!r}"),
        *([] if dialect.header else ["no header"]),
        *([] if dialect.quote else ["quotes are text"]),
    ]
    return source(", ".join(traits), partial(read_delimited, file, dialect, data.quote is not None))


def _detect(file: TextFile, data: DataConfig) -> str:
    if _is_parquet(file.path):
        return "parquet"
    if kind := _ENDINGS.get(file.path.suffix.lower()):
        return kind
    lines = sample_lines(file)
    if next((line for line in lines if line.strip()), "").lstrip().startswith('{"'):
        return "jsonl"
    return "tsv" if data.delimiter is not None or is_tab_separated(lines) else "text"


def _is_parquet(path: Path) -> bool:
    with path.open("rb") as stream:
        start = stream.read(4)
    for magic, kind in _OTHER_KINDS.items():
        if start.startswith(magic):
            raise refusal("unreadable-data", f"{path} is {kind}", "save it as CSV, TSV, JSON Lines, Parquet or text")
    return start == b"PAR1" or path.suffix.lower() == ".parquet"
