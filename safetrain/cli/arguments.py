"""Splitting the command line into a command, Hydra's flags and overrides."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from safetrain.findings import usage_error
from safetrain.findings.text import nearest

COMMANDS = ("train", "check", "prepare", "plan", "eval", "predict", "audit", "compare", "export", "explain")
_INFO_TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


@dataclass(frozen=True)
class Arguments:
    command: str
    overrides: list[str]
    multirun: bool
    help: bool
    version: bool
    cfg: str | None
    package: str | None
    resolve: bool
    info: str | None
    config_dir: Path | None
    config_name: str | None


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise usage_error(message, "settings are written key=value; `safetrain --help` lists the flags")


def parse(argv: Sequence[str]) -> Arguments:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--help", "-h", action="store_true")
    parser.add_argument("--version", action="store_true")
    parser.add_argument("--cfg", "-c", choices=("job", "hydra", "all"))
    parser.add_argument("--package", "-p")
    parser.add_argument("--resolve", action="store_true")
    parser.add_argument("--info", "-i", nargs="?", const="all", choices=_INFO_TOPICS)
    parser.add_argument("--config-dir", "-cd", "--config-path", "-cp", type=Path)
    parser.add_argument("--config-name", "-cn")
    # Some launchers add this. The environment says the same.
    parser.add_argument("--local_rank", "--local-rank")
    parsed = vars(parser.parse_intermixed_args(argv))
    del parsed["local_rank"]
    words = parsed["overrides"]
    if words and "=" not in words[0] and words[0] not in COMMANDS and (guess := nearest(words[0], COMMANDS, 0.75)):
        raise usage_error(f"{words[0]} is not a command", f"did you mean {guess}?")
    parsed["help"] |= not argv
    return Arguments(command=words.pop(0) if words and words[0] in COMMANDS else "train", **parsed)
