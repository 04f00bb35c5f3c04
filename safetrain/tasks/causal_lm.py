"""Predicting the next token: of plain text, of the completion of a prompt, or of the answers in a chat."""

import copy
import json
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from safetrain.config.metrics import LOSS, PERPLEXITY, Metric
from safetrain.data.columns import Role, find_column, holds_lists, text_columns
from safetrain.data.names import CHAT_NAMES, SOURCES_AND_TARGETS, named, named_pair, normalised
from safetrain.data.rows import Ints, Rows, place_of
from safetrain.data.source import CHUNK_ROWS, Source
from safetrain.data.violations import Cause, Violation, rows_with_problem, violations_at
from safetrain.findings import Finding, usage_error
from safetrain.models.hub import HfModel, Tokenizer
from safetrain.models.limits import Limits
from safetrain.models.probing.prober import Prober
from safetrain.models.spec import Head
from safetrain.models.special_tokens import as_ids
from safetrain.scores.statistic import Statistic
from safetrain.tasks.core.base import Answer, BaseTask, Outputs, Scored, Scores, as_setting, only
from safetrain.tasks.core.batch import IGNORED, Batch, Encoded, pad
from safetrain.tasks.core.language_model import (
    blank_texts,
    hits_and_targets,
    marked,
    missed_tokens,
    new_tokens,
    perplexity,
    source_alone,
    source_and_target,
    token_accuracy,
    token_frequencies,
    token_hits,
)
from safetrain.tasks.masked_lm import MaskedLM
from safetrain.tasks.metrics.texts import CALL_METRICS, TEXT_METRICS
from safetrain.tasks.preprocessing.blocks import Blocks, block_setting, block_size
from safetrain.tasks.preprocessing.budget import Budget, too_long
from safetrain.tasks.preprocessing.causal_rows import PROBLEM, REWRITTEN, CausalEncoding
from safetrain.tasks.preprocessing.chat_template import ChatTemplate, settle_template
from safetrain.tasks.preprocessing.messages import SIDE_COLUMNS, Chat, ChatColumns
from safetrain.tasks.preprocessing.prompts import takes_prompts_as_chats, usual_separator
from safetrain.tasks.preprocessing.tokenise import FULL_LENGTH, overlong_rows, special_tokens

BAD_CHAT = Cause("malformed-row", "chat cannot be used", "chats cannot be used", advice="correct the file")
_REWRITTEN = Cause(
    "chat-template",
    "chat has tools or a system message that the template cannot show",
    "chats have tools or a system message that the template cannot show",
    "they are written into the text of the messages, and the exported template does the same",
    advice="nothing, or set model.chat_template to one that shows them",
    severity="note",
)
_NO_ANSWER = Cause(
    "no-target-tokens", "row has no answer to learn", "rows have no answer to learn", advice="add an assistant message"
)


class Written(NamedTuple):
    """The tokens that a model has generated, without the one that `ended` them."""

    ids: list[int]
    ended: bool


def chat_columns(source: Source) -> list[str]:
    """The column of messages, or Alpaca's instruction and its input."""
    lists = [column for column in source.columns if holds_lists(source, column, dict)]
    lists = [column for column in lists if normalised(column) not in ("tools", "images")]
    found = named(lists, (*CHAT_NAMES, ("prompt",))) or lists[: len(lists) == 1]
    if found:
        return found[:1]
    instruction = named(source.columns, (("instruction",),))
    return instruction and instruction + named(source.columns, (("input",), ("context",)))


class CausalLM(BaseTask):
    name = "causal_lm"
    head = Head("AutoModelForCausalLM", "MODEL_FOR_CAUSAL_LM_MAPPING", "words")
    own_settings = frozenset(
        {"target", "target_file", "validation_target_file", "prefix", "separator", "system", "train_on", "block_size"}
    )
    reported = (LOSS, PERPLEXITY, Metric("token_accuracy"), *TEXT_METRICS, *CALL_METRICS)
    predicts_next = True
    generates = True

    is_chat = False
    # Whether each answer in the data becomes a prompt with a reference. See `for_answers`.
    has_references = False
    # Why prompts and completions are, or are not, put through the tokenizer's chat template.
    _template_note: Finding | None = None
    _template: ChatTemplate | None = None

    def choose_columns(self, source: Source) -> dict[str, Any]:
        data = self.options.data
        target = None
        if self.tokenised:
            return self._without_blocks({})
        given = text_columns(source, data.text) if data.text else tuple(chat_columns(source))
        self.is_chat = bool(given) and (holds_lists(source, given[0], dict) or normalised(given[0]) == "instruction")
        usual = named_pair(source.columns, SOURCES_AND_TARGETS)
        # A text column that the user named is a prompt only if its name says so.
        has_target = (
            data.target
            or (usual and given[:1] in ((), usual[:1]))
            or (self.is_chat and not holds_lists(source, given[0]))
        )
        if self.labelled and has_target:
            answers = named(source.columns, (("output", "response", "completion"),)) if self.is_chat else []
            text, target = source_and_target(source, list(given) or None, data.target or next(iter(answers), None))
        else:
            text = given or source_alone(source, None)
        if not self.is_chat and (target or not self.labelled):
            self.is_chat, self._template_note = takes_prompts_as_chats(self, source, text[0], target)
        chosen = {"data.text": as_setting(text), "data.target": target}
        if target or self.is_chat:
            return self._without_blocks(chosen)
        return chosen | block_setting(data, source, self.labelled)

    def _without_blocks(self, chosen: dict[str, Any]) -> dict[str, Any]:
        if self.options.data.block_size not in ("auto", 0):
            raise usage_error("only plain text is joined into blocks", "remove data.block_size")
        return {**chosen, "data.block_size": 0}

    @property
    def is_text(self) -> bool:
        return not (self.tokenised or self.is_chat or self.options.data.target)

    @property
    def why_no_answers(self) -> str:
        """Says why the rows cannot be scored by generating, if they cannot."""
        if self.tokenised:
            return "tokenised rows have no text to compare with"
        return "plain text has no prompts and answers" if self.is_text else ""

    def for_answers(self) -> "CausalLM":
        """Returns a task that encodes these records as `predict` would, with a row for each answer that they hold."""
        task = copy.copy(self)
        task.purpose = "predict"
        task.labelled = False
        task.has_references = True
        task.leave_room()
        return task

    def leave_room(self) -> None:
        """A prompt must leave room for a token."""
        if self._limit:
            self.budget = Budget(min(self.budget.source or self._limit, self._limit - 1))

    def roles(self, source: Source) -> dict[str, Role]:
        roles = super().roles(source)
        data = self.options.data
        if self.tokenised and self.labelled:
            roles["labels"] = Role(("labels",), "integers" if "labels" in source.columns else "absent")
        elif self.is_chat:
            target = [find_column(source, "data.target", data.target)] if data.target else []
            sides = [column for column in source.columns if normalised(column) in SIDE_COLUMNS]
            return {"chat": Role((*roles["text"].columns, *target, *sides), "json")}
        elif self.is_text:
            return {"text": Role(roles["text"].columns, "any text")}
        return roles

    def normalise_labels(self, rows: Rows) -> tuple[Rows, list[Violation]]:
        return rows, blank_texts(rows) if self.is_text else []

    def configure(self, splits: Mapping[str, Rows]) -> list[Finding]:
        spec = self.spec
        data = self.options.data
        if getattr(spec.config, "is_decoder", True) is False and spec.supports(MaskedLM.head):
            message = f"a {spec.config.model_type} model sees the tokens that it would be asked to predict"
            return [Finding("task-mismatch", "error", message, "task=masked_lm, or choose a decoder model")]
        if spec.tokenizer is None:
            return []
        findings = settle_template(spec.tokenizer, spec.settings, needed=self.is_chat)
        findings += [self._template_note] if self._template_note else []
        if self.is_chat:
            self._template = ChatTemplate(spec.require_offsets("finding a chat's answers"), data.system)
        # Another source may have been chats.
        ends = [self._template.end_of_turn] if self._template else spec.stop_ids[:-1]
        spec.stop_ids = tuple(token for token in [*ends, spec.tokenizer.eos_token_id] if token is not None)
        if data.target and not self.is_chat and not self.tokenised and data.separator is None:
            self.options = self.options.updated({"data.separator": _separator(next(iter(splits.values())))})
        return findings

    def resolve_max_lengths(self, limits: Limits, prober: Prober) -> list[Finding]:
        data = self.options.data
        findings = super().resolve_max_lengths(limits, prober)
        findings += too_long("data.block_size", data.block_size, limits.length, limits)
        self._block_size = block_size(data, self.budget.source, limits)
        self._limit = limits.max_length
        if data.block_size == "auto":
            self.options = self.options.updated({"data.block_size": self._block_size})
        if not self.labelled:
            self.leave_room()
        return findings

    def encode(self, rows: Rows) -> tuple[Rows, list[Violation]]:
        if self.tokenised:
            return rows, []
        data = self.options.data
        tokenizer = self.spec.require_tokenizer()
        if self._block_size:
            between = None if rows.source.is_plain_text else tokenizer.eos_token_id
            blocks = Blocks(self._block_size, special_tokens(tokenizer)[0], [], between)
            return blocks.encode(rows, tokenizer, self.tokenizer_key), []
        encoding = CausalEncoding(
            self.budget.source,
            cut_left=data.overlong == "truncate_left" or not self.labelled,
            train_on=data.train_on,
            prefix=data.prefix or "",
            separator=data.separator or "",
            labelled=self.labelled,
            chat_columns=self._chat_columns(rows),
            template_text=str(self._template.text) if self._template else None,
            tokenizer=tokenizer,
            template=self._template,
            with_references=self.has_references,
        )
        encoded = rows.derive((self.tokenizer_key, encoding), encoding.encode)
        if self._template and (self._template.adds_system or encoded.flagged(REWRITTEN).any()):
            tokenizer.chat_template = self._template.text  # The export then writes chats as these were written.
        return encoded, self._faults(encoded)

    def _chat_columns(self, rows: Rows) -> ChatColumns:
        data = self.options.data
        names = rows.roles["chat"].columns if self.is_chat else ()
        count = len(data.text) if isinstance(data.text, list) else 1
        is_list = bool(names) and holds_lists(rows.source, names[0], dict)
        return ChatColumns(names[:count], names[count] if names and data.target else None, is_list)

    def _unusable(self, rows: Rows) -> list[Violation]:
        return rows_with_problem(BAD_CHAT, rows, PROBLEM)

    def _faults(self, rows: Rows) -> list[Violation]:
        budget = self.budget.source
        policy = self.options.data.overlong
        side = "chat" if self.is_chat else "text"
        bad = rows.filled(PROBLEM)
        violations = self._unusable(rows)
        violations += violations_at(_REWRITTEN, rows, rows.flagged(REWRITTEN), rows.example)
        violations += overlong_rows(rows, FULL_LENGTH, budget, policy, side)
        if not self.labelled or self.is_text:
            return violations
        empty = ~bad & (rows.measure("labels", _count_targets, "targets") == 0)
        lengths = rows.values(FULL_LENGTH)
        cut = lengths > (budget or np.inf)
        one, many = (
            f"{subject} the whole answer to the budget of {budget} tokens" for subject in ("row loses", "rows lose")
        )
        lost = Cause(
            "no-target-tokens", one, many, "the prompt fills it", "data.overlong=truncate_left", "raise data.max_length"
        )
        lost_rows = empty & cut & (policy not in ("skip", "stop"))
        violations += violations_at(lost, rows, lost_rows, lambda i: rows.example(i, detail=f"has {lengths[i]} tokens"))
        return violations + violations_at(_NO_ANSWER, rows, empty & ~cut, rows.example)

    def begin(self, rows: Rows, limits: Limits) -> None:
        if self.options.generate.max_new_tokens == "auto":
            rows = rows.by_source[0]
            answers = "labels" in rows.columns and not self.is_text
            longest = int(rows.measure("labels", _count_targets, "targets").max()) if answers else None
            self.options = self.options.updated({"generate.max_new_tokens": new_tokens(longest, limits.max_length)})

    def show(self, rows: Rows) -> str | None:
        row = self.example(rows, 0, ())
        trained = (
            (row["labels"] != IGNORED) & (np.arange(len(row["labels"])) > 0) if self.labelled else row["input_ids"] < 0
        )
        return marked(self.spec.tokenizer, row["input_ids"], trained)

    def example(self, rows: Rows, index: int, seed: Sequence[int]) -> Encoded:
        row = super().example(rows, index, seed)
        if "labels" in row or not self.labelled:
            return row
        return {**row, "labels": np.where(row.get("attention_mask", 1), row["input_ids"], IGNORED)}

    def shapes(self, rows: Rows) -> Ints:
        """Generation pads on the left, which only a model that is told its positions can take.

        And a prompt near the limit has less room to write in, which it must not take from the others in its batch.
        """
        if self.labelled:
            return super().shapes(rows)
        lengths = rows.lengths("input_ids")
        has_room = lengths + int(self.options.generate.max_new_tokens) <= (self._limit or np.inf)
        return np.where(has_room & ("position_ids" in self.input_names), 0, lengths)

    def pad(self, examples: list[Encoded]) -> tuple[dict[str, NDArray[Any]], Ints]:
        arrays = pad(examples, self.spec.config.pad_token_id, on_left=not self.labelled)
        return arrays, arrays["attention_mask"].sum(axis=1)

    def model_inputs(self, batch: Batch) -> dict[str, Any]:
        inputs = super().model_inputs(batch)
        if self.labelled and inputs["input_ids"].shape[1] == 1:  # The mean over no positions would be NaN.
            return {name: each.repeat(1, 2) if name in batch.inputs else each for name, each in inputs.items()}
        return inputs

    def score(self, model: HfModel, batch: Batch, rows: Rows, in_lockstep: bool) -> Scored:
        if self.labelled:
            sums, output = self.forward(model, batch)
            return Scored(sums, token_hits(output, batch.inputs["labels"][:, 1:]), self.row_sums(output, batch))
        width = batch.inputs["input_ids"].shape[1]
        options = self.options.generate.arguments(predicts=not self.has_references)
        options["max_new_tokens"] = max(min(options["max_new_tokens"], (self._limit or 2**31) - width), 1)
        generated = model.generate(**batch.inputs, **options, synced_gpus=in_lockstep)[:, width:].tolist()
        ends = as_ids(model.generation_config.eos_token_id)
        stops = [next((at for at, token in enumerate(ids) if token in ends), None) for ids in generated]
        return Scored({}, [Written(ids[:stop], stop is not None) for ids, stop in zip(generated, stops, strict=True)])

    def score_split(self, rows: Rows, outputs: Outputs, loss: Statistic) -> Scores:
        return {"perplexity": perplexity(loss), "token_accuracy": token_accuracy(outputs)}

    def trivial_rules(self, rows: Rows, outputs: Outputs, train: Rows) -> dict[str, Scores]:
        return token_frequencies(self, rows, list(outputs), train, "token_accuracy")

    def prediction_and_reference(self, rows: Rows, outputs: Outputs) -> tuple[Any, Any]:
        """For rows that are not scored by generating."""
        return hits_and_targets(outputs.values())

    def answers(self, rows: Rows, outputs: Outputs) -> Answer:
        return missed_tokens(outputs.values())

    def prediction(self, rows: Rows, outputs: Outputs) -> dict[str, Any]:
        ids = only(outputs).ids
        tokenizer = self.spec.tokenizer
        return {"prediction": tokenizer.decode(ids, skip_special_tokens=True) if tokenizer else ids, "score": None}

    def served_ids(self, tokenizer: Tokenizer, raw: Rows, index: int) -> list[int] | None:
        if not self.is_chat:
            return None if self.is_text else self._plain_call(tokenizer, raw, index)
        chat = Chat.read(json.loads(raw.record(index, ["chat"])["chat"]), self._chat_columns(raw))
        return list(tokenizer.apply_chat_template(chat.messages, tools=chat.tools, return_dict=True)["input_ids"])

    def preprocessing_config(self) -> dict[str, Any]:
        return {**super().preprocessing_config(), "generate": self.options.generate.for_scores, "chat": self.is_chat}


def _count_targets(labels: pa.Array) -> pa.Array:
    parents = pc.list_parent_indices(labels).filter(pc.not_equal(pc.list_flatten(labels), IGNORED))
    return pa.array(np.bincount(parents.to_numpy(), minlength=len(labels)))


def _separator(rows: Rows) -> str:
    pairs = (row for chunk in rows.chunks("text", "target") for row in chunk.to_pylist())
    preview = rows.source.preview
    last = place_of(preview.files[-1] if preview.files else 0, preview.rows[-1])
    first = islice(pairs, int(rows.places.searchsorted(last, side="right")) or CHUNK_ROWS)
    return usual_separator((row["text"], row["target"]) for row in first)
