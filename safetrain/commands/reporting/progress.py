"""A command as it goes: a bar on a terminal, and plain lines anywhere else."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.progress import BarColumn, Progress, TextColumn

from safetrain.commands.reporting.terminal import Terminal
from safetrain.findings.text import format_metrics
from safetrain.training.callbacks import Callback, Run
from safetrain.training.evaluation import Advance
from safetrain.training.scoring import Evaluation
from safetrain.training.step import StepResult

_RECENT_STEPS = 20
_LINES_A_RUN = 20
_LONGEST_SILENCE = 60.0
_PREPARATION_SILENCE = 5.0


class PreparationProgress:
    """Says now and then how many rows a stage has done. Small data is prepared before the first line is due."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._stage = ""
        self._most = math.inf
        self._started = self._last_line = time.monotonic()

    def begin(self, stage: str, most: float = math.inf) -> None:
        self._stage = stage
        self._most = most

    def end(self) -> None:
        """The cache goes on reporting the few rows that are encoded later, such as the prompts to answer."""
        self._say = lambda line: None

    def advance(self, rows: int) -> None:
        now = time.monotonic()
        # The lines get rarer, so that an hour of tokenising does not fill the log.
        silence = min(max((self._last_line - self._started) / 4, _PREPARATION_SILENCE), _LONGEST_SILENCE)
        if now - self._last_line >= silence:
            self._say(f"{self._stage}: {min(rows, self._most):,} rows")
            self._last_line = now


@contextmanager
def counting_rows(terminal: Terminal | None, total: int, unit: str = "row") -> Iterator[Advance]:
    """A bar on a terminal, and anywhere else a line now and then. Only rank 0 has a `terminal`."""
    if terminal is None:
        yield None
        return
    last_line = time.monotonic()

    def say(done: int) -> None:
        nonlocal last_line
        if time.monotonic() - last_line > _LONGEST_SILENCE:
            terminal.say(f"{unit} {min(done, total):,}/{total:,}")
            last_line = time.monotonic()

    if not terminal.out.is_interactive:
        yield say
        return
    with Progress(console=terminal.out, transient=True) as bar:
        task = bar.add_task(f"{total:,} {unit}s", total=total)
        yield lambda done: bar.update(task, completed=done)


class ProgressDisplay(Callback):
    def __init__(self, terminal: Terminal, steps: int) -> None:
        self._terminal = terminal
        self._steps = steps
        self._recent: deque[StepResult] = deque(maxlen=_RECENT_STEPS)
        self._last_line = time.monotonic()
        self._bar: Progress | None = None
        if terminal.out.is_interactive:
            # The bar takes what is left, so a narrow terminal still shows the figures.
            count = TextColumn("step {task.completed}/{task.total}")
            figures = TextColumn("{task.description}")
            self._bar = Progress(count, BarColumn(bar_width=None), figures, console=terminal.out)
            self._task = self._bar.add_task("", total=steps)
            self._bar.start()

    def on_step_end(self, run: Run, result: StepResult) -> None:
        self._recent.append(result)
        if self._bar:
            self._bar.update(self._task, completed=result.step, description=self._status())
            return
        regular = (
            len(self._recent) == 1
            or result.step == self._steps
            or result.step % max(self._steps // _LINES_A_RUN, 1) == 0
        )
        if regular or time.monotonic() - self._last_line > _LONGEST_SILENCE:
            self._terminal.say(f"step {result.step}/{self._steps}  {self._status()}")
            self._last_line = time.monotonic()

    def on_evaluate_begin(self, run: Run, split: str) -> None:
        if self._bar:
            self._bar.update(self._task, description=f"scoring the {split} split")

    def on_evaluate(self, run: Run, evaluation: Evaluation) -> None:
        self._terminal.say(f"{evaluation.split} at step {run.step}:  {format_metrics(evaluation.metrics)}")
        if self._bar and self._recent:
            self._bar.update(self._task, description=self._status())

    def close(self) -> None:
        if self._bar:
            self._bar.stop()

    def _status(self) -> str:
        latest = self._recent[-1]
        seconds = sum(result.seconds for result in self._recent)
        rate = sum(result.tokens for result in self._recent) / seconds
        left = timedelta(seconds=round((self._steps - latest.step) * seconds / len(self._recent)))
        return f"loss {latest.loss:.4f}  {rate:,.0f} tokens/s  {left} left"
