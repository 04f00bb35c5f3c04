"""Chats with images into token ids, by the model's own processor and its template."""

import base64
import difflib
import io
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from safetrain.data.cells import TEXT, TEXTS
from safetrain.data.readers.json_values import unquoted
from safetrain.findings.text import counted, describe_error, shorten
from safetrain.tasks.core.batch import IGNORED
from safetrain.tasks.media.files import File, decoding_problem, stamp
from safetrain.tasks.media.images import open_image
from safetrain.tasks.preprocessing.causal_rows import PROBLEM, QUESTION, REFERENCE, REWRITTEN
from safetrain.tasks.preprocessing.chat_template import AnswerFinder
from safetrain.tasks.preprocessing.messages import BadChatError, Chat, ChatColumns
from safetrain.tasks.preprocessing.tokenise import FULL_LENGTH, id_lists, origins

# The rendered chat and its images, from which the processor makes each batch; and the code of a row's problem.
RENDERED = "rendered"
IMAGES = "images"
CODE = "problem_code"
# Marks where an image stands in a message's text, as in LLaVA's format.
_PLACEHOLDER = "<image>"
_IMAGE_KEYS = ("image", "path", "url", "image_url")
_EMBEDDED = "data:"

# Finds a file by the number of the table that names it, and by that name.
FindFile = Callable[[int, str], File]


class _RowError(BadChatError):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class ImageTemplate(AnswerFinder):
    def __init__(self, processor: Any) -> None:
        self.processor = processor
        super().__init__(processor.tokenizer)
        start = processor.tokenizer.bos_token
        writes_start = start and self.render(Chat([{"role": "user", "content": "a"}])).startswith(start)
        self._options = {"add_special_tokens": not writes_start, "return_tensors": "pt", "padding": True}

    def render(self, chat: Chat, prompts: bool = False) -> str:
        messages = [{**message, "content": _parts(message["content"])} for message in chat.messages]
        try:
            options = {"tools": chat.tools} if chat.tools else {}
            return str(self.processor.apply_chat_template(messages, add_generation_prompt=prompts, **options))
        except Exception as error:  # A template may raise anything.
            raise BadChatError(f"is refused by the chat template: {describe_error(error)}") from None

    def inputs(self, texts: list[str], images: list[list[Any]], pads_left: bool = False) -> dict[str, Any]:
        """Returns a batch as the processor makes it, in which each placeholder has become an image's tokens."""
        side = "left" if pads_left else "right"
        return dict(
            self.processor(text=texts, images=images if any(images) else None, padding_side=side, **self._options)
        )


def _parts(content: str) -> list[dict[str, str]]:
    """The line break beside a placeholder belongs to LLaVA's format, and a template has its own."""
    texts = content.split(_PLACEHOLDER)
    parts = []
    for nth, text in enumerate(texts):
        parts += [{"type": "image"}] if nth else []
        text = text.strip("\n") if len(texts) > 1 else text
        parts += [{"type": "text", "text": text}] if text or len(texts) == 1 else []
    return parts


def image_file(find: FindFile, table: int, name: str) -> File:
    return io.BytesIO(base64.b64decode(name.partition(",")[2])) if name.startswith(_EMBEDDED) else find(table, name)


def images_named(record: dict[str, Any]) -> list[str]:
    """Returns a row's images: those that its messages name, or else those of its column of images."""
    chats = [unquoted(cell) for cell in json.loads(record["chat"]).values()]
    messages = [each for chat in chats if isinstance(chat, list) for each in chat if isinstance(each, dict)]
    parts = [part for each in messages if isinstance(each.get("content"), list) for part in each["content"]]
    own = [name for part in parts if _is_image(part) and (name := _name_in(part))]
    cell = unquoted(next(iter(json.loads(record.get("media", "{}")).values()), None))
    return own or [name for each in (cell if isinstance(cell, list) else [cell]) if (name := _name_in(each))]


def image_stamps(find: FindFile, record: dict[str, Any]) -> list[object]:
    """They change when one of the row's files does."""
    return [stamp(find(record["file"], name)) for name in images_named(record) if not name.startswith(_EMBEDDED)]


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and str(part.get("type")).startswith("image")


def _name_in(value: Any) -> str | None:
    if isinstance(value, dict):
        return next(filter(None, (_name_in(value.get(key)) for key in ("bytes", *_IMAGE_KEYS))), None)
    return str(value) if value else None


def _with_placeholders(cell: Any) -> Any:
    """Turns each image among a message's parts into text."""
    if isinstance(cell, list):
        return list(map(_with_placeholders, cell))
    if _is_image(cell):
        return {"text": _PLACEHOLDER}
    return (
        {**cell, "content": _with_placeholders(cell["content"])}
        if isinstance(cell, dict) and "content" in cell
        else cell
    )


@dataclass(frozen=True)
class _Row:
    ids: list[int]
    trained: list[bool]
    full_length: int = 1
    rendered: str = ""
    images: Sequence[str] = ()
    problem: str | None = None
    code: str | None = None


@dataclass(frozen=True)
class ImageChatEncoding:
    """Everything besides the processor that decides how rows are encoded; its repr is part of the cache key."""

    columns: ChatColumns
    max_length: int | None
    # Whether a row over the budget will be used.
    cuts: bool
    only_last: bool
    labelled: bool
    system: str | None
    image_token_id: int
    template: ImageTemplate = field(repr=False)
    find: FindFile = field(repr=False)
    # Whether a prompt keeps the text of its last answer.
    with_references: bool = False

    def encode(self, chunk: pa.RecordBatch) -> pa.RecordBatch:
        rows = list(map(self._row, chunk.to_pylist()))
        columns = origins(chunk, range(len(rows))) | {
            "input_ids": id_lists([row.ids for row in rows]),
            FULL_LENGTH: pa.array([row.full_length for row in rows], pa.int64()),
            RENDERED: pa.array([row.rendered for row in rows], TEXT),
            IMAGES: pa.array([row.images for row in rows], TEXTS),
            PROBLEM: pa.array([row.problem for row in rows], TEXT),
            CODE: pa.array([row.code for row in rows], TEXT),
            REWRITTEN: pa.array([False] * len(rows)),
        }
        if self.with_references:
            chats = [self._chat(record, len(images_named(record))).messages for record in chunk.to_pylist()]
            columns[QUESTION] = pa.array([messages[-2]["content"] for messages in chats], TEXT)
            answers = [messages[-1]["content"] if messages[-1]["role"] == "assistant" else None for messages in chats]
            columns[REFERENCE] = pa.array(answers, TEXT)
        if self.labelled:
            pairs = (zip(row.ids, row.trained, strict=False) for row in rows)
            columns["labels"] = id_lists(
                [[token if is_trained else IGNORED for token, is_trained in own] for own in pairs]
            )
        return pa.record_batch(columns)

    def _row(self, record: dict[str, Any]) -> _Row:
        try:
            names = images_named(record)
            chat = self._chat(record, len(names))
            return replace(self._encoded(chat, [self._opened(record["file"], name) for name in names]), images=names)
        except BadChatError as error:
            return _Row([0], [False], problem=str(error), code=getattr(error, "code", "malformed-row"))

    def _opened(self, table: int, name: str) -> Any:
        try:
            return open_image(image_file(self.find, table, name))
        except Exception as error:  # Decoders raise every kind of exception for a damaged file.
            raise _RowError("unreadable-media", f"{shorten(name)} {decoding_problem(error)}") from None

    def _chat(self, record: dict[str, Any], images: int) -> Chat:
        """Images that no placeholder stands for go before the first question."""
        cells = json.loads(record["chat"])
        lists = {
            name: _with_placeholders(unquoted(cells[name])) for name in self.columns.text if self.columns.holds_messages
        }
        answer = cells.get(self.columns.target)
        chat = Chat.read(
            cells | lists | ({self.columns.target: str(answer).lower()} if isinstance(answer, bool) else {}),
            self.columns,
        )
        own_token = self.template.processor.tokenizer.convert_ids_to_tokens(self.image_token_id)
        messages = [{**each, "content": each["content"].replace(own_token, _PLACEHOLDER)} for each in chat.messages]
        if any(_PLACEHOLDER in each["content"] for each in messages if each["role"] == "assistant"):
            raise _RowError("image-placeholders", "has an image in an answer, whose tokens would be in the loss")
        placeholders = sum(each["content"].count(_PLACEHOLDER) for each in messages)
        if placeholders not in (0, images):
            raise _RowError(
                "image-placeholders", f"has {counted(placeholders, 'placeholder')} for {counted(images, 'image')}"
            )
        first = next((each for each in messages if each["role"] == "user"), messages[0])
        first["content"] = _PLACEHOLDER * (images - placeholders) + first["content"]
        system = [{"role": "system", "content": self.system}] if self.system and messages[0]["role"] != "system" else []
        return replace(chat, messages=system + messages)

    def _encoded(self, chat: Chat, images: list[Any]) -> _Row:
        template = self.template
        plain, is_answer = template.encode(chat, chat.answers(self.only_last)) if self.labelled else ([], [])
        text = template.render(chat) if self.labelled else template.render(chat.unanswered(), prompts=True)
        if any(is_answer[-1:]) and template.end_of_turn is None:
            text += template.processor.tokenizer.eos_token or ""
        try:
            ids = template.inputs([text], [images])["input_ids"][0].tolist()
        except ValueError as error:
            raise _RowError("image-placeholders", f"is refused by the processor: {describe_error(error)}") from None
        if images and self.image_token_id not in ids:
            raise _RowError("image-placeholders", "has an image, and the chat template writes no placeholder for it")
        lost = ids[self.max_length :] if self.max_length and self.cuts else []
        if self.image_token_id in lost or (lost and not self.labelled):
            raise _RowError("sequence-too-long", f"has {len(ids)} tokens; the budget is {self.max_length}")
        return _Row(ids[: self.max_length], _carried_over(plain, is_answer, ids), len(ids), text)


def _carried_over(plain: list[int], is_answer: list[bool], expanded: list[int]) -> list[bool]:
    """Finds the answers' tokens again, after the processor has put each image's tokens in."""
    found = [False] * len(expanded)
    for start, place, size in difflib.SequenceMatcher(None, plain, expanded, autojunk=False).get_matching_blocks():
        found[place : place + size] = is_answer[start : start + size]
    if sum(found) != sum(is_answer):
        raise BadChatError("has an answer that the processor changes")
    return found
