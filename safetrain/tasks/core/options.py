"""The settings that a task needs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from safetrain.config.schema import Config, DataConfig, GenerateConfig


@dataclass(frozen=True)
class TaskOptions:
    data: DataConfig
    generate: GenerateConfig
    metric: str
    class_weights: Literal["none", "balanced"] | list[float]
    label_smoothing: float
    has_custom_collator: bool

    @classmethod
    def of(cls, config: Config) -> "TaskOptions":
        return cls(
            data=config.data,
            generate=config.generate,
            metric=config.eval.metric,
            class_weights=config.train.class_weights,
            label_smoothing=config.train.label_smoothing,
            has_custom_collator=bool(config.collator),
        )

    def updated(self, settings: Mapping[str, Any]) -> "TaskOptions":
        """Returns a copy with what the task has picked for dotted keys under `data` and `generate`."""
        sections = self.sections()
        for key, value in settings.items():
            section, name = key.split(".")
            sections[section][name] = value
        data = DataConfig.model_validate(sections["data"])
        generate = GenerateConfig.model_validate(sections["generate"])
        return replace(self, data=data, generate=generate)

    def sections(self) -> dict[str, dict[str, Any]]:
        """Returns the two sections that a task may change, for the run's config."""
        return {"data": self.data.model_dump(), "generate": self.generate.model_dump()}
