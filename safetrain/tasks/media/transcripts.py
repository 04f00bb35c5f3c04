"""Transcripts into labels, and their error rates."""

import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from safetrain.data.cells import TEXT
from safetrain.findings import refusal
from safetrain.findings.text import listed
from safetrain.models.hub import Tokenizer
from safetrain.models.spec import ModelSpec
from safetrain.scores.statistic import Statistic, ratio
from safetrain.tasks.preprocessing.tokenise import id_lists

# A transcript's characters that the vocabulary lacks, the special tokens that it spells, and whether it was changed.
UNKNOWN = "unknown_characters"
SPECIAL = "special_tokens"
REWRITTEN = "rewritten"


@dataclass(frozen=True)
class TranscriptEncoding:
    """Everything besides the tokenizer that decides how rows are encoded; its repr is part of the cache key.

    Labels are the `start` ids, the text's and the `end` ids. With `fits_alphabet`, the text takes the letter case of
    the vocabulary, and loses the punctuation that it lacks.
    """

    start: tuple[int, ...]
    end: tuple[int, ...]
    fits_alphabet: bool
    lowers_case: bool = False
    prefix: str = ""
    tokenizer: Tokenizer = field(repr=False, kw_only=True)

    def encode(self, chunk: pa.RecordBatch) -> pa.RecordBatch:
        tokenizer = self.tokenizer
        given = [" ".join((text.lower() if self.lowers_case else text).split()) for text in chunk["target"].to_pylist()]
        lacking = {letter for letter in set("".join(given)) if not self._has(letter)}
        fitting = {ord(letter): self._fitted(letter) for letter in lacking if self.fits_alphabet}
        texts = [" ".join(text.translate(fitting).split()) for text in given]
        encoded = tokenizer([self.prefix + text for text in texts], add_special_tokens=False, verbose=False)[
            "input_ids"
        ]
        marks = {tokenizer.unk_token_id, getattr(tokenizer, "word_delimiter_token_id", None)}
        added = (each for each, token in tokenizer.added_tokens_decoder.items() if token.special)
        special = {*tokenizer.all_special_ids, *added} - marks
        spelt = [tokenizer.convert_ids_to_tokens([each for each in ids if each in special]) for ids in encoded]
        columns = {
            "labels": id_lists([[*self.start, *ids, *self.end] for ids in encoded]),
            UNKNOWN: pa.array([" ".join(sorted(lacking.intersection(text))) or None for text in texts], TEXT),
            SPECIAL: pa.array(["".join(tokens) or None for tokens in spelt], TEXT),
            REWRITTEN: pa.array([text != old for text, old in zip(texts, given, strict=True)], pa.bool_()),
        }
        return pa.record_batch(dict(zip(chunk.schema.names, chunk.columns, strict=True)) | columns)

    def _has(self, text: str) -> bool:
        return self.tokenizer.unk_token_id not in self.tokenizer(text, add_special_tokens=False)["input_ids"]

    def _fitted(self, letter: str) -> str:
        plain = "'" if letter == "\u2019" else letter.swapcase()
        if self._has(plain):
            return plain
        category = unicodedata.category(letter)
        return " " if category == "Pd" else "" if category.startswith("P") else letter


def language_tokens(spec: ModelSpec, spoken: str | None, written: str | None, is_needed: bool) -> tuple[int, ...]:
    """Returns the ids that a model such as Whisper begins with after its start token, and makes it generate them."""
    generation = spec.generation
    plain = getattr(generation, "no_timestamps_token_id", None)
    last = () if plain is None else (plain,)
    languages = {name.strip("<|>"): each for name, each in (getattr(generation, "lang_to_id", None) or {}).items()}
    if not languages or not getattr(generation, "is_multilingual", True) or (spoken is None and not is_needed):
        return last
    if spoken not in languages:
        message = "the spoken language is not set" if spoken is None else f"the model knows no language {spoken}"
        raise refusal("language-code", message, f"data.source_lang=en, or another of {listed(sorted(languages), 12)}")
    if written not in (None, spoken, "en"):
        raise refusal("language-code", "the model translates only into English", "data.target_lang=en, or remove it")
    task = "transcribe" if written in (None, spoken) else "translate"
    spec.generation_settings = {"language": spoken, "task": task, "forced_decoder_ids": None}
    return (languages[spoken], vars(generation)["task_to_id"][task], *last)


def error_rates(rows: list[int], references: list[str], hypotheses: list[str]) -> dict[str, Statistic]:
    """Letter case and punctuation do not count, and a dash parts words."""
    import jiwer

    steps = [jiwer.ToLowerCase(), jiwer.SubstituteRegexes({"[-\u2010-\u2015]": " "}), jiwer.RemovePunctuation()]
    plain = jiwer.Compose([*steps, jiwer.RemoveMultipleSpaces(), jiwer.Strip()])
    pairs = list(zip(plain(references), plain(hypotheses), strict=True))

    def rate(align: Callable[[str, str], Any]) -> Statistic:
        each = [align(*pair) for pair in pairs]
        errors = [own.substitutions + own.deletions + own.insertions for own in each]
        return ratio(rows, errors, [own.hits + own.substitutions + own.deletions for own in each], "positive")

    return {"wer": rate(jiwer.process_words), "cer": rate(jiwer.process_characters)}
