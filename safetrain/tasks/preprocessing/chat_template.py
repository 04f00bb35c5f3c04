"""Rendering a chat, and finding each answer in the result. The template need not mark its assistant spans."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetrain.config.overrides import exists
from safetrain.config.schema import ModelConfig
from safetrain.findings import Finding, refusal, usage_error
from safetrain.findings.text import describe_error
from safetrain.models.hub import Tokenizer, load_tokenizer
from safetrain.tasks.preprocessing.messages import BadChatError, Chat, Message
from safetrain.tasks.preprocessing.tokenise import special_tokens

# Stands in for a message's content. No text starts or ends like it, and JSON leaves it as it is.
_STAND_IN = "\ue000stand-in\ue001"
_PLAIN = (
    "{% for message in messages %}{{ '### ' + message.role | capitalize + ':\\n' + message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n' }}{% endfor %}"
    "{{ '### Assistant:\\n' if add_generation_prompt }}"
)
_USER = {"role": "user", "content": "a"}
_ANSWER = {"role": "assistant", "content": "b"}
_PROBE = "probe_name"
_CALL_ID = "abcdefghi"


def settle_template(tokenizer: Tokenizer, model: ModelConfig, needed: bool) -> list[Finding]:
    """Afterwards the tokenizer has the template that training uses, and the export saves it."""
    given = model.chat_template
    if given is not None:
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


class ChatTemplate:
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

        call = {"id": _CALL_ID, "type": "function", "function": {"name": _PROBE, "arguments": {}}}
        tool = {"type": "function", "function": {"name": _PROBE, "description": "c", "parameters": {"properties": {}}}}
        calling = {**_ANSWER, "content": "", "tool_calls": [call]}
        self._shows_system = self._shows(Chat([{"role": "system", "content": _PROBE}, _USER, _ANSWER]))
        self._shows_tools = self._shows(Chat([_USER, _ANSWER], [tool]))
        self._shows_calls = self._shows(Chat([_USER, calling]))
        result = {"role": "tool", "content": "probe_result", "tool_call_id": _CALL_ID, "name": _PROBE}
        self._shows_results = self._shows(
            Chat([_USER, calling if self._shows_calls else _ANSWER, result]), "probe_result"
        )

    def _shows(self, chat: Chat, word: str = _PROBE) -> bool:
        try:
            return word in self.render(chat)
        except BadChatError:
            return False

    def render(self, chat: Chat, prompts: bool = False) -> str:
        try:
            options = {"tools": chat.tools, "tokenize": False, "add_generation_prompt": prompts}
            return str(self._tokenizer.apply_chat_template(chat.messages, **options))
        except Exception as error:  # A template may raise anything.
            raise BadChatError(f"is refused by the chat template: {describe_error(error)}") from None

    def fitted(self, chat: Chat) -> Chat:
        """What the template would drop without a word is written into the text of a message that it shows."""
        messages = [self._fitted_message(message) for message in chat.messages]
        if chat.tools and not self._shows_tools:
            listing = f"<tools>\n{_json(chat.tools)}\n</tools>"
            if messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": ""})
            messages[0] = {**messages[0], "content": f"{messages[0]['content']}\n\n{listing}".lstrip()}
        if (
            not self._shows_system
            and len(messages) > 1
            and (messages[0]["role"], messages[1]["role"]) == ("system", "user")
        ):
            messages[:2] = [{**messages[1], "content": f"{messages[0]['content']}\n\n{messages[1]['content']}"}]
        return Chat(messages, chat.tools if self._shows_tools else None)

    def _fitted_message(self, message: Message) -> Message:
        if "tool_calls" in message and not self._shows_calls:
            calls = (f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message["tool_calls"])
            return {**_without_calls(message), "content": "\n".join(filter(None, [message["content"], *calls]))}
        if message["role"] == "tool" and not self._shows_results:
            return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        return message

    def encode(self, chat: Chat, turns: list[int]) -> tuple[list[int], list[bool]]:
        """The chat's ids, and which of them are the given turns' answers, with the token that ends each."""
        text = self.render(chat)
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids = encoded["input_ids"]
        offsets = encoded["offset_mapping"]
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


def _shared(first: str, second: str) -> int:
    """How many characters two texts begin with alike."""
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071


def _without_calls(message: Message) -> Message:
    return {name: value for name, value in message.items() if name != "tool_calls"}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
