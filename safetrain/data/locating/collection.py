"""A folder or a hub repository, as splits whose files can be fetched."""

import glob
import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from safetrain.data.locating.splits import find_splits
from safetrain.findings import usage_error
from safetrain.findings.text import describe_error


@dataclass(frozen=True)
class Collection:
    """`splits` holds paths from the root. `declared` says that a card or an index, and not names, made the splits."""

    name: str
    splits: Mapping[str, list[str]]
    fetch: Callable[[list[str]], list[Path]]
    declared: bool


def open_folder(root: Path, subset: str | None) -> Collection:
    def fetch(names: list[str]) -> list[Path]:
        return [root / name for name in names]

    index = root / "dataset_dict.json"
    if index.is_file():
        try:
            names = [str(name) for name in json.loads(index.read_text(encoding="utf-8"))["splits"]]
        except (ValueError, KeyError, TypeError):
            raise usage_error(f"{index} is damaged", "write the folder again with save_to_disk") from None
        return Collection(str(root), {name: [name] for name in names}, fetch, declared=True)
    configs = _configs(root)
    return Collection(str(root), find_splits(str(root), files_under(root), configs, subset), fetch, bool(configs))


def open_hub(name: str, subset: str | None) -> Collection:
    """Only the files of the splits in use are fetched. Our own readers read them, so `NA` and `007` stay text."""
    import huggingface_hub as hub

    def snapshot(names: list[str], revision: str | None = None) -> Path:
        patterns = [glob.escape(each) for each in names]
        with _from_hub(name):
            return Path(hub.snapshot_download(name, repo_type="dataset", revision=revision, allow_patterns=patterns))

    root = snapshot(["README.md"])
    try:
        names = hub.list_repo_files(name, repo_type="dataset", revision=root.name)
    except Exception:  # With no network, what an earlier run fetched will do.
        names = files_under(root)
    configs = _configs(root)

    def fetch(wanted: list[str]) -> list[Path]:
        # A table of images or audio clips names files beside it.
        beside = [
            n for n in names for each in wanted if "metadata." in each and n.startswith(each.split("metadata.")[0])
        ]
        if not all((root / each).exists() for each in [*wanted, *beside]):
            snapshot([*wanted, *beside], revision=root.name)
        return [root / each for each in wanted]

    return Collection(name, find_splits(name, names, configs, subset), fetch, bool(configs))


def files_under(root: Path) -> list[str]:
    names = []
    seen = set()
    for folder, inner, files in os.walk(root, followlinks=True):
        seen.add(Path(folder).resolve())
        inner[:] = [name for name in inner if name[0] != "." and Path(folder, name).resolve() not in seen]
        names += [Path(folder, name).relative_to(root).as_posix() for name in files]
    return names


def _configs(root: Path) -> list[dict[str, Any]]:
    """Returns the subsets that the data set's card declares. A README that is no card declares none."""
    if not (root / "README.md").is_file():
        return []
    from huggingface_hub import metadata_load

    try:
        configs = (metadata_load(root / "README.md") or {}).get("configs")
    except (ValueError, yaml.YAMLError):
        return []
    return [each for each in configs if isinstance(each, dict)] if isinstance(configs, list) else []


@contextmanager
def _from_hub(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The client raises errors of its own, of its HTTP library and of the system.
        message = f"{name} is no file or folder here, and the hub does not give it: {describe_error(error)[:160]}"
        raise usage_error(message, "check the path or the id; a gated or private set needs `hf auth login`") from None
