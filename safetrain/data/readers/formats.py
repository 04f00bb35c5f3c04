"""Choosing the reader for each file of a split."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from safetrain.data.cache import cache_key
from safetrain.data.locating.locate import Location
from safetrain.data.media_kinds import main_medium
from safetrain.data.readers.conll import is_conll, read_conll
from safetrain.data.readers.decoding import TextFile, unpacked
from safetrain.data.readers.delimited import read_delimited
from safetrain.data.readers.dialect import find_dialect, is_table, sample_lines
from safetrain.data.readers.encoding import open_text
from safetrain.data.readers.json_document import is_document, read_json_document
from safetrain.data.readers.labelled_lines import LAYOUTS, Layout, find_layout, layout_named
from safetrain.data.readers.linewise import filled_lines, read_aligned, read_json_lines, read_plain_text
from safetrain.data.readers.media_files import open_media
from safetrain.data.readers.options import ReadingOptions
from safetrain.data.readers.parts import Part, joined, open_part
from safetrain.data.readers.spreadsheet import open_sheet
from safetrain.data.readers.table import Line, find_table
from safetrain.data.readers.typed import open_parquet, open_saved
from safetrain.data.source import Record, Source, in_chunks
from safetrain.findings import Example, Finding, refusal
from safetrain.findings.text import listed, shorten

_ENDINGS = {
    ".csv": "csv",
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "any json"),
    **dict.fromkeys((".conll", ".conllu", ".iob", ".iob2", ".bio"), "conll"),
}
_MAGIC = {b"PAR1": "parquet", b"PK\x03\x04": "xlsx", b"\xd0\xcf\x11\xe0": "xlsx"}


def open_source(location: Location, options: ReadingOptions) -> Source:
    """Open a split, and refuse it if it has no rows."""
    if main_medium(location.files):
        source = open_media(str(location.path), location.files, _key(location, options))
    elif location.parts:
        source = joined(str(location.path), list(_open_parts(location, options)))
    else:
        source = _open(location, options)
    if location.remotes:
        named = [location.spelt(part) for part in source.parts]
        source = replace(source, file=location.spelt(source.file), parts=named, copies=source.parts or [source.file])
    if not source.preview.rows:
        raise refusal("empty-data", f"{source.file} has no rows", "check the path, and that the file was saved whole")
    return source


def reading_like(source: Source, options: ReadingOptions) -> ReadingOptions:
    """For the files that go with `source`. A short one may not show by itself that its lines hold labels."""
    return replace(options, line_layout=source.kind) if source.kind in LAYOUTS else options


def _key(location: Location, options: ReadingOptions) -> str:
    return cache_key(location.digest, replace(options, expected_columns=(), is_language_modelling=False))


def _open_parts(location: Location, options: ReadingOptions) -> Iterator[Part]:
    for path in location.parts:
        own = Location(path, cache=location.cache)
        part = open_part(own, options, partial(_open, own, options))
        options = reading_like(part.source, options)
        yield part


def _open(location: Location, options: ReadingOptions) -> Source:
    path = location.path
    key = _key(location, options)
    options = replace(options, subset=location.key or options.subset)
    if path.is_dir():
        return open_saved(path, key)
    kind = _binary_kind(path) if options.format == "auto" else options.format
    if kind == "parquet":
        return open_parquet(path, key)
    if kind == "xlsx":
        name, lines = open_sheet(path, options.sheet)
        return replace(_from_table(path, key, [f"sheet {name}"], lines, options, []), kind=kind)
    file, notes = open_text(path, options.encoding, location.cache)
    if location.aligned_path is not None:
        aligned, more = open_text(location.aligned_path, options.encoding, location.cache)
        read = partial(read_aligned, file, aligned, location.aligned_column)
        source = _source(path, cache_key(key, location.aligned_column), "line-aligned text", read, [*notes, *more])
        return replace(source, kind="aligned")
    kind = kind or _text_kind(file, options)
    if kind in LAYOUTS or (kind == "text" and options.format == "auto"):
        layout, more = _line_layout(file, kind, options)
        notes += more
        if layout:
            source = _source(path, cache_key(key, layout), "labelled lines", partial(layout.records, file), notes)
            return replace(source, kind=layout.name)
    readers = {
        "jsonl": ("JSON Lines", partial(read_json_lines, file)),
        "json": ("JSON", partial(read_json_document, file, options.subset)),
        "conll": ("CoNLL", partial(read_conll, file)),
        "text": ("plain text", partial(read_plain_text, file)),
    }
    if kind in readers:
        return replace(_source(path, key, *readers[kind], notes), is_plain_text=kind == "text", kind=kind)
    dialect = find_dialect(file, options, "\t" if kind == "tsv" else ",")
    traits = [{",": "CSV", "\t": "TSV"}.get(dialect.delimiter, f"cells split at {dialect.delimiter!r}")]
    traits += {'"': [], None: ["quotes are text"]}.get(dialect.quote, [f"quoted with {dialect.quote}"])
    traits += ["spaces after the separator"] if dialect.skips_spaces else []
    lines = partial(read_delimited, file, dialect, options.quote is not None)
    return replace(_from_table(path, key, traits, lines, options, notes), kind="csv")


def _line_layout(file: TextFile, kind: str, options: ReadingOptions) -> tuple[Layout | None, list[Finding]]:
    """Lines that hold labels are never learnt as plain text without a word."""
    lines = [line.rstrip("\r\n") for line in sample_lines(file) if line.strip()]
    known = kind if kind in LAYOUTS else options.line_layout
    if known:
        return layout_named(known, lines, options.separator), []
    layout, is_clear = find_layout(lines)
    if layout is None:
        return None, []
    number, line = next(filled_lines(file))
    text, labels = layout.split(line)
    where = Example(file=str(file.path), line=number, detail=f"label {listed(labels)!r}, text {shorten(text)!r}")
    as_text = "data.format=text to learn the whole lines as text"
    if options.is_language_modelling:
        message = f"the lines of {file.path} seem to hold labels, which a language model will learn as words"
        fix = f"task=classification data.format={layout.name} to learn the labels, or {as_text}"
        return None, [Finding("reading-assumed", "warning", message, fix, examples=(where,))]
    if not is_clear:
        fix = f"data.format={layout.name} if they do, or {as_text}"
        raise refusal("unreadable-data", f"the lines of {file.path} may hold labels", fix, at=where)
    message = f"each line of {file.path} is read as a text and its label"
    return layout, [Finding("reading-assumed", "note", message, f"nothing, or {as_text}", examples=(where,))]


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
