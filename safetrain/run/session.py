"""One command on one rank, from joining the others to the report and the exit status."""

import json
import os
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from safetrain.checks.waivers import refuses, waive
from safetrain.config.schema import Config
from safetrain.data.locate import locate_for
from safetrain.findings import Finding, Report
from safetrain.findings.report import DryRun, Status
from safetrain.findings.text import counted
from safetrain.ranks.ending import CRASHED, DONE, SIGNALLED, STOPPED, WRONG_COMMAND, Ending, agree
from safetrain.ranks.group import Group
from safetrain.ranks.pulse import DRY_RUN, describe_place
from safetrain.ranks.watchdog import Watchdog
from safetrain.ranks.world import REPORT_FILE, World
from safetrain.run.failures import Signalled, ending_of, less_memory, signals_raise
from safetrain.run.folder import RunFolder, check_usable, run_folder_path
from safetrain.run.terminal import Terminal
from safetrain.tasks.base import Purpose

_AUTO_STALL_SECONDS = 600.0
_PATIENCE_SECONDS = 5.0
_STACK_LINES_SHOWN = 12


class _AgreedStop(Exception):
    def __init__(self, ending: Ending) -> None:
        super().__init__()
        self.ending = ending


class Session:
    """`config` gains what `auto` picked as the run goes. Rank 0 speaks and writes, as long as it is alive."""

    def __init__(self, command: str, config: Config) -> None:
        self.command, self.config = command, config
        self.purpose: Purpose = "eval" if command == "eval" else "predict" if command == "predict" else "train"
        # What a finished command says last.
        self.outcome = ""
        self.stall_seconds = (
            _AUTO_STALL_SECONDS if config.checks.stall_seconds == "auto" else config.checks.stall_seconds
        )
        self.world = World.from_environment()
        self.group = Group(self.world)
        self.report = Report(dry_runs=["not run"] * self.world.size)
        self.terminal = Terminal()
        self._folder: RunFolder | None = None
        self.largest_batch = 0
        self.has_stepped = False
        # Undone before the last words are printed, also when the watchdog's thread prints them.
        self.on_conclusion = ExitStack()

    def execute(self, command: Callable[["Session"], None]) -> int:
        watchdog = Watchdog(self.group, self.stall_seconds, self._conclude)
        with signals_raise() as hold_signals:
            try:
                try:
                    self._open_folder()
                    command(self)
                    self.group.exchange("done")
                finally:
                    hold_signals()
            except _AgreedStop as stop:
                status = watchdog.finish(stop.ending)
            except (Exception, Signalled) as error:
                status = watchdog.fail(self._ending_of(error))
                if self.world.size > 1:
                    return status  # Peers may be stuck in a collective, and closing would wait for them.
            else:
                status = watchdog.finish(Ending())
        self.group.close_collectives()
        return status

    @contextmanager
    def together(self) -> Iterator[list[Finding]]:
        """Work with no collective in it, after which all ranks go on or all stop. Add findings to the list."""
        found: list[Finding] = []
        ending, raised = Ending(), None
        try:
            yield found
        except Exception as error:
            ending, raised = self._ending_of(error), error
        findings = tuple(waive(finding, self.config.checks) for finding in [*found, *ending.findings])
        refused = any(refuses(finding, self.config.checks) for finding in findings)
        own = replace(ending, findings=findings, exit_status=ending.exit_status or (STOPPED if refused else DONE))
        verdicts = self.group.exchange(own.to_dict(), _PATIENCE_SECONDS if raised else float("inf"))
        if raised and not verdicts:
            raise raised  # The others may have an hour of tokenising ahead. The watchdog stops them now.
        agreed = agree(verdicts)
        if agreed.exit_status != DONE:
            raise _AgreedStop(agreed)
        self.tell(agreed.findings)

    def tell(self, findings: tuple[Finding, ...] | list[Finding]) -> None:
        self.report.findings += findings
        if self.world.is_main:
            self.terminal.findings(findings)

    def say(self, line: str) -> None:
        if self.world.is_main:
            self.terminal.say(line)

    def summarise(self, lines: Iterable[tuple[str, str]]) -> None:
        if self.world.is_main:
            self.terminal.table(lines)

    @property
    def folder(self) -> RunFolder:
        assert self._folder is not None
        return self._folder

    def _open_folder(self) -> None:
        """Rank 0 names the folder: a name with the time in it would differ from rank to rank."""
        with self.together():
            self.locations = locate_for(self.command, self.config.data)
            path = run_folder_path(self.config, self.locations, self.purpose)
            if self.world.is_main:
                check_usable(path)
        path = Path(self.group.exchange(str(path))[0])
        self._folder = RunFolder(path, self.command)
        self.config = self.config.updated({"output_dir": str(path)})

    def _ending_of(self, error: BaseException) -> Ending:
        return ending_of(error, self.group.pulse, self.world.size > 1, less_memory(self.config, self.largest_batch))

    def _conclude(self, ending: Ending) -> None:
        self.on_conclusion.close()
        report, status = self.report, ending.exit_status
        report.findings += ending.findings
        report.status, report.traceback = self._status(status), ending.traceback
        if self.group.pulse.phase == DRY_RUN and status != DONE:
            report.dry_runs = [self._dry_run_of(rank, ending) for rank in range(self.world.size)]
        if status == CRASHED and ending.traceback:
            self.terminal.complain(ending.traceback)
        elif ending.traceback and any(finding.code == "rank-stalled" for finding in ending.findings):
            heading, *frames = ending.traceback.splitlines()
            self.terminal.complain("\n".join([heading, *frames[-_STACK_LINES_SHOWN:]]))
        self.terminal.findings(ending.findings)
        if copy := os.environ.get(REPORT_FILE):
            Path(copy).write_text(json.dumps(report.to_dict()), encoding="utf-8")
        if status == WRONG_COMMAND or self._folder is None:
            return
        try:
            moved = self.folder.claim(self.config)
            report.findings += moved
            self.terminal.findings(moved)
            self.folder.write_report(report)
        except OSError as error:
            self.terminal.complain(f"report.json could not be written in {self.folder.path}: {error}")
            return
        self._last_words(status)

    def _status(self, exit_status: int) -> Status:
        if exit_status == DONE:
            return "checked" if self.command in ("check", "prepare") else "finished"
        if exit_status > SIGNALLED:
            return "interrupted"
        return "refused" if exit_status == STOPPED and not self.has_stepped else "failed"

    def _dry_run_of(self, rank: int, ending: Ending) -> DryRun:
        """A rank that was stopped by a peer has not finished its own rehearsal."""
        return "failed" if rank in ending.failed_ranks else self.report.dry_runs[rank]

    def _last_words(self, exit_status: int) -> None:
        report, where = self.report, f"report: {self.folder.path / 'report.json'}"
        if report.status == "finished":
            self.terminal.say(f"finished; {self.outcome or where}")
        elif report.status == "checked":
            self.terminal.say(f"no errors; {where}")
        elif report.status == "interrupted":
            self.terminal.complain(f"interrupted by {signal.Signals(exit_status - SIGNALLED).name}; {where}")
        elif report.status == "refused":
            causes = [finding for finding in report.findings if refuses(finding, self.config.checks)]
            more = f"`safetrain explain {causes[0].code}` says more"
            when = " before step 1" if self.purpose == "train" else ""
            self.terminal.complain(f"refused{when} for {counted(len(causes), 'finding')}; {more}; {where}")
        else:
            self.terminal.complain(
                f"failed in {describe_place(self.group.pulse.phase, self.group.pulse.step)}; {where}"
            )
