"""All that is known of a model before any weight is loaded."""

import inspect
from dataclasses import dataclass, field
from typing import Any

import transformers

from safetrain.config.schema import ModelConfig
from safetrain.findings import Finding, refusal
from safetrain.models.hub import HfConfig, Tokenizer, load_config, load_generation_config, load_tokenizer

# Tokenizers that know of no limit report an enormous one.
_NO_TOKENIZER_LIMIT = 10**8


@dataclass(frozen=True)
class Head:
    """A kind of model head: the name of its Auto class, and of the mapping behind that."""

    auto_class: str
    mapping: str
    labels_per_token: bool


@dataclass
class ModelSpec:
    """The config and tokenizer are settled in place, before the limits are probed."""

    settings: ModelConfig
    config: HfConfig
    tokenizer: Tokenizer | None
    generation: transformers.GenerationConfig | None
    notes: list[Finding] = field(default_factory=list)
    # The size of the checkpoint's word table, where `model.resize_embeddings` has since grown the config's.
    resized_from: int | None = None
    # The parameters that the architecture itself keeps fixed, as its twin shows.
    fixed: frozenset[str] = frozenset()

    @classmethod
    def load(cls, settings: ModelConfig) -> "ModelSpec":
        config = load_config(settings)
        generation = load_generation_config(settings) if config.is_encoder_decoder else None
        spec = cls(settings, config, load_tokenizer(settings), generation)
        if settings.resize_embeddings and spec.tokenizer_size > config.vocab_size:
            spec.resized_from, config.vocab_size = config.vocab_size, spec.tokenizer_size
        return spec

    @property
    def tokenizer_size(self) -> int:
        """One more than the largest id. `vocab_size` leaves added tokens out, and `len` misses gaps."""
        return max(self.tokenizer.get_vocab().values()) + 1 if self.tokenizer is not None else 0

    @property
    def context_length(self) -> int | None:
        """The length that the model was made for, as its config or else its tokenizer states it."""
        stated = [getattr(self.config, key, None) for key in ("max_position_embeddings", "n_positions", "max_seq_len")]
        if self.tokenizer is not None:
            stated.append(self.tokenizer.model_max_length)
        return next((int(n) for n in stated if isinstance(n, int) and 0 < n < _NO_TOKENIZER_LIMIT), None)

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            message = f"raw text needs a tokenizer, and {self.settings.name} has none"
            raise refusal("model-unavailable", message, "set model.tokenizer, or give rows with an input_ids column")
        return self.tokenizer

    def supports(self, head: Head) -> bool:
        remote = head.auto_class in (getattr(self.config, "auto_map", None) or {}) and self.settings.trust_remote_code
        return remote or type(self.config) in getattr(transformers, head.mapping)

    def input_names(self, head: Head) -> list[str]:
        """The named arguments of the model's forward."""
        model_class: Any = getattr(transformers, head.mapping).get(type(self.config), None)
        if isinstance(model_class, tuple | list):
            model_class = model_class[0]
        if model_class is None:
            return ["input_ids", "attention_mask", "labels"]
        parameters = inspect.signature(model_class.forward).parameters.values()
        return [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD and p.name != "self"]
