"""Which files are images or audio clips. This is quick to import."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

_ENDINGS = {
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm"), "image"),
    **dict.fromkeys((".wav", ".flac", ".ogg", ".mp3", ".opus", ".aif", ".aiff", ".au"), "audio"),
}


def medium_of(name: str | Path) -> str | None:
    """`image` or `audio`, by the file's extension."""
    return _ENDINGS.get(Path(name).suffix.lower())


def main_medium(files: Sequence[Path]) -> str | None:
    """What most of the files are, if they are images or audio clips."""
    return Counter(map(medium_of, files)).most_common(1)[0][0] if files else None
