"""From a config to checked rows. No weights are loaded and no device is touched."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np
import torch

from safetrain.checks.bad_rows import apply_bad_row_policy, count_rows, left_out
from safetrain.checks.fixes import COMMAND
from safetrain.checks.rules.leaks import leaks_between
from safetrain.checks.scan import Scan
from safetrain.checks.sources.encoded import EncodedRows, fixes_for_command
from safetrain.commands.preflight.members import (
    Member,
    joined,
    joined_records,
    read_members,
    require_same_inputs,
    settled_config,
)
from safetrain.commands.preflight.unused import unused_sentences
from safetrain.commands.reporting.progress import PreparationProgress
from safetrain.commands.reporting.samples import label_counts, length_histograms
from safetrain.config.schema import ChecksConfig, Config
from safetrain.data.cache import Cache
from safetrain.data.caching.workers import usual_workers
from safetrain.data.locating.locate import Location
from safetrain.data.rows import Rows
from safetrain.data.violations import Violation, without
from safetrain.findings import Finding, Report, SafetrainError
from safetrain.findings.text import describe_error
from safetrain.models.hub import fetching
from safetrain.models.limits import Limits
from safetrain.models.probing.probe import CannotProbeError, find_limits, stated_limits
from safetrain.models.probing.prober import Prober
from safetrain.models.special_tokens import settle_pad
from safetrain.tasks.causal_lm import CausalLM
from safetrain.tasks.core.base import BaseTask, Purpose


@dataclass(frozen=True)
class Prepared:
    """The task and its checked rows.

    `prober` is None for a model that does not run without its weights. `left_out` are rows that no split has.

    `records` counts the user's rows in each split, which may have been joined or split into the encoded ones.
    """

    # With what the task has picked for `auto`.
    config: Config
    task: BaseTask
    splits: Mapping[str, Rows]
    records: Mapping[str, int]
    limits: Limits
    prober: Prober | None
    left_out: list[Violation]
    # The user's rows from which `main`, or its first source, was encoded.
    raw: Rows
    # The keys that were taken from the model's export.
    inherited: list[str]
    # Each source by itself; one, if the data is no mixture.
    members: Sequence[Member]

    @property
    def records_by_source(self) -> dict[str, list[tuple[BaseTask, Rows]]]:
        """For each split, its sources' tasks and the user's rows."""
        return {
            split: [(member.task, member.records[split]) for member in self.members if split in member.splits]
            for split in self.splits
        }

    @property
    def main(self) -> Rows:
        """The training rows, or the only rows."""
        return next(iter(self.splits.values()))


def prepare_rows(
    config: Config,
    locations: Mapping[str, Location],
    report: Report,
    found: list[Finding],
    purpose: Purpose = "train",
    say: Callable[[str], None] = lambda line: None,
) -> Prepared:
    """Checking goes on past an error wherever it can, so that `found` gets every finding at once."""
    progress = PreparationProgress(say)
    workers = config.data.workers
    cache = Cache(config.data.cache_dir, progress.advance, usual_workers() if workers == "auto" else workers)
    progress.begin("reading")
    members = read_members(config, locations, cache, found, purpose)
    task = members[0].task
    checks = members[0].config.checks
    main = next(iter(locations))
    report.task = task.name
    report.lower_is_better = task.objective.lower_is_better

    for member in members:
        with member.blamed(found):
            found += unused_sentences(member.config, member.task, member.loaded)
        _require_rows(member.records, member.violations, checks, found)
    records = joined_records(members, found)
    encoders = [task if task.shares_labels else member.task for member in members]
    _configure(members, encoders, records, found)
    report.labels = task.labels

    prober, limits, probed = _probe(task, records, report, found)
    found += _distinct(each.resolve_max_lengths(limits, prober) for each in dict.fromkeys(encoders))
    unfit = [_encode(member, encoder, progress, found) for member, encoder in zip(members, encoders, strict=True)]
    require_same_inputs(members)
    encoded = joined(members, [member.splits for member in members])
    report.lengths = length_histograms(task, encoded[main])
    report.label_counts = label_counts(task, encoded)
    fixes = fixes_for_command(task, prober, limits)
    scans = [Scan(fixes, tokenised_here=not task.tokenised) for _ in members]
    for member, encoder, scan, own in zip(members, encoders, scans, unfit, strict=True):
        for split, rows in member.splits.items():
            progress.begin(f"checking the {split} split")
            EncodedRows(encoder, rows, limits, bool(config.collator)).read_by(scan, progress.advance)
        _leave_out(member, [*own, *(_waived(violation, checks) for violation in scan.violations())])

    violations = [violation for member in members for violation in member.violations]
    found += _account(members, violations, checks, report)
    found += fixes.tokenizer_too_large(found)
    if not any(finding.severity == "error" for finding in found):
        for member, scan in zip(members, scans, strict=True):
            _require_rows(member.splits, [], checks, found)
            found += scan.findings(member.splits) if purpose != "predict" else []
        final = joined(members, [member.splits for member in members])[main]
        _begin(members, final, limits)
        found += task.check_rows(final) if purpose == "train" else []
    found += cache.findings
    progress.end()
    return Prepared(
        settled_config(config, members),
        task,
        joined(members, [member.splits for member in members]),
        {split: sum(len(member.records.get(split, ())) for member in members) for split in records},
        limits,
        prober if probed else None,
        left_out(violations),
        members[0].records[main],
        members[0].inherited,
        members,
    )


def _configure(
    members: Sequence[Member], encoders: Sequence[BaseTask], records: Mapping[str, Rows], found: list[Finding]
) -> None:
    """Fits the model's config to the records, and compares the splits."""
    task = members[0].task
    if task.head.reads_text:
        settle_pad(task.spec)
    if len(set(encoders)) == 1:
        found += task.configure(records)
    else:
        found += _distinct(member.task.configure(member.records) for member in members)
    found += task.spec.notes
    trained = records["train"].by_source if "train" in records else []
    for member in members:
        # Lines of running text repeat, as headings do, and are not scored one by one.
        if trained and not member.task.is_running_text(member.loaded.source):
            scored = {split: rows for split, rows in member.records.items() if split != "train"}
            found += [leak for split, rows in scored.items() for leak in leaks_between(split, rows, trained)]


def _begin(members: Sequence[Member], rows: Rows, limits: Limits) -> None:
    """Each source of a causal model has its own length of answers."""
    members[0].task.begin(rows, limits)
    for member in members[1:]:
        if isinstance(member.task, CausalLM):
            member.task.begin(member.splits[rows.split], limits)


def _distinct(findings: Iterable[list[Finding]]) -> list[Finding]:
    return list(dict.fromkeys(chain.from_iterable(findings)))


def _encode(member: Member, task: BaseTask, progress: PreparationProgress, found: list[Finding]) -> list[Violation]:
    violations = []
    for split, rows in member.records.items():
        progress.begin(f"encoding the {split} split", len(rows))
        with member.blamed(found):
            member.splits[split], own = task.encode(rows)
        violations += own
    return violations


def _leave_out(member: Member, violations: list[Violation]) -> None:
    """A record is lost once all the rows that it became are."""
    for split, rows in member.splits.items():
        own = [violation for violation in violations if violation.split == split]
        member.violations += own
        rest = member.splits[split] = without(rows, own)
        if rest is not rows:
            touched = np.unique(np.concatenate([violation.records for violation in left_out(own)]))
            lost = touched[rest.places.searchsorted(touched) == rest.places.searchsorted(touched, side="right")]
            records = member.records[split]
            member.records[split] = records.select(~records.of_records(lost))


def _require_rows(
    splits: dict[str, Rows], violations: list[Violation], checks: ChecksConfig, found: list[Finding]
) -> None:
    """Raises if the first split is empty. Any other empty split is dropped, with a warning."""
    for nth, (split, rows) in enumerate(list(splits.items())):
        if len(rows):
            continue
        message = f"no row of {rows.source.file} is left for the {split} split"
        if nth == 0:
            reasons = apply_bad_row_policy(violations, rows, count_rows(violations), checks)
            raise SafetrainError.of(*reasons, Finding("empty-data", "error", message, "see why its rows were left out"))
        found.append(Finding("empty-data", "warning", f"{message}, so it is not scored"))
        del splits[split]


def _probe(
    task: BaseTask, splits: Mapping[str, Rows], report: Report, found: list[Finding]
) -> tuple[Prober, Limits, bool]:
    spec = task.spec
    with fetching(spec.settings.name, "model.config"):
        prober = Prober.from_config(spec.config, task.head, partial(spec.construct, task.head))
    spec.fixed = prober.fixed | task.unread_weights(prober.copy.model)
    spec.has_dropout = task.has_dropout
    first = next(iter(splits.values()))
    for name in task.numbers.inputs or ():
        prober.extra_inputs[name] = torch.from_numpy(task.numbers.of(name, first, np.zeros(1, np.int64)))
    if not task.head.reads_text:
        return prober, task.media_limits(prober), False
    inputs = [name for rows in splits.values() for name in task.input_columns(rows)] if task.uses_models_loss else []
    inputs += [name for name in task.input_names if name == "token_type_ids"]
    try:
        limits = find_limits(prober, inputs, spec.context_length)
        probed = True
    except CannotProbeError as error:
        limits = stated_limits(prober, spec.context_length)
        probed = False
        reason = describe_error(error.__cause__ or error)
        report.checks_not_run["probe of the model's limits"] = reason
        message = "the model does not run without its weights, so the sizes in its config stand in for its limits"
        found.append(Finding("limits-unknown", "warning", message, why=reason))
    report.limits = {
        "max_length": limits.max_length,
        "max_target_length": limits.max_target_length,
        "context_length": limits.context_length,
    }
    return prober, limits, probed


def _waived(violation: Violation, checks: ChecksConfig) -> Violation:
    """The rows of a waived rule stay, and the waiver then makes a note of its finding."""
    if violation.cause.code not in checks.allow or violation.rule is None or violation.cause.setting == COMMAND.resize:
        return violation
    return replace(violation, cause=replace(violation.rule.cause(), severity="warning"))


def _account(
    members: Sequence[Member], violations: list[Violation], checks: ChecksConfig, report: Report
) -> list[Finding]:
    """Count each split's rows in the report, and turn the violations into findings."""
    records = joined(members, [member.records for member in members])
    splits = joined(members, [member.splits for member in members])
    gone = left_out(violations)
    total = count_rows(gone) + sum(map(len, records.values()))
    findings = apply_bad_row_policy(violations, next(iter(splits.values())), total, checks)
    refused = any(finding.severity == "error" for finding in findings)
    for split, rows in records.items():
        own = [violation for violation in gone if violation.split == split]
        # Bad rows are skipped only if the run goes ahead without them.
        skipped = count_rows([violation for violation in own if violation.drops or not refused])
        report.splits[split] = {"rows": len(rows) + count_rows(own) - skipped, "skipped": skipped}
        if len(splits[split]) != len(rows):
            report.splits[split]["examples"] = len(splits[split])
    return findings
