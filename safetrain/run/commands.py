"""One short function for each command."""

from safetrain.checks.bad_rows import skipped_rows
from safetrain.config.schema import Config
from safetrain.ranks.pulse import TRAINING
from safetrain.run.journal import Journal, Silence
from safetrain.run.preparation import Prepared
from safetrain.run.progress import ProgressDisplay
from safetrain.run.quiet import quieten_libraries
from safetrain.run.readiness import get_ready, get_rows, save_model
from safetrain.run.session import Session
from safetrain.training.loop import Observer, fit, score


def execute(command: str, config: Config) -> int:
    """Run a command on this rank, and return the exit status that all ranks share."""
    session = Session(command, config)
    quieten_libraries(show_downloads=session.world.is_main and session.terminal.out.is_interactive)
    return session.execute({"prepare": prepare, "check": check, "train": train}[command])


def prepare(session: Session) -> None:
    session.report.checks_not_run |= dict.fromkeys(("checkpoint", "dry run"), "prepare loads no weights")
    _claim_folder(session, get_rows(session))


def check(session: Session) -> None:
    _claim_folder(session, get_ready(session).prepared)


def train(session: Session) -> None:
    ready = get_ready(session)
    job, pulse = ready.job, session.group.pulse
    pulse.enter(TRAINING)
    engine = ready.new_engine()
    _claim_folder(session, ready.prepared)
    observer: Observer = Silence()
    if session.world.is_main:
        display = ProgressDisplay(session.terminal, job.plan.steps)
        session.on_conclusion.callback(display.close)
        observer = Journal(session.report, session.folder, display)
    session.has_stepped = True
    fit(job, engine, observer)
    # Before the last scores, so that nothing that goes wrong in them can cost the model.
    pulse.enter("the export")
    save_model(session, job, engine, "model")
    for split in ("validation", "test"):
        score(job, engine, observer, job.plan.steps, split)
    engine.close()


def _claim_folder(session: Session, prepared: Prepared) -> None:
    if session.world.is_main:
        session.tell(session.folder.claim(session.config))
        if prepared.left_out:
            session.folder.write_skipped(skipped_rows(prepared.left_out))
    session.folder.claimed = True
