"""Images or audio clips in folders, as rows: each file's path, and the folder that names its class."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from safetrain.data.media_kinds import main_medium, medium_of
from safetrain.data.source import CHUNK_ROWS, Chunk, Source
from safetrain.findings import Example, Finding
from safetrain.findings.text import counted


def open_media(name: str, files: Sequence[Path], key: str) -> Source:
    medium = main_medium(files)
    own, others = ([file for file in files if (medium_of(file) == medium) is kind] for kind in (True, False))
    root = Path(os.path.commonpath([file.absolute().parent for file in own]))

    def label(file: Path) -> str:
        folders = file.absolute().relative_to(root).parts[:-1]
        return folders[0] if folders else ""

    has_folders = any(map(label, own))

    def read() -> Iterator[Chunk]:
        for start in range(0, len(own), CHUNK_ROWS):
            places = range(start, min(start + CHUNK_ROWS, len(own)))
            columns = {str(medium): [str(own[i].absolute()) for i in places]}
            columns |= {"label": [label(own[i]) for i in places]} if has_folders else {}
            yield Chunk(places, None, columns, files=places)

    message = (
        f"{counted(len(others), 'file')} in {name} {'is' if len(others) == 1 else 'are'} no {medium}, and not used"
    )
    examples = tuple(Example(file=str(file)) for file in others[:3])
    notes = [Finding("reading-assumed", "warning", message, "convert any that should be", examples=examples)]
    parts = [str(file) for file in own]
    return Source(name, f"{key} {root}", f"{medium} files", read, parts=parts, notes=notes if others else ())
