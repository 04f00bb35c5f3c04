"""The `eval` command."""

from safetrain.commands.assessment.assess import Assessment
from safetrain.commands.preflight.reference import compute_references
from safetrain.commands.preflight.stages import claim_folder, run_preflight, verified_strategy
from safetrain.commands.reporting.progress import counting_rows
from safetrain.commands.session import Session
from safetrain.findings.text import format_metrics
from safetrain.training.evaluation import rows_to_score
from safetrain.training.scoring import score_rows, tell_failures


def evaluate_model(session: Session) -> None:
    preflight = run_preflight(session)
    job = preflight.job
    claim_folder(session, preflight.prepared)
    compute_references(session, preflight)
    session.group.activity.enter("evaluation")
    strategy = verified_strategy(session, preflight)
    preflight.release_files()
    indices = rows_to_score(job, "test")
    with counting_rows(session.reporter.terminal if session.world.is_main else None, len(indices)) as advance:
        evaluation = score_rows(job, strategy, "test", indices, advance)
    tell_failures(job, evaluation)
    session.reporter.say(format_metrics(evaluation.metrics))
    assessment = Assessment(session, job, strategy, {"test": evaluation})
    assessment.add_answers()
    strategy.close()
    assessment.report()
