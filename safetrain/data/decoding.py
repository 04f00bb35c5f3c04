"""A text file as lines, in an encoding that is known and not guessed."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from safetrain.findings import Example, SafetrainError, refusal

# The UTF-32 marks come first because one of them begins with a UTF-16 mark.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_UNDECODED = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str | None = None

    def lines(self) -> Iterator[str]:
        """Lines with their endings, which may be LF, CRLF or CR."""
        encoding, number = self.encoding or self._marked_encoding(), 0
        # surrogateescape lets decoding reach the bad line, so that it can be named.
        with self.path.open(encoding=encoding, errors="surrogateescape", newline="") as stream:
            try:
                for number, line in enumerate(stream, start=1):
                    if not line.isascii() and _UNDECODED.search(line):
                        raise self._undecodable(encoding, number)
                    if number == 1 and "\0" in line:
                        raise self.unreadable(1, "is not text, or is UTF-16 with no mark", "data.encoding=utf-16-le")
                    yield line.removeprefix("\ufeff") if number == 1 else line
            except UnicodeError:
                raise self._undecodable(encoding, number + 1) from None

    def unreadable(self, line: int, what: str, fix: str, why: str = "") -> SafetrainError:
        return refusal("unreadable-data", f"{self.path} {what}", fix, why, Example(file=str(self.path), line=line))

    def _marked_encoding(self) -> str:
        with self.path.open("rb") as stream:
            start = stream.read(4)
        return next((name for mark, name in _MARKS if start.startswith(mark)), "utf-8")

    def _undecodable(self, encoding: str, line: int) -> SafetrainError:
        fix = "data.encoding=cp1252 if it was saved on Windows in a Western language; otherwise name its encoding"
        return self.unreadable(line, f"is not valid {encoding}", fix if self.encoding is None else "name its encoding")
