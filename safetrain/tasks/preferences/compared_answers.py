"""The columns and rows of the tasks that compare answers."""

from collections.abc import Mapping
from typing import Any

from safetrain.config.schema import DataConfig
from safetrain.data.columns import Role, column_for, find_column, holds_lists, text_columns
from safetrain.data.names import CHOSEN_NAMES, IMAGE_NAMES, PROMPT_NAMES, REJECTED_NAMES, named, normalised
from safetrain.data.rows import Rows
from safetrain.data.source import Source
from safetrain.data.violations import Violation
from safetrain.findings import Finding
from safetrain.tasks.core.base import Answer, as_setting
from safetrain.tasks.core.several import SeveralSequences
from safetrain.tasks.media.files import media_columns
from safetrain.tasks.preferences.checks import contradictions, length_bias, unusable_rows
from safetrain.tasks.preferences.encoding import PREFIXES, AnswerEncoding, shared_prompts
from safetrain.tasks.preprocessing.causal_rows import REWRITTEN
from safetrain.tasks.preprocessing.chat_template import ChatTemplate, settle_template
from safetrain.tasks.preprocessing.messages import SIDE_COLUMNS
from safetrain.tasks.preprocessing.prompts import takes_prompts_as_chats, usual_separator

_ANSWER_ROLES = ("chosen", "rejected", "target")
# The name under which the hold-out and the check for leaks look for it.
_SHARED_PROMPT = "chat"


def has_pairs(data: DataConfig, source: Source) -> bool:
    is_named = named(source.columns, CHOSEN_NAMES) and named(source.columns, REJECTED_NAMES)
    return bool(data.chosen or data.rejected or (is_named and data.target is None and data.label is None))


class ComparedAnswers(SeveralSequences):
    """Dropout is off, as in TRL: its noise would count as a difference between two answers."""

    prefixes = PREFIXES
    has_dropout = False
    sequences_share_a_prompt = True
    # Whether each answer of a pair is a row of its own.
    unpairs = False

    is_chat = False
    _template_note: Finding | None = None
    _template: ChatTemplate | None = None

    def pair_columns(self, source: Source) -> dict[str, str]:
        data = self.options.data
        return {
            "chosen": column_for(source, "data.chosen", data.chosen, CHOSEN_NAMES, "the chosen answer"),
            "rejected": column_for(source, "data.rejected", data.rejected, REJECTED_NAMES, "the rejected answer"),
        }

    def with_prompt(self, source: Source, answers: Mapping[str, str]) -> dict[str, Any]:
        """Returns the settings for these answers and their prompt, and settles how the two are joined."""
        data = self.options.data
        free = [column for column in source.columns if column not in answers.values()]
        prompt = list(text_columns(source, data.text)) if data.text else named(free, PROMPT_NAMES)[:1]
        if not data.text and prompt and normalised(prompt[0]) == "instruction":
            prompt += named(free, (("input",),))
        first = next(iter(answers.values()))
        self.grouped_by = ["text" if prompt else _SHARED_PROMPT]
        self.is_chat = self.spec.is_decoder and any(holds_lists(source, each, dict) for each in (*prompt[:1], first))
        if self.spec.is_decoder and prompt and not self.is_chat:
            self.is_chat, self._template_note = takes_prompts_as_chats(self, source, prompt[0], first)
        settings: dict[str, Any] = {f"data.{role}": answers.get(role) for role in _ANSWER_ROLES}
        if self.spec.is_decoder and prompt and not self.is_chat and data.separator is None:
            seams = zip(source.preview.cells(prompt[-1]), source.preview.cells(first), strict=True)
            settings["data.separator"] = usual_separator((str(a), str(b)) for a, b in seams if a and b)
        return settings | {"data.text": as_setting(prompt) or None}

    def roles(self, source: Source) -> dict[str, Role]:
        data = self.options.data
        sides = [column for column in source.columns if normalised(column) in SIDE_COLUMNS and self.is_chat]
        prompt = (*(text_columns(source, data.text) if data.text else ()), *sides)
        roles = {"text": Role(prompt, "json")} if prompt else {}
        for role in (role for role in _ANSWER_ROLES if getattr(data, role)):
            roles[role] = Role((find_column(source, f"data.{role}", getattr(data, role)),), "json")
        return roles

    def normalise_labels(self, rows: Rows) -> tuple[Rows, list[Violation]]:
        if self.options.data.text or "rejected" not in rows.roles:
            return rows, []
        return rows.with_column(_SHARED_PROMPT, "shared prompt", shared_prompts), []

    def configure(self, splits: Mapping[str, Rows]) -> list[Finding]:
        tokenizer = self.spec.require_tokenizer()
        findings = settle_template(tokenizer, self.spec.settings, needed=self.is_chat)
        if self.is_chat:
            self._template = ChatTemplate(
                self.spec.require_offsets("finding a chat's answers"), self.options.data.system
            )
        source = next(iter(splits.values())).source
        for column in media_columns(source, "image") or named(source.columns, IMAGE_NAMES):
            if any(source.sample(column)):
                message = f"{self.name} cannot show the model the images in the column {column}"
                findings.append(
                    Finding("unused-column", "error", message, "checks.allow=unused-column to use the text alone")
                )
        return findings + ([self._template_note] if self._template_note else [])

    def encode(self, rows: Rows) -> tuple[Rows, list[Violation]]:
        data = self.options.data
        tokenizer = self.spec.require_tokenizer()
        answers = tuple(role for role in _ANSWER_ROLES if role in rows.roles)
        as_text_pair = not self.spec.is_decoder
        encoding = AnswerEncoding(
            answers,
            prompt_is_list="text" in rows.roles and holds_lists(rows.source, rows.roles["text"].columns[0], dict),
            answers_are_lists=holds_lists(rows.source, rows.roles[answers[0]].columns[0], dict),
            max_length=self.budget.source,
            cut_left=data.overlong == "truncate_left",
            prefix=data.prefix or "",
            separator=data.separator or "",
            has_labels=self.head.is_lm_head,
            unpairs=self.unpairs,
            as_text_pair=as_text_pair,
            takes_segments=as_text_pair
            and "token_type_ids" in set(self.input_names) & set(tokenizer.model_input_names),
            template_text=str(self._template.text) if self._template else None,
            tokenizer=tokenizer,
            template=self._template,
        )
        encoded = rows.derive((self.tokenizer_key, encoding), encoding.encode)
        if self._template and (self._template.adds_system or encoded.flagged(REWRITTEN).any()):
            tokenizer.chat_template = self._template.text  # The export then writes chats as these were written.
        return encoded, unusable_rows(encoded, self.budget.source, data.overlong, self.labelled)

    def check_rows(self, rows: Rows) -> list[Finding]:
        return contradictions(rows) + length_bias(rows)

    def compared(self, margin: float) -> Answer:
        """`margin` says by how much the model prefers the chosen answer."""
        return Answer("chosen", f"{'chosen' if margin > 0 else 'rejected'} (by {abs(margin):.3g})", max(-margin, 0))

    def preprocessing_config(self) -> dict[str, Any]:
        return {**super().preprocessing_config(), "chat": self.is_chat}
