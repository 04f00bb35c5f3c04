"""A text file, compressed or not, as lines."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from xopen import xopen

from safetrain.data.readers.bounds import LINE_CHARACTERS
from safetrain.findings import Example, SafetrainError, refusal
from safetrain.findings.text import describe_error

_UNDECODED = re.compile("[\udc80-\udcff]")


@contextmanager
def unpacked(path: Path) -> Iterator[IO[bytes]]:
    """The file's bytes, through whatever compression its first ones announce."""
    try:
        # Given a file with no name, xopen goes by its first bytes and not by its extension.
        with open(os.open(path, os.O_RDONLY), "rb") as file, xopen(file, "rb", threads=0) as stream:  # noqa: PTH123
            yield stream
    except Exception as error:
        # Each of xopen's decompressors has an error type of its own.
        if isinstance(error, OSError | EOFError) or re.search("zlib|lzma|zstd|igzip", type(error).__module__):
            raise refusal("unreadable-data", f"{path} is damaged", "copy it again", describe_error(error)) from None
        raise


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
