"""One command on one rank, from joining the others to the report and the exit status."""

import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from safetrain.checks.waivers import refuses, waive
from safetrain.config.schema import Config
from safetrain.data.locate import locate
from safetrain.findings import Finding, Report
from safetrain.findings.report import DryRun, Status
from safetrain.findings.text import counted
from safetrain.ranks.ending import CRASHED, DONE, SIGNALLED, STOPPED, WRONG_COMMAND, Ending, agree
from safetrain.ranks.group import Group
from safetrain.ranks.watchdog import Watchdog
from safetrain.ranks.world import World
from safetrain.run.failures import DRY_RUN, Signalled, ending_of, signals_raise
from safetrain.run.folder import RunFolder, run_folder_path
from safetrain.run.terminal import Terminal

PREPARATION = "preparation"


class _AgreedStop(Exception):
    def __init__(self, ending: Ending) -> None:
        super().__init__()
        self.ending = ending


class Session:
    """`config` gains what `auto` picked as the run goes. `folder` exists on rank 0 alone."""

    def __init__(self, config: Config, trains: bool) -> None:
        self.config, self._trains = config, trains
        self.world = World.from_environment()
        self.group = Group(self.world)
        self.report = Report(dry_runs=["not run"] * self.world.size)
        self.terminal = Terminal()
        self.folder: RunFolder | None = None
        self.phase = PREPARATION
        self.has_stepped = False
        # Undone before the last words are printed, also when the watchdog's thread prints them.
        self.on_conclusion = ExitStack()

    def execute(self, command: Callable[["Session"], None]) -> int:
        watchdog = Watchdog(self.group, self._conclude)
        with signals_raise() as hold_signals:
            try:
                try:
                    with self.together():
                        self._open_folder()
                    command(self)
                    self.group.exchange("done")
                finally:
                    hold_signals()
            except _AgreedStop as stop:
                status = watchdog.finish(stop.ending)
            except (Exception, Signalled) as error:
                return watchdog.fail(self._ending_of(error))
            else:
                status = watchdog.finish(Ending())
        self.group.close_collectives()
        return status

    @contextmanager
    def together(self) -> Iterator[list[Finding]]:
        """Work with no collective in it, after which all ranks go on or all stop. Add findings to the list."""
        found: list[Finding] = []
        ending = Ending()
        try:
            yield found
        except Exception as error:
            ending = self._ending_of(error)
        findings = tuple(waive(finding, self.config.checks) for finding in [*found, *ending.findings])
        refused = any(refuses(finding, self.config.checks) for finding in findings)
        own = replace(ending, findings=findings, exit_status=ending.exit_status or (STOPPED if refused else DONE))
        agreed = agree(self.group.exchange(own.to_dict()))
        if agreed.exit_status != DONE:
            raise _AgreedStop(agreed)
        self.tell(agreed.findings)

    def tell(self, findings: tuple[Finding, ...] | list[Finding]) -> None:
        self.report.findings += findings
        if self.world.is_main:
            self.terminal.findings(findings)

    def _open_folder(self) -> None:
        self.locations = locate(self.config.data)
        if self.world.is_main:
            path = run_folder_path(self.config, self.locations)
            self.folder = RunFolder(path, self._trains)
            self.config = self.config.updated({"output_dir": str(path)})

    def _ending_of(self, error: BaseException) -> Ending:
        return ending_of(error, self.phase, self.config, self.world.size > 1)

    def _conclude(self, ending: Ending) -> None:
        self.on_conclusion.close()
        report, status = self.report, ending.exit_status
        report.findings += ending.findings
        report.status, report.traceback = self._status(status), ending.traceback
        if self.phase == DRY_RUN and status != DONE:
            report.dry_runs = [self._dry_run_of(rank, ending) for rank in range(self.world.size)]
        if status == CRASHED and ending.traceback:
            self.terminal.complain(ending.traceback)
        self.terminal.findings(ending.findings)
        if status == WRONG_COMMAND or self.folder is None:
            return
        try:
            self.tell(self.folder.claim(self.config))
            self.folder.write_report(report)
        except OSError as error:
            self.terminal.complain(f"report.json could not be written in {self.folder.path}: {error}")
            return
        self._last_words(status)

    def _status(self, exit_status: int) -> Status:
        if exit_status == DONE:
            return "finished" if self._trains else "checked"
        if exit_status > SIGNALLED:
            return "interrupted"
        return "refused" if exit_status == STOPPED and not self.has_stepped else "failed"

    def _dry_run_of(self, rank: int, ending: Ending) -> DryRun:
        """A rank that was stopped by a peer has not finished its own rehearsal."""
        return "failed" if rank in ending.failed_ranks else self.report.dry_runs[rank]

    def _last_words(self, exit_status: int) -> None:
        assert self.folder is not None
        report, where = self.report, f"report: {self.folder.path / 'report.json'}"
        if report.status == "finished":
            self.terminal.say(f"finished; model: {self.folder.path / 'model'}")
        elif report.status == "checked":
            self.terminal.say(f"no errors; {where}")
        elif report.status == "interrupted":
            self.terminal.complain(f"interrupted by {signal.Signals(exit_status - SIGNALLED).name}; {where}")
        elif report.status == "refused":
            causes = [finding for finding in report.findings if refuses(finding, self.config.checks)]
            more = f"`safetrain explain {causes[0].code}` says more"
            self.terminal.complain(f"refused before step 1 for {counted(len(causes), 'finding')}; {more}; {where}")
        else:
            self.terminal.complain(f"failed in {self.phase}; {where}")
