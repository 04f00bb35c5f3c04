"""Rendering a chat, and finding each answer in the result. The template need not mark its assistant spans."""

import os
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from safetrain.config.overrides import exists
from safetrain.config.schema import ModelConfig
from safetrain.findings import Finding, refusal, usage_error
from safetrain.findings.text import describe_error
from safetrain.models.hub import Tokenizer, load_tokenizer
from safetrain.tasks.preprocessing.chat_preamble import preamble
from safetrain.tasks.preprocessing.long_texts import tokens_of
from safetrain.tasks.preprocessing.messages import BadChatError, Chat
from safetrain.tasks.preprocessing.tokenise import special_tokens

# Stands in for a message's content. No text starts or ends like it, and JSON leaves it as it is.
_STAND_IN = "\ue000stand-in\ue001"
_PLAIN = (
    "{% for message in messages %}{{ '### ' + message.role | capitalize + ':\\n' + message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n' }}{% endfor %}"
    "{{ '### Assistant:\\n' if add_generation_prompt }}"
)
NO_TEMPLATE = "none"
_USER = {"role": "user", "content": "a"}
_ANSWER = {"role": "assistant", "content": "b"}
_PROBE = "probe_name"
_CALL_ID = "abcdefghi"


def settle_template(tokenizer: Tokenizer, model: ModelConfig, needed: bool) -> list[Finding]:
    """Afterwards the tokenizer has the template that training uses, and the export saves it."""
    given = model.chat_template
    if given == NO_TEMPLATE:
        if needed:
            raise usage_error("chats need a template, and model.chat_template is none", "remove that setting")
        tokenizer.chat_template = None
    elif given is not None:
        if exists(given) and Path(given).expanduser().is_file():
            tokenizer.chat_template = Path(given).expanduser().read_text(encoding="utf-8-sig")
        elif "{{" in given:
            tokenizer.chat_template = given
        elif template := getattr(load_tokenizer(ModelConfig(name=given, tokenizer=given)), "chat_template", None):
            tokenizer.chat_template = template
        else:
            raise usage_error(f"{given} has no chat template", "give model.chat_template a Jinja file or a chat model")
    if tokenizer.chat_template or not needed:
        return []
    tokenizer.chat_template = ("{{ bos_token }}" if special_tokens(tokenizer)[0] else "") + _PLAIN
    message = "the tokenizer has no chat template, so a plain one is used, and saved with the model"
    return [Finding("chat-template", "note", message, "set model.chat_template for another")]


class AnswerFinder(ABC):
    """Finds the answers in a rendered chat."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        added = (i for i, token in tokenizer.added_tokens_decoder.items() if token.special)
        self._specials = {*tokenizer.all_special_ids, *added} - {tokenizer.unk_token_id} | {tokenizer.eos_token_id}
        try:
            text = self.render(Chat([_USER, {**_ANSWER, "content": _STAND_IN}]))
        except BadChatError as error:
            raise refusal("chat-template", f"a plain question and answer {error}", "set model.chat_template") from None
        if _STAND_IN not in text:
            raise refusal("chat-template", "the chat template leaves answers out", "set model.chat_template")
        ending = tokenizer(text.partition(_STAND_IN)[2], add_special_tokens=False)["input_ids"]
        # The token with which the template ends an answer, if it has one.
        self.end_of_turn: int | None = next((token for token in ending if token in self._specials), None)

    @abstractmethod
    def render(self, chat: Chat, prompts: bool = False) -> str:
        """With `prompts`, the text ends where the model is to answer."""

    def encode(self, chat: Chat, turns: list[int]) -> tuple[list[int], list[bool]]:
        """The chat's ids, and which of them are the given turns' answers, with the token that ends each."""
        text = self.render(chat)
        [tokens] = tokens_of(self._tokenizer, [text])
        ids = tokens.ids
        offsets = tokens.offsets
        trained = [False] * len(ids)
        for turn in turns:
            start, end = self._span(chat, turn, text)
            own = [at for at, (first, last) in enumerate(offsets) if last > start and first < end]
            if not own:
                raise BadChatError("has an answer that the chat template leaves out")
            stop = own[-1]
            if self.end_of_turn is None and turn == len(chat.messages) - 1 and self._tokenizer.eos_token_id is not None:
                stop = len(ids)
                ids = [*ids, self._tokenizer.eos_token_id]
                trained = [*trained, False]
            elif self.end_of_turn is not None and ids[stop] not in self._specials:
                stop = next((at for at in range(stop, len(ids)) if ids[at] in self._specials), stop)
            trained[own[0] : stop + 1] = [True] * (stop + 1 - own[0])
        return ids, trained

    def answer_text(self, chat: Chat, turn: int) -> str:
        """What the model is to write in that turn. Tool calls are spelt as the template spells them."""
        if "tool_calls" not in chat.messages[turn]:
            return str(chat.messages[turn]["content"])
        text = self.render(chat)
        ids = self._tokenizer(text[slice(*self._span(chat, turn, text))], add_special_tokens=False)["input_ids"]
        return str(self._tokenizer.decode(ids, skip_special_tokens=True))

    def _span(self, chat: Chat, turn: int, text: str) -> tuple[int, int]:
        """An answer is what changes in the text when another stands in for it."""
        messages = list(chat.messages)
        messages[turn] = {"role": "assistant", "content": _STAND_IN}
        before, _, after = self.render(replace(chat, messages=messages)).partition(_STAND_IN)
        # Where it can, the answer starts just where generation would, which may be before its content.
        prompt = self.render(replace(chat, messages=messages[:turn]), prompts=True) if turn else ""
        prompted = turn and text.startswith(prompt) and prompt != self.render(replace(chat, messages=messages[:turn]))
        start = len(prompt) if prompted else _shared(text, before)
        return start, len(text) - _shared(text[start:][::-1], after[::-1])


class ChatTemplate(AnswerFinder):
    """`system` is the message for chats that have none."""

    def __init__(self, tokenizer: Tokenizer, system: str | None = None) -> None:
        self._tokenizer = tokenizer
        # One template, or several by name.
        self.text: str | dict[str, str] = tokenizer.chat_template
        super().__init__(tokenizer)
        call = {"id": _CALL_ID, "type": "function", "function": {"name": _PROBE, "arguments": {}}}
        tool = {"type": "function", "function": {"name": _PROBE, "description": "c", "parameters": {"properties": {}}}}
        calling = {**_ANSWER, "content": "", "tool_calls": [call]}
        result = {"role": "tool", "content": "probe_result", "tool_call_id": _CALL_ID, "name": _PROBE}
        shows_calls = self._shows(Chat([_USER, calling]))
        shown = {
            "system": self._shows(Chat([{"role": "system", "content": _PROBE}, _USER, _ANSWER])),
            "tools": self._shows(Chat([_USER, _ANSWER], [tool])),
            "calls": shows_calls,
            "results": self._shows(Chat([_USER, calling if shows_calls else _ANSWER, result]), "probe_result"),
        }
        self._hidden = {part for part, is_shown in shown.items() if not is_shown}
        # The template of an earlier export may add this message already.
        self.adds_system = bool(system) and not self._has_default(str(system))
        start = preamble(system if self.adds_system else None, self._hidden)
        own = self.text
        self.text = {name: start + each for name, each in own.items()} if isinstance(own, dict) else start + own

    def _has_default(self, system: str) -> bool:
        with suppress(BadChatError):
            told = self.render(Chat([{"role": "system", "content": system}, _USER]))
            return system in told and told == self.render(Chat([_USER]))
        return False

    def _shows(self, chat: Chat, word: str = _PROBE) -> bool:
        try:
            return word in self.render(chat)
        except BadChatError:
            return False

    def render(self, chat: Chat, prompts: bool = False) -> str:
        try:
            options = {"tools": chat.tools, "tokenize": False, "add_generation_prompt": prompts}
            text = self.text
            if isinstance(text, dict):
                text = text["tool_use" if chat.tools and "tool_use" in text else "default"]
            return str(self._tokenizer.apply_chat_template(chat.messages, chat_template=text, **options))
        except Exception as error:  # A template may raise anything.
            raise BadChatError(f"is refused by the chat template: {describe_error(error)}") from None

    def rewrites(self, chat: Chat) -> bool:
        """Whether the chat has a part that the tokenizer's own template would drop without a word."""
        roles = {message["role"] for message in chat.messages}
        has = {
            "system": "system" in roles or self.adds_system,
            "tools": chat.tools,
            "calls": any("tool_calls" in message for message in chat.messages),
            "results": "tool" in roles,
        }
        return any(has[part] for part in self._hidden)


def _shared(first: str, second: str) -> int:
    """How many characters two texts begin with alike."""
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071
