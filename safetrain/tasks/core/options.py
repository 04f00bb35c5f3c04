"""The settings that a task needs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from safetrain.config.schema import (
    TASK_SECTIONS,
    Config,
    DataConfig,
    EmbeddingConfig,
    EvalConfig,
    GenerateConfig,
    PreferenceConfig,
    RerankingConfig,
)

_SECTIONS = ("data", "generate", *TASK_SECTIONS)


@dataclass(frozen=True)
class TaskOptions:
    data: DataConfig
    generate: GenerateConfig
    preference: PreferenceConfig
    embedding: EmbeddingConfig
    reranking: RerankingConfig
    batch_size: int
    eval: EvalConfig
    class_weights: Literal["none", "balanced"] | list[float]
    label_smoothing: float
    has_custom_collator: bool

    @classmethod
    def of(cls, config: Config) -> "TaskOptions":
        return cls(
            **{name: getattr(config, name) for name in _SECTIONS},
            batch_size=config.train.batch_size,
            eval=config.eval,
            class_weights=config.train.class_weights,
            label_smoothing=config.train.label_smoothing,
            has_custom_collator=bool(config.collator),
        )

    def updated(self, settings: Mapping[str, Any]) -> "TaskOptions":
        """Returns a copy with what the task has picked for dotted keys."""
        sections = self.sections()
        for key, value in settings.items():
            section, name = key.split(".")
            sections[section][name] = value
        return replace(self, **{name: getattr(self, name).model_validate(own) for name, own in sections.items()})

    def sections(self) -> dict[str, dict[str, Any]]:
        """Returns the sections that a task may change, for the run's config."""
        return {name: getattr(self, name).model_dump() for name in _SECTIONS}
