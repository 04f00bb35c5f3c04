"""What was decided, in a few lines before step 1."""

from collections.abc import Iterator, Mapping

from safetrain.commands.preflight.members import Member
from safetrain.commands.preflight.preparation import Prepared
from safetrain.config.record import changed_settings
from safetrain.config.schema import Config
from safetrain.findings.commands import override
from safetrain.findings.text import counted, listed, shown_url
from safetrain.models.weights import LoadedModel
from safetrain.strategies.hardware import Hardware
from safetrain.tasks.causal_lm import CausalLM
from safetrain.training.generation import generates, generates_in_each_validation, most_answers
from safetrain.training.job import Job

Lines = Iterator[tuple[str, str]]


def describe_data(prepared: Prepared) -> Lines:
    task = prepared.task
    yield "task", task.name + (", from tokenised rows" if task.tokenised else "")
    for member in prepared.members:
        if member.name:
            yield "source", member.name
        yield from _describe_source(member)
    if task.labels:
        yield "labels", f"{len(task.labels):,}: {listed(task.labels, 6)}"
    if task.head.reads_text:
        yield "limits", "; ".join(_limits(prepared))


def _describe_source(member: Member) -> Lines:
    train = next(iter(member.splits.values()))
    for split, rows in member.splits.items():
        held_out = rows is not train and rows.source is train.source
        origin = "held out of the training file" if held_out else f"of {rows.source.file} ({rows.source.form})"
        records = len(member.records[split])
        encoded = f", as {len(rows):,} encoded" if len(rows) != records else ""
        yield split, f"{counted(records, 'row')} {origin}{encoded}"
    roles = [name for name, role in train.roles.items() if role.kind != "absent"]
    named = ((name, train.user_column(name)) for name in roles)
    yield "columns", ", ".join(name if name == column else f"{name} = {column}" for name, column in named)


def _limits(prepared: Prepared) -> Iterator[str]:
    task = prepared.task
    limits = prepared.limits
    sides = [("tokens", task.sequences(prepared.main), limits.max_length, task.budget.source)]
    if task.has_decoder_labels and task.labelled:
        sides.append(("target tokens", ["labels"], limits.max_target_length, task.budget.target))
    for what, columns, limit, budget in sides:
        longest = max(int(rows.lengths(column).max()) for rows in prepared.splits.values() for column in columns)
        parts = [f"longest row {longest:,}"] + ([f"budget {budget:,}"] if budget and not task.tokenised else [])
        yield f"{f'{limit:,} {what}' if limit else f'any number of {what}'} ({', '.join(parts)})"
    words = limits.values.get("input_ids")
    if words:
        yield f"{words.limit:,} token ids"


def describe_training(job: Job, built: LoadedModel, hardware: Hardware) -> Lines:
    config = job.config
    parameters = list(built.model.parameters())
    trains = job.task.purpose == "train"
    total = sum(p.numel() for p in parameters)
    trained = sum(p.numel() for p in parameters if p.requires_grad)
    facts = [f"{format_count(total)} parameters"] + (
        [f"{format_count(trained)} trained"] if trained < total and trains else []
    )
    new = dict.fromkeys(name.rpartition(".")[0] or name for name in built.new_weights)
    facts += ["random weights"] if not config.model.pretrained else [f"new: {listed(new, 3)}"] if new else []
    yield "model", f"{config.model.name} ({built.architecture}; {'; '.join(facts)})"
    ranks = hardware.world.size
    name = config.strategy.name
    spread = counted(len(hardware.replicas), "device") if name == "dp" else counted(ranks, "rank")
    layout = "one process" if ranks == 1 and name == "ddp" else f"{name}, {spread}"
    yield (
        "strategy",
        f"{layout} on {hardware.device.type}, {hardware.precision}"
        + (", offloaded" if config.strategy.offload else ""),
    )
    if trains:
        yield "steps", describe_steps(job)
    if trains and job.splits["train"].members:
        yield "mixture", "; ".join(_shares(job))
    if trains and len(job.splits) > 1 and generates(job):
        yield "answers", _answers(job)


def _answers(job: Job) -> str:
    most = most_answers(job)
    count = "one for every scored prompt" if most is None else f"at most {most:,}"
    when = "in each validation" if generates_in_each_validation(job) else "at the end"
    tasks = [task for task, _ in job.records["train"] if isinstance(task, CausalLM) and not task.why_no_answers]
    longest = max(int(task.options.generate.max_new_tokens) for task in tasks)
    return f"{count}, of up to {longest:,} tokens, {when}; eval.generate=false for none"


def overview(job: Job, given: Config, lines: Mapping[str, str]) -> dict[str, str]:
    """What a report opens with. `given` is the config as the user gave it, and `lines` are those of the summary."""
    files = dict.fromkeys(shown_url(rows.source.file) for rows in job.splits.values())
    settings = " ".join(override(key, value) for key, value in changed_settings(given).items())
    found = {"Model": lines["model"], "Data": ", ".join(files), "Steps": lines.get("steps", ""), "Settings": settings}
    return {name: text for name, text in found.items() if text}


def _shares(job: Job) -> Iterator[str]:
    members = job.splits["train"].members
    weights = job.config.data.weights or [len(rows) for rows in members.values()]
    for (name, rows), weight in zip(members.items(), weights, strict=True):
        share = weight / sum(weights)
        passes = share * job.plan.slots(job.plan.steps) / len(rows)
        yield f"{name} {share:.1%} ({passes:,.{3 if passes < 1 else 1}f} passes over its rows)"


def describe_steps(job: Job) -> str:
    config = job.config
    plan = job.plan
    epochs = f"{plan.steps / plan.steps_per_epoch:,.2f}".rstrip("0").rstrip(".")
    length = f"{plan.steps:,}, with {counted(plan.batch_size, 'row')} each ({epochs} epoch{'s' * (epochs != '1')})"
    optimizer = config.optimizer.get("_target_", config.train.optimizer)
    return f"{length}; {optimizer}, lr {config.train.lr:g}, {config.train.schedule}"


def format_count(count: int) -> str:
    if count >= 1e9:
        return f"{count / 1e9:,.1f}B"
    return f"{count / 1e6:,.1f}M" if count >= 1e6 else f"{count:,}"
