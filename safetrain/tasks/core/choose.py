"""The tasks, and confirming that the one of a run suits its model and its settings."""

from safetrain.config.schema import Config
from safetrain.data.columns import is_tokenised
from safetrain.data.source import Source
from safetrain.findings import refusal, usage_error
from safetrain.findings.text import listed
from safetrain.models.custom_code import import_subclass
from safetrain.models.spec import ModelSpec
from safetrain.tasks.audio_classification import AudioClassification
from safetrain.tasks.causal_lm import CausalLM
from safetrain.tasks.classification import Classification
from safetrain.tasks.core.base import BaseTask, Purpose
from safetrain.tasks.core.inference import infer_task
from safetrain.tasks.core.options import TaskOptions
from safetrain.tasks.custom import Task
from safetrain.tasks.embedding import Embedding
from safetrain.tasks.image_classification import ImageClassification
from safetrain.tasks.image_text_to_text import ImageTextToText
from safetrain.tasks.masked_lm import MaskedLM
from safetrain.tasks.multilabel import Multilabel
from safetrain.tasks.preference import Preference
from safetrain.tasks.question_answering import QuestionAnswering
from safetrain.tasks.regression import Regression
from safetrain.tasks.reranking import Reranking
from safetrain.tasks.reward import Reward
from safetrain.tasks.seq2seq import Seq2Seq
from safetrain.tasks.speech_to_text import SpeechToText
from safetrain.tasks.token_classification import TokenClassification

# `infer_task` chooses between these. Each of the others knows its own columns.
GENERAL_TASKS: tuple[type[BaseTask], ...] = (
    *(Classification, Multilabel, Regression, TokenClassification, QuestionAnswering),
    *(MaskedLM, CausalLM, Seq2Seq, ImageClassification, AudioClassification),
)
# In the order in which they are asked.
_SPECIAL_TASKS: tuple[type[BaseTask], ...] = (Reward, Preference, Reranking, Embedding, SpeechToText, ImageTextToText)
TASKS = {task.name: task for task in (*GENERAL_TASKS, *_SPECIAL_TASKS)}


def task_settings(config: Config) -> set[str]:
    """The keys under `data.` that are set, and that not every task takes."""
    return set(config.data.model_dump(exclude_defaults=True)) & {key for t in TASKS.values() for key in t.own_settings}


def _tasks_of(spec: ModelSpec) -> list[str]:
    return [task.name for task in GENERAL_TASKS if spec.supports(task.head)]


def suggested_task(config: Config, spec: ModelSpec, source: Source) -> str | None:
    if is_tokenised(source) and config.data.text is None:
        return None
    allowed = (task for task in _SPECIAL_TASKS if task_settings(config) <= task.own_settings)
    return next((task.name for task in allowed if task.is_suggested(config.data, spec, source)), None)


def task_name(config: Config, spec: ModelSpec, source: Source) -> str:
    if config.task != "auto":
        return config.task
    suggested = suggested_task(config, spec, source)
    if suggested:
        return suggested
    able = _tasks_of(spec)
    implied = [each for each in able if task_settings(config) <= TASKS[each].own_settings]
    return implied[0] if len(implied) == 1 else infer_task(config.data, spec, source, implied or able)


def choose_task(config: Config, spec: ModelSpec, source: Source, purpose: Purpose = "train") -> BaseTask:
    given = task_settings(config)
    able = _tasks_of(spec)
    name = task_name(config, spec, source)
    kind = task_class(name).for_run(spec, purpose)
    if not spec.supports(kind.head):
        fix = "choose a model that has one" + (f"; this one does {listed(able, 10)}" if able else "")
        raise refusal("task-mismatch", f"a {spec.config.model_type} model has no head for {name}", fix)
    foreign = sorted(given - kind.own_settings)
    if foreign:
        other = next(each for each in [*able, *TASKS] if foreign[0] in TASKS[each].own_settings)
        raise usage_error(f"data.{foreign[0]} means nothing to {name}", f"remove it, or set task={other}")
    if config.train.class_weights != "none" and not issubclass(kind, Classification):
        raise usage_error(f"train.class_weights means nothing to {name}", "remove it")
    if is_tokenised(source) and config.data.text is None and TASKS.get(name) in _SPECIAL_TASKS:
        raise usage_error(f"{name} reads no tokenised rows", "remove the column input_ids, or set data.text")
    task = kind(TaskOptions.of(config), spec, source, purpose)
    names = [metric.name for metric in task.known_metrics]
    # Only a call can tell the names that a user's function returns.
    if config.eval.metric not in names and not any("." in each for each in config.eval.metrics):
        raise usage_error(f"{name} has no metric {config.eval.metric}", f"choose from {listed(names, 20)}")
    _check_settings(task, name, config)
    return task


def task_class(name: str) -> type[BaseTask]:
    if name in TASKS:
        return TASKS[name]
    kind = import_subclass("task", name, Task)  # type: ignore[type-abstract]
    missing = [
        *(each for each in ("auto_class", "columns") if not hasattr(kind, each)),
        *sorted(kind.__abstractmethods__),
    ]
    if missing:
        raise usage_error(f"{name} has no {missing[0]}", "see examples/custom_task.py")
    kind.name = name
    return kind


def _check_settings(task: BaseTask, name: str, config: Config) -> None:
    if "train.label_smoothing" in task.loss_settings and (
        task.head.targets in ("scores", "span", "transcript") or not task.uses_models_loss
    ):
        raise usage_error(f"train.label_smoothing means nothing to {name}", "remove it")
    if "data.weight" in task.loss_settings and not task.takes_row_weights:
        raise usage_error(f"{name} cannot weigh its rows", "remove data.weight")
    joins_rows = "block_size" in task.own_settings and not task.tokenised and task.options.data.block_size != 0
    if joins_rows and "data.weight" in task.loss_settings:
        raise usage_error("data.weight weighs rows, and these are joined into blocks", "data.block_size=0")
    if config.collator and (not task.uses_models_loss or isinstance(task, SpeechToText | ImageTextToText)):
        raise usage_error(f"{name} pads its own rows", "remove collator")
    if task.has_first_pass and task.has_dropout and config.strategy.name == "dp":
        raise usage_error(f"{name} has a first pass, whose dropout strategy=dp could not repeat", "strategy=ddp")
    if isinstance(task, ImageTextToText) and config.strategy.name == "dp":
        raise usage_error("strategy=dp cannot divide a batch's images between its GPUs", "strategy=ddp")
