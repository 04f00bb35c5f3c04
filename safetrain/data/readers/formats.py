"""Choosing the reader for each file of a split."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from safetrain.data.cache import cache_key
from safetrain.data.locating.locate import Location
from safetrain.data.media_kinds import main_medium
from safetrain.data.readers.conll import is_conll, read_conll
from safetrain.data.readers.decoding import TextFile, unpacked, unreadable
from safetrain.data.readers.delimited import read_delimited
from safetrain.data.readers.dialect import find_dialect, is_table, sample_lines
from safetrain.data.readers.encoding import open_text
from safetrain.data.readers.json_document import is_document, read_json_document
from safetrain.data.readers.linewise import read_aligned, read_json_lines, read_plain_text
from safetrain.data.readers.media_files import open_media
from safetrain.data.readers.options import ReadingOptions
from safetrain.data.readers.spreadsheet import open_sheet
from safetrain.data.readers.table import Line, find_table
from safetrain.data.readers.typed import open_parquet, open_saved
from safetrain.data.source import Chunk, Record, Source, in_chunks
from safetrain.findings import Finding, refusal
from safetrain.findings.text import counted, listed

_ENDINGS = {
    ".csv": "csv",
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "any json"),
    **dict.fromkeys((".conll", ".conllu", ".iob", ".iob2", ".bio"), "conll"),
}
_MAGIC = {b"PAR1": "parquet", b"PK\x03\x04": "xlsx", b"\xd0\xcf\x11\xe0": "xlsx"}


def open_source(location: Location, options: ReadingOptions) -> Source:
    """Open a split, and refuse it if it has no rows."""
    key = cache_key(location.digest, replace(options, expected_columns=()))
    if main_medium(location.files):
        source = open_media(str(location.path), location.files, key)
    elif location.parts:
        source = _joined(str(location.path), key, [_open(path, None, options, key) for path in location.parts])
    else:
        source = _open(location.path, location.target_path, options, key)
    if not source.preview.rows:
        raise refusal("empty-data", f"{source.file} has no rows", "check the path, and that the file was saved whole")
    return source


def _open(path: Path, target: Path | None, options: ReadingOptions, key: str) -> Source:
    if path.is_dir():
        return open_saved(path, key)
    kind = _binary_kind(path) if options.format == "auto" else options.format
    if kind == "parquet":
        return open_parquet(path, key)
    if kind == "xlsx":
        name, lines = open_sheet(path, options.sheet)
        return _from_table(path, key, [f"sheet {name}"], lines, options, [])
    file, notes = open_text(path, options.encoding)
    if target is not None:
        targets, more = open_text(target, options.encoding)
        return _source(path, key, "line-aligned text", partial(read_aligned, file, targets), [*notes, *more])
    kind = kind or _text_kind(file, options)
    readers = {
        "jsonl": ("JSON Lines", partial(read_json_lines, file)),
        "json": ("JSON", partial(read_json_document, file, options.subset)),
        "conll": ("CoNLL", partial(read_conll, file)),
        "text": ("plain text", partial(read_plain_text, file)),
    }
    if kind in readers:
        return replace(_source(path, key, *readers[kind], notes), is_plain_text=kind == "text")
    dialect = find_dialect(file, options, "\t" if kind == "tsv" else ",")
    traits = [{",": "CSV", "\t": "TSV"}.get(dialect.delimiter, f"cells split at {dialect.delimiter!r}")]
    traits += {'"': [], None: ["quotes are text"]}.get(dialect.quote, [f"quoted with {dialect.quote}"])
    return _from_table(
        path, key, traits, partial(read_delimited, file, dialect, options.quote is not None), options, notes
    )


def _source(path: Path, key: str, form: str, read: Callable[[], Iterator[Record]], notes: list[Finding]) -> Source:
    return Source(str(path), cache_key(key, form), form, lambda: in_chunks(read()), notes=notes)


def _from_table(
    path: Path,
    key: str,
    traits: list[str],
    lines: Callable[[int], Iterator[Line]],
    options: ReadingOptions,
    notes: list[Finding],
) -> Source:
    table, more = find_table(path, lines, options)
    form = ", ".join([traits[0], *([] if table.header else ["no header"]), *traits[1:]])
    return _source(path, cache_key(key, table.skip), form, table.records, [*notes, *more])


def _binary_kind(path: Path) -> str | None:
    with path.open("rb") as stream:
        start = stream.read(4)
    return _MAGIC.get(start, "parquet" if path.suffix.lower() == ".parquet" else None)


def _text_kind(file: TextFile, options: ReadingOptions) -> str:
    name = Path(file.path.stem) if file.path.suffix.lower() in (".gz", ".bz2", ".xz", ".zst") else file.path
    kind = _ENDINGS.get(name.suffix.lower())
    with unpacked(file.path) as stream:
        start = "".join(stream.read(4096).decode(file.encoding, errors="replace").removeprefix("\ufeff").split())
    if kind == "any json" or (kind is None and start.startswith(('{"', '[{"'))):
        return "json" if is_document(file) and (name.suffix.lower() != ".jsonl" or start[:1] == "[") else "jsonl"
    if kind in ("csv", "conll") or options.delimiter is not None:
        return kind or "csv"
    lines = sample_lines(file)
    return "conll" if is_conll(lines) else kind or ("tsv" if is_table(lines) else "text")


def _joined(name: str, key: str, parts: Sequence[Source]) -> Source:
    first = next((part for part in parts if part.preview.rows), parts[0])
    for part in map(replace, parts):  # Copies, so that thousands of shards' previews are not held at once.
        # JSON rows may leave a key out. Tables with other columns, or classes in another order, are other data.
        differs = set(part.columns) != set(first.columns) and not part.form.startswith("JSON") and part.preview.rows
        if differs or part.class_names != first.class_names:
            what = f"has other {'columns' if differs else 'classes'} than {first.file}"
            why = f"it has {listed(part.columns)}, and that has {listed(first.columns)}" if differs else ""
            raise unreadable(Path(part.file), None, what, "give files of one form", why)

    def read() -> Iterator[Chunk]:
        for number, part in enumerate(parts):
            yield from (replace(chunk, files=[number] * len(chunk.rows)) for chunk in part.read())

    form = f"{counted(len(parts), 'file')}, {first.form}"
    notes = [note for part in parts for note in part.notes]
    key = cache_key(key, [part.key for part in parts])
    return Source(name, key, form, read, first.class_names, first.is_plain_text, [p.file for p in parts], notes)
