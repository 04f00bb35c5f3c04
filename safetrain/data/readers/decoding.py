"""A text file, compressed or not, as lines."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetrain.data.readers.bounds import LINE_CHARACTERS
from safetrain.findings import Example, SafetrainError, refusal
from safetrain.findings.text import describe_error

_OPENERS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
_UNDECODED = re.compile("[\udc80-\udcff]")


@contextmanager
def unpacked(path: Path) -> Iterator[io.BufferedReader]:
    """The file's bytes, through whatever compression its first ones announce."""
    with path.open("rb") as stream:
        start = stream.read(10)
    opener = next((each for magic, each in _OPENERS.items() if re.match(magic, start)), open)
    try:
        with opener(path, "rb") as stream:
            yield stream
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise refusal("unreadable-data", f"{path} is damaged", "copy it again", describe_error(error)) from None


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str = "utf-8"

    def lines(self, longest: int = LINE_CHARACTERS) -> Iterator[str]:
        """Lines with their endings, which may be LF, CRLF or CR."""
        number = 0
        with unpacked(self.path) as raw:
            # surrogateescape lets decoding reach the bad line, so that it can be named.
            stream = io.TextIOWrapper(raw, self.encoding, errors="surrogateescape", newline="")
            try:
                while line := stream.readline(longest + 1):
                    number += 1
                    if len(line) > longest:
                        raise self.unreadable(number, f"has a line of over {longest:,} characters", "split the line")
                    if not line.isascii() and _UNDECODED.search(line):
                        raise self._undecodable(number)
                    if number == 1 and "\0" in line:
                        raise self.unreadable(1, "is not text", "if it is, set data.encoding")
                    yield line.removeprefix("\ufeff") if number == 1 else line
            except UnicodeError:
                raise self._undecodable(number + 1) from None

    def unreadable(self, line: int, what: str, fix: str, why: str = "") -> SafetrainError:
        return unreadable(self.path, line, what, fix, why)

    def _undecodable(self, line: int) -> SafetrainError:
        return self.unreadable(line, f"is not valid {self.encoding}", "correct that line, or set data.encoding")


def unreadable(path: Path, line: int | None, what: str, fix: str, why: str = "") -> SafetrainError:
    return refusal("unreadable-data", f"{path} {what}", fix, why, Example(file=str(path), line=line) if line else None)
