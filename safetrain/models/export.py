"""Writing a model that plain transformers loads."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetrain.models.hub import HfModel, Tokenizer

FORMAT = 1


def export(
    model: HfModel, state: dict[str, Any] | None, tokenizer: Tokenizer | None, recipe: Mapping[str, Any], folder: Path
) -> None:
    """`state` stands in for the weights of a sharded model. `recipe` says how rows were encoded."""
    model.save_pretrained(folder, state_dict=state)
    if tokenizer is not None:
        tokenizer = copy.deepcopy(tokenizer)
        # So that pipeline(..., truncation=True) cuts where training did, and never past the position table.
        tokenizer.model_max_length = recipe.get("max_length") or tokenizer.model_max_length
        tokenizer.padding_side = "right"
        tokenizer.save_pretrained(folder)
    text = json.dumps({"format": FORMAT, **recipe}, indent=2)
    (folder / "safetrain.json").write_text(text + "\n", encoding="utf-8")
