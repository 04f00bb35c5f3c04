"""The `prepare` command: every check that needs no weights."""

from safetrain.commands.preflight.stages import claim_folder, prepare_data
from safetrain.commands.session import Session


def prepare(session: Session) -> None:
    session.reporter.report.checks_not_run |= dict.fromkeys(("checkpoint", "dry run"), "prepare loads no weights")
    claim_folder(session, prepare_data(session))
