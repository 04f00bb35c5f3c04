"""The `check` command: all that `train` does before step 1."""

from safetrain.commands.preflight.stages import check_disk, claim_folder, dry_run, run_preflight
from safetrain.commands.session import Session
from safetrain.findings.text import format_duration


def check(session: Session) -> None:
    preflight = run_preflight(session)
    check_disk(session, preflight, resumes=False)
    dry_run(session, preflight)
    if preflight.seconds_a_token:
        duration = format_duration(preflight.seconds_a_token * preflight.job.training_tokens)
        estimate = f"about {duration} for the steps, at the speed of the dry run's largest step"
        session.reporter.summarise([("time", estimate)])
    claim_folder(session, preflight.prepared)
