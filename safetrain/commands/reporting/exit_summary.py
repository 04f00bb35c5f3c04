"""The lines that end a command: how it went, where to look, and how to go on."""

import os
import re
import shlex
import signal
from collections.abc import Sequence
from pathlib import Path

from safetrain.distributed.outcome import SIGNALLED
from safetrain.distributed.world import LAUNCHER_PID, TRIAL, World
from safetrain.findings import Finding
from safetrain.findings.text import counted

_BUDGET = "train.micro_batch_tokens"


def already_finished(folder: Path) -> str:
    more = "Ask for more epochs or steps to go on, or resume=never to start again"
    return f"this run is already finished; nothing was changed. {more}; model: {folder / 'model'}"


def interrupted(exit_status: int, saved_step: int | None) -> str:
    cause = signal.Signals(exit_status - SIGNALLED).name if exit_status > SIGNALLED else "train.max_time"
    return f"interrupted by {cause}" + (f"; step {saved_step:,} is saved" if saved_step else "")


def refused(causes: Sequence[Finding], trains: bool) -> str:
    more = f"`safetrain explain {causes[0].code}` says more"
    return f"refused{' before step 1' * trains} for {counted(len(causes), 'finding')}; {more}"


def how_to_resume(argv: Sequence[str], folder: Path, world: World, findings: Sequence[Finding]) -> str:
    if TRIAL in os.environ:
        words = ["--config-dir", str(folder), "--config-name", "config", "resume=auto"]
    else:
        words = [each for each in argv if not each.lstrip("+").startswith(("resume=", "output_dir=", "--local"))]
        words.append(f"output_dir={folder}")
    budgets = _smaller_budgets(findings)
    if budgets:
        words = [each for each in words if not each.lstrip("+").startswith(f"{_BUDGET}=")]
        words.append(f"{_BUDGET}={min(budgets)}")
    by_another = world.launched and LAUNCHER_PID not in os.environ
    return f"to resume{', under the same launcher or another' * by_another}: {shlex.join(['safetrain', *words])}"


def _smaller_budgets(findings: Sequence[Finding]) -> list[int]:
    """Returns the token budgets that ranks have asked for after running out of memory."""
    fixes = [each.fix for each in findings if (each.code, each.severity) == ("out-of-memory", "error")]
    return [int(match[1]) for fix in fixes if (match := re.match(rf"{_BUDGET}=(\d+)", fix))]
