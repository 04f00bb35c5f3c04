"""Which task a run is."""

from safetrain.config.schema import Config, DataConfig
from safetrain.data.columns import is_tokenised, label_candidates, named_labels
from safetrain.data.source import Source
from safetrain.findings import refusal, usage_error
from safetrain.findings.text import listed, override
from safetrain.models.spec import ModelSpec
from safetrain.tasks.base import Task
from safetrain.tasks.classification import Classification
from safetrain.tasks.masked_lm import MaskedLM
from safetrain.tasks.seq2seq import Seq2Seq

TASKS: dict[str, type[Task]] = {task.name: task for task in (Classification, MaskedLM, Seq2Seq)}


def choose_task(config: Config, spec: ModelSpec, source: Source) -> Task:
    kind = TASKS[config.task] if config.task != "auto" else _infer(config.data, spec, source)
    if not spec.supports(kind.head):
        able = [name for name, task in TASKS.items() if spec.supports(task.head)]
        fix = "choose a model that has one" + (f"; this one does {listed(able)}" if able else "")
        raise refusal("task-mismatch", f"a {spec.config.model_type} model has no head for {kind.name}", fix)
    for other in TASKS.values():
        if foreign := sorted(_given(config.data) & other.own_settings - kind.own_settings):
            raise usage_error(f"data.{foreign[0]} means nothing to {kind.name}", f"remove it, or set task={other.name}")
    if config.eval.metric not in kind.metric_names:
        raise usage_error(f"{kind.name} has no metric {config.eval.metric}", f"choose from {listed(kind.metric_names)}")
    return kind(config, spec, source)


def _given(data: DataConfig) -> set[str]:
    return set(data.model_dump(exclude_defaults=True))


def _infer(data: DataConfig, spec: ModelSpec, source: Source) -> type[Task]:
    implied = [task for task in TASKS.values() if _given(data) & task.own_settings]
    if len(implied) == 1:
        return implied[0]
    sequence_task = Seq2Seq if spec.config.is_encoder_decoder else MaskedLM
    labels = named_labels(source)
    if is_tokenised(source) and data.text is None:
        one_each = any(not isinstance(cell, list) for column in labels for cell in source.sample(column)[:1])
        return Classification if one_each else sequence_task
    if spec.config.is_encoder_decoder:
        return Classification if [name for name in labels if name.lower() != "target"] else Seq2Seq
    if label_candidates(source):
        return Classification
    if len(source.columns) == 1:
        return MaskedLM
    # Falling back on masked_lm here would quietly ignore a label column with an unusual name.
    last = source.columns[-1] if source.columns else "COLUMN"
    fix = (
        f"name the class column, as in {override('data.label', last)}, or set task to masked_lm to learn the text alone"
    )
    why = f"its columns are {listed(source.columns, 20)}, and none is clearly a label"
    raise refusal("missing-column", f"cannot tell what to learn from {source.file}", fix, why)
