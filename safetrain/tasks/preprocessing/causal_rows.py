"""Documents, prompts with their completions, and chats into token ids, with labels on what is trained."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import pyarrow as pa

from safetrain.data.cells import TEXT
from safetrain.models.hub import Tokenizer
from safetrain.tasks.core.batch import IGNORED
from safetrain.tasks.preprocessing.chat_template import ChatTemplate
from safetrain.tasks.preprocessing.long_texts import ids_of
from safetrain.tasks.preprocessing.messages import BadChatError, Chat, ChatColumns
from safetrain.tasks.preprocessing.tokenise import FULL_LENGTH, id_lists, origins, special_tokens

# Why a row cannot be used; and whether its chat had to be rewritten for the template.
PROBLEM = "chat_problem"
REWRITTEN = "rewritten"
# For a prompt whose answer is known: the user's own text of its last message, and that answer.
QUESTION = "question"
REFERENCE = "reference"


@dataclass(frozen=True)
class _Row:
    parent: int
    ids: list[int]
    trained: list[bool]
    problem: str | None = None
    rewritten: bool = False
    question: str = ""
    reference: str = ""


@dataclass(frozen=True)
class CausalEncoding:
    """Everything besides the tokenizer that decides how rows are encoded; its repr is part of the cache key."""

    max_length: int | None
    cut_left: bool
    train_on: str
    prefix: str
    separator: str
    labelled: bool
    chat_columns: ChatColumns
    template_text: str | None
    tokenizer: Tokenizer = field(repr=False)
    template: ChatTemplate | None = field(repr=False)
    # Whether each answer becomes a row, which holds all that comes before it.
    with_references: bool = False

    def encode(self, chunk: pa.RecordBatch) -> pa.RecordBatch:
        if self.with_references:
            rows = list(self._questions(chunk))
        elif self.template is not None:
            rows = [self._chat(parent, cell, self.template) for parent, cell in enumerate(chunk["chat"].to_pylist())]
        else:
            rows = list(self._completions(chunk) if "target" in chunk.schema.names else self._texts(chunk))
        kept = [self._kept(row.ids) for row in rows]
        columns = origins(chunk, [row.parent for row in rows]) | {
            "input_ids": id_lists([[row.ids[at] for at in own] for row, own in zip(rows, kept, strict=True)]),
            FULL_LENGTH: pa.array([len(row.ids) for row in rows], pa.int64()),
            PROBLEM: pa.array([row.problem for row in rows], TEXT),
            REWRITTEN: pa.array([row.rewritten for row in rows], pa.bool_()),
        }
        if self.with_references:
            columns[QUESTION] = pa.array([row.question for row in rows], TEXT)
            columns[REFERENCE] = pa.array([row.reference for row in rows], TEXT)
        if self.labelled:
            everything = self.train_on == "all"
            # Nothing comes before a row's first token, so it is never a target.
            columns["labels"] = id_lists(
                [
                    [row.ids[at] if nth and (everything or row.trained[at]) else IGNORED for nth, at in enumerate(own)]
                    for row, own in zip(rows, kept, strict=True)
                ]
            )
        return pa.record_batch(columns)

    def _kept(self, ids: list[int]) -> list[int]:
        """A plain cut: an end token after a cut answer would teach the model to stop in mid-sentence."""
        positions = list(range(len(ids)))
        if self.max_length is None or len(ids) <= self.max_length or not self.cut_left:
            return positions[: self.max_length]
        start = positions[: ids[0] == self.tokenizer.bos_token_id]
        return start + positions[len(ids) - self.max_length + len(start) :]

    def _ids(self, texts: list[str]) -> list[list[int]]:
        return ids_of(self.tokenizer, texts)

    def _prompts(self, chunk: pa.RecordBatch) -> list[str]:
        return [self.prefix + text + self.separator for text in chunk["text"].to_pylist()]

    def _texts(self, chunk: pa.RecordBatch) -> Iterator[_Row]:
        """Documents in as many rows as they need, or prompts to be continued."""
        start = special_tokens(self.tokenizer)[0]
        for parent, bare in enumerate(self._ids(self._prompts(chunk))):
            ids = _framed(bare, start, self.tokenizer.eos_token_id if self.labelled else None)
            if not self.labelled or self.max_length is None:
                yield _Row(parent, ids, [True] * len(ids))
                continue
            # Each row begins with the last token of the one before, so that every token is a target once.
            for first in range(0, max(len(ids) - 1, 1), max(self.max_length - 1, 1)):
                part = ids[first : first + self.max_length]
                yield _Row(parent, part, [True] * len(part))

    def _completions(self, chunk: pa.RecordBatch) -> Iterator[_Row]:
        for parent, row in enumerate(completions(self.tokenizer, self._prompts(chunk), chunk["target"].to_pylist())):
            yield _Row(parent, *row)

    def _questions(self, chunk: pa.RecordBatch) -> Iterator[_Row]:
        """The records have been checked as training rows, so each chat can be read."""
        if self.template is None:
            pairs = zip(chunk["text"].to_pylist(), chunk["target"].to_pylist(), strict=True)
            for row, (text, target) in zip(self._texts(chunk), pairs, strict=True):
                yield replace(row, question=text, reference=target)
            return
        for parent, cell in enumerate(chunk["chat"].to_pylist()):
            chat = Chat.read(json.loads(cell), self.chat_columns)
            for turn in filter(None, chat.answers(only_last=self.train_on == "last")):  # A greeting has no prompt.
                try:
                    prompt = self.template.render(replace(chat, messages=chat.messages[:turn]), prompts=True)
                except BadChatError:
                    continue
                question = chat.messages[turn - 1]["content"]
                reference = self.template.answer_text(chat, turn)
                yield _Row(parent, self._ids([prompt])[0], [], question=question, reference=reference)

    def _chat(self, parent: int, cell: str, template: ChatTemplate) -> _Row:
        try:
            chat = Chat.read(json.loads(cell), self.chat_columns)
            if self.labelled:
                ids, trained = template.encode(chat, chat.answers(only_last=self.train_on == "last"))
            else:
                ids = self._ids([template.render(chat.unanswered(), prompts=True)])[0]
                trained = []
        except BadChatError as error:
            return _Row(parent, [0], [False], str(error))
        return _Row(parent, ids, trained, rewritten=template.rewrites(chat))


def completions(tokenizer: Tokenizer, prompts: list[str], targets: list[str]) -> Iterator[tuple[list[int], list[bool]]]:
    """Yields the ids of each prompt with its target, and which of them are the target's."""
    start = special_tokens(tokenizer)[0]
    joined = ids_of(tokenizer, [prompt + target for prompt, target in zip(prompts, targets, strict=True)])
    for prompt, target, whole in zip(ids_of(tokenizer, prompts), targets, joined, strict=True):
        if whole[: len(prompt)] != prompt:  # A token spans the seam. Generation will start from the prompt's own.
            whole = prompt + ids_of(tokenizer, [target])[0]
        ids = _framed(whole, start, tokenizer.eos_token_id)
        given = len(_framed(prompt, start, None))
        yield ids, [at >= given for at in range(len(ids))]


def _framed(ids: list[int], start: list[int], end: int | None) -> list[int]:
    """With one start token and one end token, whether or not the text spells them itself."""
    return [
        *(start if ids[: len(start)] != start else []),
        *ids,
        *([end] if end is not None and ids[-1:] != [end] else []),
    ]
