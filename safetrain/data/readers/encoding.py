"""Which encoding a text file has. A guess is made only where it is safe, and is always told."""

import codecs
import re
from pathlib import Path

from safetrain.data.readers.bounds import LINE_CHARACTERS
from safetrain.data.readers.decoding import TextFile, unpacked, unreadable
from safetrain.findings import Example, Finding
from safetrain.findings.text import override

# The UTF-32 marks come first because one of them begins with a UTF-16 mark.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_BLOCK = 1 << 20
# What other code pages look like when read as Windows-1252: whole words of accented letters, signs inside words, and
# letters that hardly any Western text has.
_NOT_WESTERN = re.compile(
    r"[À-ÿ]{4}|[A-Za-z][¡-¬¯-³µ¶\xb8¹»-¿\u02c6\u02dc‡ƒ]+[a-z]{2}|[a-z]{2}[À-ÖØ-Þ][a-z]|[ðþýÐÞÝ\ufffd]"
)
_UTF8_LETTER = re.compile(rb"[\xc2-\xc5][\x80-\xbf]|[\xe2-\xe3][\x80-\xbf]{2}|\xf0\x9f[\x80-\xbf]{2}")


def open_text(path: Path, encoding: str | None) -> tuple[TextFile, list[Finding]]:
    if encoding is not None:
        return TextFile(path, encoding), []
    with unpacked(path) as stream:
        start = stream.read(_BLOCK)
    if certain := next((name for mark, name in _MARKS if start.startswith(mark)), None) or _unmarked_utf16(start):
        return TextFile(path, certain), []
    if b"\0" in start[:1024] or (found := _first_not_utf8(path)) is None:
        return TextFile(path), []
    line, sample, has_utf8 = found
    if has_utf8 or _UTF8_LETTER.search(sample):
        raise unreadable(path, line, "mixes UTF-8 with another encoding", "correct that line, and any others like it")
    text = sample.decode("cp1252", errors="replace")
    if _NOT_WESTERN.search(text):
        fix = ", or ".join(override("data.encoding", name) for name in _candidates(sample))
        raise unreadable(path, line, "is not UTF-8, and its encoding is not certain", fix)
    word = re.search(r"\S{0,20}[^\0-\x7f]\S{0,20}", text)
    where = Example(file=str(path), line=line, detail=f"has {word[0] if word else text[:20]}")
    message = f"{path} is not UTF-8, and is read as Windows-1252"
    fix = "data.encoding=cp1252 if that looks right; otherwise name its encoding"
    return TextFile(path, "cp1252"), [Finding("reading-assumed", "warning", message, fix, examples=(where,))]


def _unmarked_utf16(start: bytes) -> str | None:
    even, odd = start[:4096:2].count(0), start[1:4096:2].count(0)
    if max(even, odd) < max(len(start[:4096]) / 8, 2) or min(even, odd) > max(even, odd) / 10:
        return None
    return "utf-16-le" if odd > even else "utf-16-be"


def _first_not_utf8(path: Path) -> tuple[int, bytes, bool] | None:
    """The first line that is not UTF-8, the bytes from there on, and whether real UTF-8 came before."""
    decoder, line, has_utf8, unbroken = codecs.getincrementaldecoder("utf-8")(), 1, False, 0
    with unpacked(path) as stream:
        # The reader refuses an endless line, and nothing beyond it matters.
        while unbroken <= LINE_CHARACTERS:
            block = stream.read(_BLOCK)
            try:
                has_utf8 |= not decoder.decode(block, final=not block).isascii()
            except UnicodeDecodeError as error:
                before = error.object[: error.object.rfind(b"\n", 0, error.start) + 1]
                sample = error.object[len(before) :] + stream.read(_BLOCK)
                return line + before.count(b"\n"), sample, has_utf8 or not before.isascii()
            if not block:
                break
            line += (breaks := block.count(b"\n"))
            unbroken = 0 if breaks else unbroken + len(block)
    return None


def _candidates(sample: bytes) -> list[str]:
    from charset_normalizer import from_bytes

    whole_lines = sample[: sample.rfind(b"\n", 0, 1 << 16) + 1] or sample
    likely = [match.encoding for match in from_bytes(whole_lines) if not match.encoding.startswith("utf")]
    return list(dict.fromkeys([*likely[:3], "latin-1"]))
