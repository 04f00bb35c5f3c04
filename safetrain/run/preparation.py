"""From a config to checked rows. No weights are loaded and no device is touched."""

from collections.abc import Mapping
from dataclasses import dataclass

from safetrain.checks.bad_rows import count_rows, judge, left_out
from safetrain.checks.cures import diagnose, tokenizer_against_table
from safetrain.checks.rules import FitsBudget, Rule, rules_for
from safetrain.checks.scan import no_targets, scan
from safetrain.config.schema import Config
from safetrain.data.cache import Cache
from safetrain.data.columns import Role, find_column
from safetrain.data.faults import Fault, without
from safetrain.data.formats import open_source
from safetrain.data.holdout import hold_out
from safetrain.data.load import load
from safetrain.data.locate import Location
from safetrain.data.rows import Rows
from safetrain.data.source import Source
from safetrain.findings import Finding, Report, SafetrainError
from safetrain.findings.text import describe_error
from safetrain.models.hub import fetching
from safetrain.models.limits import Bound, Limits
from safetrain.models.probe import CannotProbeError, find_limits, stated_limits
from safetrain.models.spec import ModelSpec
from safetrain.models.special_tokens import settle_pad
from safetrain.models.twin import Twin
from safetrain.tasks.base import Task
from safetrain.tasks.choose import choose_task
from safetrain.tasks.tokenised import unused_columns


@dataclass(frozen=True)
class Prepared:
    """`twin` is None for a model that does not run without its weights. `left_out` are rows that no split has."""

    task: Task
    splits: Mapping[str, Rows]
    limits: Limits
    twin: Twin | None
    left_out: list[Fault]


def prepare_rows(config: Config, locations: Mapping[str, Location], report: Report, found: list[Finding]) -> Prepared:
    """Checking goes on past an error wherever it can, so that `found` gets every finding at once."""
    sources = {split: open_source(location, config.data) for split, location in locations.items()}
    spec = ModelSpec.load(config.model)
    task = choose_task(config, spec, sources["train"])
    report.task = task.name
    cache = Cache(config.data.cache_dir)

    splits, faults = _read(task, sources, cache, found)
    _require_rows(splits, faults, config, found)
    settle_pad(spec)
    found += task.configure(splits)
    found += spec.notes
    report.labels = task.labels

    twin, limits, probed = _probe(task, splits, report, found)
    found += task.fit_budget(limits)
    encoded = {split: task.encode(rows, cache) for split, rows in splits.items()}
    splits = {split: rows for split, (rows, _) in encoded.items()}
    scanned = scan(
        splits, lambda rows: _rules(task, rows, limits), lambda rule, n: diagnose(rule, n, task, twin, limits)
    )
    for split, (rows, own) in encoded.items():
        faults += [*own, *scanned[split]]
        splits[split] = without(rows, [*own, *scanned[split]])

    found += _account(splits, faults, config, report)
    found += tokenizer_against_table(task, limits, found)
    if not any(finding.severity == "error" for finding in found):
        _require_rows(splits, [], config, found)
        found += [finding for rows in splits.values() for finding in no_targets(rows)]
        task.begin(splits["train"], limits)
    return Prepared(task, splits, limits, twin if probed else None, left_out(faults))


def _read(
    task: Task, sources: Mapping[str, Source], cache: Cache, found: list[Finding]
) -> tuple[dict[str, Rows], list[Fault]]:
    data = task.config.data
    holds_out = "validation" not in sources
    splits: dict[str, Rows] = {}
    faults: list[Fault] = []
    for split, source in sources.items():
        roles = task.roles(source)
        if task.tokenised and split == "train":
            found += unused_columns(source, roles, task.input_names)
        if split == "train" and holds_out and data.group is not None:
            roles["group"] = Role((find_column(source, "data.group", data.group),), "class")
        rows, malformed = load(split, source, roles, cache)
        rows = without(rows, malformed)
        unwanted = task.sift(rows)
        faults += [*malformed, *unwanted]
        rows = without(rows, unwanted)
        splits |= hold_out(rows, data) if split == "train" and holds_out else {split: rows}
    return splits, faults


def _require_rows(splits: dict[str, Rows], faults: list[Fault], config: Config, found: list[Finding]) -> None:
    """Stop without training rows. Another split that has lost all of its rows is only not scored."""
    for split, rows in list(splits.items()):
        if len(rows):
            continue
        message = f"no row of {rows.source.file} is left for the {split} split"
        if split == "train":
            reasons = judge(faults, rows, count_rows(faults), config.checks)
            raise SafetrainError.of(*reasons, Finding("empty-data", "error", message, "see why its rows were left out"))
        found.append(Finding("empty-data", "warning", f"{message}, so it is not scored"))
        del splits[split]


def _probe(task: Task, splits: Mapping[str, Rows], report: Report, found: list[Finding]) -> tuple[Twin, Limits, bool]:
    spec = task.spec
    with fetching(spec.settings.name, "model.config"):
        twin = Twin(spec.config, task.head, spec.settings.trust_remote_code)
    spec.fixed = twin.fixed
    inputs = [name for rows in splits.values() for name in task.input_columns(rows)]
    inputs += [name for name in task.input_names if name == "token_type_ids"]
    try:
        limits, probed = find_limits(twin, inputs, spec.context_length), True
    except CannotProbeError as error:
        limits, probed = stated_limits(twin, spec.context_length), False
        reason = describe_error(error.__cause__ or error)
        report.checks_not_run["probe of the model's limits"] = reason
        message = "the model does not run without its weights, so the sizes in its config stand in for its limits"
        found.append(Finding("limits-unknown", "warning", message, why=reason))
    report.limits = {
        "max_length": limits.max_length,
        "max_target_length": limits.max_target_length,
        "context_length": limits.context_length,
    }
    return twin, limits, probed


def _rules(task: Task, rows: Rows, limits: Limits) -> list[Rule]:
    columns = [*task.input_columns(rows), *(name for name in rows.columns if name == "special_tokens_mask")]
    rules = rules_for(columns, limits, task.head.labels_per_token, task.has_targets)
    data = task.config.data
    for column, key, asked, limit in (
        ("input_ids", "data.max_length", data.max_length, limits.max_length),
        ("labels", "data.max_target_length", data.max_target_length, limits.max_target_length),
    ):
        if task.tokenised and asked != "auto" and (limit is None or asked < limit):
            rules.append(FitsBudget(column, Bound(asked), key))
    return rules


def _account(splits: Mapping[str, Rows], faults: list[Fault], config: Config, report: Report) -> list[Finding]:
    """Count each split's rows in the report, and turn the faults into findings."""
    gone = left_out(faults)
    total = count_rows(gone) + sum(map(len, splits.values()))
    findings = judge(faults, splits["train"], total, config.checks)
    refused = any(finding.severity == "error" for finding in findings)
    for split, rows in splits.items():
        own = [fault for fault in gone if fault.rows.split == split]
        # Bad rows are skipped only if the run goes ahead without them.
        skipped = count_rows([fault for fault in own if fault.drops or not refused])
        report.splits[split] = {"rows": len(rows) + count_rows(own) - skipped, "skipped": skipped}
    return findings
