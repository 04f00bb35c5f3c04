"""Which file or folder holds each split. This reads no rows and is quick to import."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import xxhash

from safetrain.config.compose import presets
from safetrain.config.overrides import exists
from safetrain.config.schema import DataConfig
from safetrain.findings import SafetrainError, usage_error
from safetrain.findings.text import listed, nearest, override

_SPLIT_NAMES = {"validation": ("validation", "valid", "val", "dev"), "test": ("test",)}


@dataclass(frozen=True)
class Location:
    """`path` is spelt as the user gave it, since findings print it."""

    path: Path
    target_path: Path | None = None

    @cached_property
    def digest(self) -> str:
        """A hash of the contents, whatever the name."""
        files = sorted(self.path.glob("data-*.arrow")) if self.path.is_dir() else [self.path]
        extras = [self.path / "dataset_info.json"] if self.path.is_dir() else [self.target_path]
        digest = xxhash.xxh3_128()
        for file in [*files, *(extra for extra in extras if extra and extra.exists())]:
            digest.update(file.stat().st_size.to_bytes(8))
            with file.open("rb") as stream:
                while block := stream.read(1 << 20):
                    digest.update(block)
        return digest.hexdigest()


def locate(data: DataConfig) -> dict[str, Location]:
    """The train split, and validation and test where they are given or found."""
    root = _existing("data", data.path)
    inside = _saved_splits(root)
    if not inside and data.split not in (None, "train"):
        raise usage_error(f"{root} has no splits, so data.split={data.split} means nothing", "remove data.split")
    trained = data.split or "train"
    if inside and trained not in inside:
        raise usage_error(f"{root} has no split named {trained}", f"set data.split to one of: {listed(inside)}")
    paths = {"train": root / trained if inside else root}
    for split, names in _SPLIT_NAMES.items():
        given = getattr(data, split)
        if given is None:
            given = next((name for name in names if name in inside and name != trained), None)
        if given is not None:
            paths[split] = root / given if given in inside else _existing(f"data.{split}", given)
    if "test" in paths and data.test is None and paths["test"] == paths.get("validation"):
        del paths["test"]
    targets = {"train": "target_file", "validation": "validation_target_file"}
    return {split: Location(_readable(path), _target(data, targets.get(split))) for split, path in paths.items()}


def _target(data: DataConfig, key: str | None) -> Path | None:
    given = getattr(data, key) if key else None
    return None if given is None else _readable(_existing(f"data.{key}", given))


def _existing(key: str, given: str) -> Path:
    if not exists(given):
        raise _missing(key, given)
    return Path(given).expanduser()


def _missing(key: str, given: str) -> SafetrainError:
    path = Path(given).expanduser()
    siblings = [str(sibling) for sibling in path.parent.glob("*")] if exists(str(path.parent)) else []
    name = nearest(path.name, [Path(sibling).name for sibling in siblings], cutoff=0.8)
    guess = str(path.parent / name) if name else nearest(given, presets("data") if key == "data" else [])
    fix = f"did you mean {override(key, guess)}?" if guess else f"check the path; it is read from {Path.cwd()}"
    return usage_error(f"{key}={given}: no such file or folder", fix)


def _saved_splits(path: Path) -> list[str]:
    index = path / "dataset_dict.json"
    if not index.is_file():
        return []
    try:
        return [str(name) for name in json.loads(index.read_text(encoding="utf-8"))["splits"]]
    except (ValueError, KeyError, TypeError):
        raise usage_error(f"{index} is damaged", "write the folder again with save_to_disk") from None


def _readable(path: Path) -> Path:
    if path.is_dir():
        if not (path / "state.json").is_file():
            inside = listed(sorted(child.name for child in path.iterdir())) or "nothing"
            raise usage_error(f"{path} is not one data set written by save_to_disk", f"name a part of it: {inside}")
    elif not path.is_file():
        raise usage_error(f"{path} is not a regular file", "rows are read more than once: save them to a file first")
    else:
        try:
            path.open("rb").close()
        except OSError as error:
            raise usage_error(f"{path} cannot be opened: {error.strerror}", "check its permissions") from None
    return path
