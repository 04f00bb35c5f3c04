"""Settings and columns that the user has given, and that the run would not use."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from safetrain.commands.preflight.members import Member
from safetrain.config.keys import flattened, keys
from safetrain.config.overrides import exists
from safetrain.config.schema import TASK_SECTIONS, Config
from safetrain.config.sources import SOURCE_KEYS, entries, sources_of
from safetrain.data.columns import holds_sentences, using_both
from safetrain.data.locating.locate import Location
from safetrain.data.rows import Rows
from safetrain.findings import Finding
from safetrain.findings.commands import override
from safetrain.findings.text import listed
from safetrain.tasks.causal_lm import CausalLM
from safetrain.tasks.classification import Classification
from safetrain.tasks.core.base import BaseTask
from safetrain.tasks.custom import Task
from safetrain.tasks.image_text_to_text import ImageTextToText
from safetrain.tasks.masked_lm import MaskedLM
from safetrain.tasks.multilabel import Multilabel
from safetrain.tasks.seq2seq import Seq2Seq
from safetrain.tasks.token_classification import TokenClassification

# Some keys, whether this run leaves them unused, and the reason.
Case = tuple[str, object, str]

# What `eval` and `predict` use of the sections that are about training.
_USED_WITHOUT_TRAINING = (
    *("train.batch_size", "train.micro_batch_tokens", "train.precision", "train.seed", "train.deterministic"),
    *("train.fast_paths", "train.compile", "eval.metric", "eval.max_rows"),
    *("eval.generate", "eval.answer_pattern", "eval.metrics"),
)
_ABOUT_TRAINING = ("train", "optimizer", "adapter", "checkpoint", "eval", "export", "resume", "trackers", "callbacks")
_ABOUT_THE_MODEL = ("eval", "checkpoint", "export", "resume", "trackers", "callbacks")
_SAMPLING = tuple(f"generate.{name}" for name in ("do_sample", "temperature", "top_p", "top_k", "repetition_penalty"))
_ALL_ARE_TRANSLATED = "seq2seq writes an answer for every scored row, and eval.max_rows limits those"
_ROWS_COMPARED = 8


def unused_settings(config: Config, typed: Collection[str], members: Sequence[Member], command: str) -> list[Finding]:
    """`config` is as the user gave it, and `typed` are the keys on the command line.

    A config file often serves several commands, so a key that only another command uses counts only if it was typed.
    """
    purpose = members[0].task.purpose
    given = [key for key, value in flattened(config).items() if value != keys()[key].default]
    sources = [config.model_copy(update={"data": data}) for data in sources_of(config.data)]
    unused = [_unused_by(member, own) for member, own in zip(members, sources, strict=True)]
    reasons = {key: why for key, why in unused[0].items() if key in given and all(key in each for each in unused)}
    if purpose != "train":
        reasons = {key: why for key, why in reasons.items() if key in typed}
    for number, entry in enumerate(entries(config.data) if purpose == "train" else ()):
        stated = [key for key in SOURCE_KEYS if entry.get(key) not in (None, keys()[f"data.{key}"].default)]
        own = {key: unused[number].get(f"data.{key}") for key in stated}
        reasons |= {f"data.{number}.{key}": why for key, why in own.items() if why}
    reasons |= {key: why for key in given if key in typed and (why := _of_command(key, purpose, command))}
    return [
        Finding("unused-setting", "warning", f"{key} has no effect: {why}", "remove it") for key, why in reasons.items()
    ]


def _unused_by(member: Member, config: Config) -> dict[str, str]:
    """Returns the keys that this source leaves unused, each with the reason."""
    splits = member.splits
    cases = [
        *_of_files(config, splits, member.locations),
        *_of_task(config, member.task, splits),
        *_of_run(config, splits),
    ]
    reasons: dict[str, str] = {}
    for names, is_unused, why in cases:
        reasons = {key: why for key in names.split() if is_unused} | reasons
    return reasons


def _of_files(config: Config, splits: Mapping[str, Rows], places: Mapping[str, Location]) -> Iterator[Case]:
    kinds = {rows.source.kind for rows in splits.values()}
    is_held_out = "train" in places and "validation" not in places
    yield "data.sheet", "xlsx" not in kinds, "no file is a spreadsheet"
    yield "data.delimiter", not kinds & {"csv", "label_first", "label_last"}, "no file is CSV or TSV"
    yield "data.quote", "csv" not in kinds, "no file is CSV or TSV"
    yield "data.header data.skip_lines", not kinds & {"csv", "xlsx"}, "no file is CSV, TSV or a spreadsheet"
    yield "data.encoding", kinds <= {None, "xlsx"}, "no file is a text file"
    yield "data.validation_target_file data.validation_label_file", is_held_out, "there is no validation file"
    yield "data.validation_fraction data.group", not is_held_out, "no rows are held out"
    yield "data.split_seed", not is_held_out and not config.eval.max_rows, "no rows are held out"
    path = config.data.first_path
    is_table = exists(path) and Path(path).expanduser().is_file() and "json" not in kinds
    yield "data.subset", is_table, "the data is a single table"
    yield "data.revision", not any(place.commit for place in places.values()), "the data is no hub data set"


def _of_task(config: Config, task: BaseTask, splits: Mapping[str, Rows]) -> Iterator[Case]:
    first = next(iter(splits.values()))
    for section in TASK_SECTIONS:
        own = " ".join(key for key in keys() if key.startswith(f"{section}."))
        yield own, task.name != section, f"the task is {task.name}"
    loss = task.options.preference.loss
    yield "preference.gamma", loss != "simpo", f"the loss is {loss}"
    yield "preference.undesirable_weight", loss != "kto", f"the loss is {loss}"
    yield "preference.reference", loss in ("orpo", "simpo"), f"{loss} has no reference model"
    yield "model.processor", not isinstance(task, ImageTextToText), f"the task is {task.name}"
    yield "model.revision", exists(config.model.name), "the model is a folder"
    yield "model.chat_template", "system" not in task.own_settings, f"{task.name} has no chats"
    yield "generate.max_new_tokens generate.num_beams", not task.generates, f"{task.name} generates no text"
    yield " ".join(_SAMPLING), not task.generates, f"{task.name} generates no text"
    is_greedy = config.generate.do_sample is False
    yield "generate.temperature generate.top_p generate.top_k", is_greedy, "generate.do_sample is false"
    no_answers = "" if isinstance(task, Seq2Seq) else f"{task.name} has no generated answers to score"
    no_answers = task.why_no_answers if isinstance(task, CausalLM) else no_answers
    yield "eval.generate", no_answers and config.eval.generate is not False, no_answers
    yield "eval.generate", isinstance(task, Seq2Seq) and type(config.eval.generate) is int, _ALL_ARE_TRANSLATED
    yield "eval.answer_pattern", no_answers or config.eval.generate is False, no_answers or "eval.generate is false"
    has_classes = isinstance(task, Classification | Multilabel | TokenClassification)
    yield "predict.probabilities", not has_classes, f"{task.name} has no classes"
    yield "data.max_length", not task.head.reads_text, f"{task.name} reads no text"
    yield "model.tokenizer", not task.head.reads_text and task.spec.tokenizer is None, f"{task.name} reads no text"
    yield "data.overlong", task.name == "image_classification", "images are resized, and not cut"
    as_they_are = "tokenised rows are used as they are"
    yield "data.max_length data.max_target_length data.overlong data.stride", task.tokenised, as_they_are
    yield "data.prefix data.separator data.system data.train_on data.text_pair", task.tokenised, as_they_are
    yield "data.source_lang data.target_lang", task.tokenised, as_they_are
    yield "data.text", isinstance(task, Task), "a task of your own names its columns itself"
    if task.is_running_text(first.source):
        yield "data.split_seed", not config.eval.max_rows, "the end of running text is held out"
    if isinstance(task, MaskedLM):
        yield "data.mask_probability", not task.masks_rows, "the rows or the collator do the masking"
    if isinstance(task, CausalLM):
        yield "data.prefix data.separator", task.is_chat, "the rows are chats; data.system gives them a system message"
        yield "data.prefix data.separator", task.options.data.block_size, "the texts are joined into blocks"
        yield "data.system data.train_on", task.is_text and task.labelled, "the rows are plain text"
        yield "data.system", not task.is_chat, "the rows are not put through a chat template"


def _of_run(config: Config, splits: Mapping[str, Rows]) -> Iterator[Case]:
    checks = config.checks
    yield "train.epochs", config.train.max_steps, "train.max_steps sets the length of the run"
    yield "checkpoint.every", not config.checkpoint.keep, "checkpoint.keep is 0"
    yield "checks.max_bad_fraction", checks.bad_rows == "stop", "checks.bad_rows is stop"
    yield "checks.max_skipped_steps", checks.non_finite == "stop", "checks.non_finite is stop"
    yield "eval.every eval.max_rows", "train" in splits and "validation" not in splits, "there is no validation split"


def _of_command(key: str, purpose: str, command: str) -> str:
    if key in ("plan.gpus", "plan.nodes"):
        return "" if command == "plan" else "only `safetrain plan` plans for another machine; nproc sets a run's ranks"
    section = key.partition(".")[0]
    if section == "audit":
        return "" if command == "audit" else "only `safetrain audit` has folds"
    if command == "audit" and (section in _ABOUT_THE_MODEL or key == "data.validation_fraction"):
        return "audit holds each row out once, and keeps no model"
    if key in _SAMPLING:
        return "" if purpose == "predict" else "only predict samples, and scores come from greedy or beam search"
    if section == "predict":
        return "" if purpose == "predict" else "only predict writes predictions"
    is_about_training = section in _ABOUT_TRAINING or key in ("data.weight", "data.weights")
    return (
        f"{purpose} does not train"
        if purpose != "train" and is_about_training and key not in _USED_WITHOUT_TRAINING
        else ""
    )


def unused_sentences(config: Config, task: BaseTask, rows: Rows) -> list[Finding]:
    """Where the user has not picked the text by name, another column of sentences may have been meant too."""
    given = config.data.text
    is_named = any(not name.isdecimal() for name in ([given] if isinstance(given, str) else given or ()))
    if is_named or task.tokenised or isinstance(task, Task) or not task.head.reads_text:
        return []
    source = rows.source
    used = [column for role in rows.roles.values() for column in role.columns if column in source.columns]
    seen = " ".join(repr(source.sample(column)[:_ROWS_COMPARED]) for column in used)
    left = [
        column
        for column in source.columns
        if column not in used
        and holds_sentences(source, column)
        # A prompt often stands beside the chat that holds it.
        and not all(repr(cell)[1:-1] in seen for cell in source.sample(column)[:_ROWS_COMPARED])
    ]
    text = task.options.data.text
    if not left or text is None:
        return []
    takes_pair = "text_pair" in task.own_settings and task.options.data.text_pair is None
    if isinstance(text, str):
        both = using_both(text, left[0], takes_pair)
    else:
        both = f"{override('data.text', [*text, left[0]])} to join them"
    message = f"the model never sees the sentences in the column{'s' * (len(left) > 1)} {listed(left)} of {source.file}"
    return [Finding("unused-column", "warning", message, f"{both}, or checks.allow=unused-column")]
