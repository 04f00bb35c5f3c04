"""Running text joined and cut into blocks of equal length, for language modelling."""

from collections.abc import Iterator

import pyarrow as pa

from safetrain.data.rows import ORIGIN, Rows
from safetrain.findings import usage_error
from safetrain.models.hub import Tokenizer
from safetrain.tasks.tokenise import id_lists


def encode_blocks(tokenizer: Tokenizer, rows: Rows, size: int) -> Iterator[pa.RecordBatch]:
    """Each block has the tokenizer's special tokens and the origin of its first token. The short last one is kept."""
    before, after = _special_tokens(tokenizer)
    room = size - len(before) - len(after)
    if room < 1:
        raise usage_error(f"a block of {size} tokens has no room beside the special tokens", "raise data.block_size")
    blocks: list[list[int]] = []
    origins: list[tuple[int, int | None]] = []

    def release(count: int) -> pa.RecordBatch:
        columns = {
            name: pa.array([origin[i] for origin in origins[:count]], pa.int64()) for i, name in enumerate(ORIGIN)
        }
        columns["input_ids"] = id_lists([before + block + after for block in blocks[:count]])
        del blocks[:count], origins[:count]
        return pa.record_batch(columns)

    for chunk in rows.chunks(*ORIGIN, "text"):
        texts = [text + "\n" for text in chunk["text"].to_pylist()]
        encoded = tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]
        for ids, row, line in zip(encoded, chunk["row"].to_pylist(), chunk["line"].to_pylist(), strict=True):
            start = 0
            while start < len(ids):
                if not blocks or len(blocks[-1]) == room:
                    blocks.append([])
                    origins.append((row, line))
                end = start + room - len(blocks[-1])
                blocks[-1] += ids[start:end]
                start = end
        if len(blocks) > 1:
            yield release(len(blocks) - 1)
    yield release(len(blocks))


def _special_tokens(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """What the tokenizer puts before and after a text."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    ids, special = encoded["input_ids"], encoded["special_tokens_mask"]
    inner = [position for position, flag in enumerate(special) if not flag] or [1, 0]
    return ids[: inner[0]], ids[inner[-1] + 1 :]
