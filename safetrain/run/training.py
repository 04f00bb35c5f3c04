"""The `train` command."""

import math
from pathlib import Path

from safetrain.config.keys import flattened
from safetrain.findings import Report
from safetrain.findings.text import counted, format_metrics
from safetrain.models.memory import release_memory
from safetrain.ranks.pulse import TRAINING
from safetrain.run.card import model_card
from safetrain.run.delivery import save_model
from safetrain.run.disk import disk_space, trained_parameters
from safetrain.run.journal import Journal, Silence
from safetrain.run.progress import ProgressDisplay
from safetrain.run.readiness import Ready, claim_folder, dry_run, get_ready, training_engine
from safetrain.run.resume import Start, facts_of, find_start
from safetrain.run.session import Session
from safetrain.run.trackers import Trackers
from safetrain.training.best import Best
from safetrain.training.checkpoint import Saver, checkpoint_bytes, restore
from safetrain.training.loop import Loop, Observer, Paused


def train(session: Session) -> None:
    ready = get_ready(session)
    assert ready.built is not None
    job, folder, facts = ready.job, session.folder, facts_of(session, ready.job, ready.built)
    start = find_start(session, job, facts)
    if start.finished is not None:
        session.already_finished(Report.from_dict(start.finished))
        return
    saver = Saver(
        job, folder.checkpoints, facts, checkpoint_bytes(job, trained_parameters(ready.built.model)), folder.sync_log
    )
    check_disk(session, ready, resumes=start.state is not None)
    if start.state and (budget := start.state["micro_batch_tokens"])["asked"] == job.config.train.micro_batch_tokens:
        job.token_budget = min(job.token_budget, budget["used"])
    dry_run(session, ready)
    loop = _begin(session, ready, start, saver)
    try:
        last = loop.fit(start.step, was_last=start.state is not None and start.state["planned"] == start.step)
    except Paused as pause:
        session.report.steps = {"planned": job.plan.steps, "done": pause.step}
        session.pause(pause.number)
    finally:
        session.saved_step = saver.step
    _finish(session, ready, loop, last)
    if session.world.is_main:
        folder.write("model/README.md", [model_card(job, session.report, facts)])
    session.finished_record = {"planned": job.plan.steps, "patience": job.config.eval.patience, "facts": facts}


def check_disk(session: Session, ready: Ready, resumes: bool) -> None:
    assert ready.built is not None
    findings = disk_space(ready.job, ready.built.model, session.folder, resumes) if session.world.is_main else []
    with session.together() as found:
        found += findings


def _begin(session: Session, ready: Ready, start: Start, saver: Saver) -> Loop:
    job, group, folder, checkpoint = ready.job, session.group, session.folder, start.checkpoint
    group.pulse.enter(TRAINING)
    weights = checkpoint.tensors("weights") if checkpoint else {}
    engine = training_engine(session, ready, lambda: group.share(weights, ready.hardware.device))
    best = restore(job, engine, start.state, checkpoint) if start.state else Best()
    is_own = checkpoint is not None and checkpoint.path.resolve().parent == folder.checkpoints.resolve()
    if checkpoint is not None:
        session.summarise([("resume", f"after step {start.step:,}, from {checkpoint.path}")])
        session.tell([] if is_own else folder.claim(session.config))
        session.tell(folder.continue_from(session.config, start.step, _log_beside(checkpoint.path)))
    claim_folder(session, ready.prepared)
    saver.step = start.step if group.exchange(is_own)[0] else None
    observer: Observer = Silence()
    if session.world.is_main:
        display = ProgressDisplay(session.terminal, job.plan.steps)
        session.on_conclusion.callback(display.close)
        trackers = Trackers(folder.path, flattened(session.config), start.step, session.tell)
        session.on_conclusion.callback(lambda: trackers.close(session.finished_record is not None))
        observer = Journal(session, job, display, trackers, best)
    session.has_stepped = True
    deadline = session.started + (job.config.train.max_seconds or math.inf)
    return Loop(job, engine, observer, saver, best, session.stop, deadline)


def _log_beside(checkpoint: Path) -> Path:
    return checkpoint.resolve().parent.parent / "metrics.jsonl"


def _finish(session: Session, ready: Ready, loop: Loop, last: int) -> None:
    job, best, exported = ready.job, loop.best, last
    unscored, keeps_best = last == job.plan.steps, job.config.eval.keep_best
    if not unscored:
        session.say(f"stopping early: no better {job.config.eval.metric} in {counted(best.stale, 'validation')}")
    if keeps_best and unscored:
        loop.validate(last)
    if keeps_best and best.step is not None and best.step != last:
        session.say(f"keeping the weights of step {best.step}:  {format_metrics(best.metrics)}")
        loop.engine.close()
        del loop.engine
        release_memory()
        loop.engine = ready.new_engine(session.group.share(best.weights, ready.hardware.device))
        exported, session.report.metrics["validation"] = best.step, best.metrics
    # Before the last scores, so that nothing that goes wrong in them can cost the model.
    session.group.pulse.enter("the export")
    save_model(session, job, loop.engine, "model")
    session.report.steps = {"planned": job.plan.steps, "done": last, "exported": exported}
    session.report.steps |= {"skipped": len(job.skipped)} if job.skipped else {}
    if unscored and not keeps_best:
        loop.validate(last)
    if "test" in job.splits:
        loop.score(exported, "test")
    loop.engine.close()
    session.outcome = f"model: {session.folder.path / 'model'}"
