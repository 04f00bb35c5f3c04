"""The tasks, and confirming that the one of a run suits its model and its settings."""

from safetrain.config.schema import Config
from safetrain.data.source import Source
from safetrain.findings import refusal, usage_error
from safetrain.findings.text import listed
from safetrain.models.spec import ModelSpec
from safetrain.tasks.audio_classification import AudioClassification
from safetrain.tasks.causal_lm import CausalLM
from safetrain.tasks.classification import Classification
from safetrain.tasks.core.base import Purpose, Task
from safetrain.tasks.core.inference import infer_task
from safetrain.tasks.image_classification import ImageClassification
from safetrain.tasks.masked_lm import MaskedLM
from safetrain.tasks.multilabel import Multilabel
from safetrain.tasks.question_answering import QuestionAnswering
from safetrain.tasks.regression import Regression
from safetrain.tasks.seq2seq import Seq2Seq
from safetrain.tasks.token_classification import TokenClassification

TASKS: dict[str, type[Task]] = {
    task.name: task
    for task in (
        *(Classification, Multilabel, Regression, TokenClassification, QuestionAnswering),
        *(MaskedLM, CausalLM, Seq2Seq, ImageClassification, AudioClassification),
    )
}


def choose_task(config: Config, spec: ModelSpec, source: Source, purpose: Purpose = "train") -> Task:
    given = set(config.data.model_dump(exclude_defaults=True)) & {key for t in TASKS.values() for key in t.own_settings}
    able = [name for name, task in TASKS.items() if spec.supports(task.head)]
    name: str = config.task
    if name == "auto":
        implied = [each for each in able if given <= TASKS[each].own_settings]
        name = implied[0] if len(implied) == 1 else infer_task(config.data, spec, source, implied or able)
    kind = TASKS[name]
    if name not in able:
        fix = "choose a model that has one" + (f"; this one does {listed(able, 10)}" if able else "")
        raise refusal("task-mismatch", f"a {spec.config.model_type} model has no head for {name}", fix)
    if foreign := sorted(given - kind.own_settings):
        other = next(each for each in [*able, *TASKS] if foreign[0] in TASKS[each].own_settings)
        raise usage_error(f"data.{foreign[0]} means nothing to {name}", f"remove it, or set task={other}")
    if config.train.class_weights != "none" and not issubclass(kind, Classification):
        raise usage_error(f"train.class_weights means nothing to {name}", "remove it")
    if config.eval.metric not in kind.metric_names:
        raise usage_error(f"{name} has no metric {config.eval.metric}", f"choose from {listed(kind.metric_names)}")
    return kind(config, spec, source, purpose)
