"""Running out of memory, and what to do about it."""

import gc

import torch

from safetrain.config.schema import Config
from safetrain.data.rows import Rows
from safetrain.findings import SafetrainError, refusal


def is_out_of_memory(error: BaseException) -> bool:
    said = ("can't allocate memory", "out of memory", "_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(each in str(error) for each in said)
    )


def release_memory() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def less_memory(config: Config, largest_batch: int) -> str:
    """`largest_batch` is the most tokens in any forward pass so far planned, which may be well under the budget."""
    remedies = [f"train.micro_batch_tokens={largest_batch // 2}"] if largest_batch > 1 else []
    remedies += [] if config.train.gradient_checkpointing else ["train.gradient_checkpointing=true"]
    remedies += ["adapter=lora"] if config.adapter.name == "none" else []
    return ", or ".join([*remedies, "lower data.max_length"])


def row_too_large(config: Config, rows: Rows, index: int, tokens: int) -> SafetrainError:
    at = rows.example(index, detail=f"has {tokens:,} tokens")
    return refusal("out-of-memory", "one row does not fit in memory by itself", less_memory(config, 1), at=at)
