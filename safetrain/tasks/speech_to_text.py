"""Writing down what an audio clip says: with a decoder, as Whisper does, or by CTC."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from safetrain.config.metrics import CER, LOSS, WER
from safetrain.config.schema import DataConfig
from safetrain.data.columns import Role, column_for, find_column, named_labels
from safetrain.data.names import TRANSCRIPT_NAMES, named
from safetrain.data.rows import Ints, Mask, Rows
from safetrain.data.source import Source
from safetrain.data.violations import Cause, Violation, violations_at
from safetrain.findings import Example, Finding, refusal, usage_error
from safetrain.models.hub import HfModel, load_tokenizer
from safetrain.models.limits import Bound, Limits
from safetrain.models.probing.model_copy import Pass
from safetrain.models.probing.probe import length_bound
from safetrain.models.probing.prober import Prober
from safetrain.models.spec import Head, ModelSpec
from safetrain.models.special_tokens import settle_start_and_end
from safetrain.scores.statistic import Statistic, constant
from safetrain.tasks.core.base import Answer, BaseTask, Outputs, Purpose, Scored, Scores, only
from safetrain.tasks.core.batch import IGNORED, Batch, Encoded, stack
from safetrain.tasks.core.language_model import new_tokens
from safetrain.tasks.media.audio import Clips
from safetrain.tasks.media.files import (
    SIZE,
    decoded_once,
    file_at,
    load_processor,
    media_column,
    media_columns,
    media_role,
    require_reader,
)
from safetrain.tasks.media.transcripts import (
    REWRITTEN,
    SPECIAL,
    UNKNOWN,
    TranscriptEncoding,
    error_rates,
    language_tokens,
)
from safetrain.tasks.preprocessing.long_texts import ids_of

_ROWS_SAMPLED = 256
_MORE_TOKENS = 1.2
_UNKNOWN = Cause(
    "tokenizer-mismatch",
    "transcript has characters that the vocabulary lacks",
    "transcripts have characters that the vocabulary lacks",
    "the model would learn to write the unknown token",
    advice="spell them out, or set model.tokenizer to one that has them",
)
_SPECIAL = Cause(
    "duplicate-bos",
    "transcript spells special tokens",
    "transcripts spell special tokens",
    "the start, language and task tokens are added to each, and would stand twice",
    advice="remove them from the text",
)
_REWRITTEN = Cause(
    "reading-assumed",
    "transcript takes the vocabulary's letter case, or loses punctuation that it lacks",
    "transcripts take the vocabulary's letter case, or lose punctuation that it lacks",
    severity="note",
)

_ROWS_COUNTED = 10_000


class SpeechToText(BaseTask):
    """Neither a clip nor its transcript is ever cut, because the other would no longer match it."""

    name = "speech_to_text"
    head = Head("AutoModelForSpeechSeq2Seq", "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING", "words", reads_text=False)
    own_settings = frozenset({"media", "target", "max_seconds", "source_lang", "target_lang", "lower_case"})
    reported = (LOSS, WER, CER)
    can_be_cropped = False
    # Only clips of one length share a pass, so training clips are padded to a multiple of this.
    _ROUNDED_SECONDS: ClassVar[float] = 0.5

    @classmethod
    def for_run(cls, spec: ModelSpec, purpose: Purpose) -> type[BaseTask]:
        return _WithDecoder if spec.config.is_encoder_decoder else _Ctc

    @classmethod
    def is_suggested(cls, data: DataConfig, spec: ModelSpec, source: Source) -> bool:
        has_transcripts = data.target or (named(source.columns, TRANSCRIPT_NAMES) and not named_labels(source))
        is_able = spec.supports(cls.for_run(spec, "train").head)
        return bool(is_able and has_transcripts and (data.media or media_columns(source, "audio")))

    def choose_columns(self, source: Source) -> dict[str, Any]:
        data = self.options.data
        spec = self.spec
        for module in ("soundfile", "jiwer"):
            require_reader(self.name, module, "audio")
        spec.processor = load_processor(spec.settings, "AutoFeatureExtractor", "audio")
        spec.tokenizer = spec.tokenizer or load_tokenizer(spec.settings)
        if spec.tokenizer is None:
            message = f"{spec.settings.name} has no tokenizer to spell the transcripts with"
            raise refusal("model-unavailable", message, "set model.tokenizer to that of a model for this language")
        given = data.target or (data.text if isinstance(data.text, str) else None)
        target = column_for(source, "data.target", given, TRANSCRIPT_NAMES, "the transcript") if self.labelled else None
        return {"data.media": media_column(source, "audio", data.media), "data.target": target, "data.text": None}

    def roles(self, source: Source) -> dict[str, Role]:
        data = self.options.data
        target = {"target": Role((find_column(source, "data.target", data.target),), "one text")} if data.target else {}
        return {"media": media_role(source, str(data.media)), **target}

    def unread_weights(self, model: HfModel) -> set[str]:
        """What SpecAugment writes over a masked stretch. Fine-tuned checkpoints leave it out."""
        return {name for name, _ in model.named_parameters() if name.endswith("masked_spec_embed")}

    def _probed_clips(self, prober: Prober) -> Clips:
        return Clips(
            self.spec.processor, self.input_names, self.options.data.max_seconds, prober, self._ROUNDED_SECONDS
        )

    def media_limits(self, prober: Prober) -> Limits:
        return Limits(
            {"labels": Bound(self.spec.config.get_text_config(decoder=True).vocab_size)}, None, None, None, None
        )

    def resolve_max_lengths(self, limits: Limits, prober: Prober) -> list[Finding]:
        self._clips = self._probed_clips(prober)
        self._target_limit = limits.max_target_length
        return []

    @property
    @abstractmethod
    def _encoding(self) -> TranscriptEncoding: ...

    @abstractmethod
    def _unfit_transcripts(self, rows: Rows, is_usable: Mask) -> list[Violation]: ...

    def encode(self, rows: Rows) -> tuple[Rows, list[Violation]]:
        clips = self._clips
        if self.labelled:
            rows = rows.derive((self.tokenizer_key, self._encoding), self._encoding.encode)
        rows, violations = decoded_once(rows, clips.measure, ("audio", clips.rate))
        sizes = rows.values(SIZE)
        one, many = (f"{subject} longer than {clips.longest / clips.rate:g} s" for subject in ("clip is", "clips are"))
        why = "the audio would be cut, and its transcript would keep words that the model cannot hear"
        cause = Cause("sequence-too-long", one, many, why, advice="split the clips")
        violations += self._too_long(
            cause, rows, sizes > clips.longest, lambda i: f"lasts {sizes[i] / clips.rate:.1f} s"
        )
        if not self.labelled:
            return rows, violations
        has_special = rows.filled(SPECIAL)
        for cause, column, mask in (
            (_SPECIAL, SPECIAL, has_special),
            (_UNKNOWN, UNKNOWN, rows.filled(UNKNOWN) & ~has_special),
        ):
            violations += violations_at(cause, rows, mask, partial(_holding, rows, column))
        violations += violations_at(_REWRITTEN, rows, rows.flagged(REWRITTEN), rows.example)
        return rows, violations + self._unfit_transcripts(rows, sizes > 0)

    def _too_long(self, cause: Cause, rows: Rows, mask: Mask, detail: Callable[[int], str]) -> list[Violation]:
        skips = self.options.data.overlong == "skip"
        left_out = {"one": f"{cause.one}, and is left out", "many": f"{cause.many}, and are left out"}
        cause = (
            replace(cause, code="rows-truncated", severity="warning", **left_out)
            if skips
            else replace(cause, setting="data.overlong=skip")
        )
        return violations_at(cause, rows, mask, lambda index: rows.example(index, detail=detail(index)), drops=skips)

    def show(self, rows: Rows) -> str | None:
        if not self.labelled:
            return None
        return f"⟦{self._spelt(rows.record(0, ['labels'])['labels'].tolist())}⟧"

    def _spelt(self, labels: list[int]) -> str:
        return str(self.spec.require_tokenizer().decode(labels))

    def input_columns(self, rows: Rows) -> list[str]:
        return ["labels"] if self.labelled else []

    def lengths(self, rows: Rows) -> Ints:
        targets = [rows.lengths("labels")] if self.labelled and self.has_decoder_labels else []
        return np.stack([self._clips.lengths(rows), *targets], axis=1)

    def shapes(self, rows: Rows) -> Ints:
        return self._clips.shapes(rows)

    def example(self, rows: Rows, index: int, seed: Sequence[int]) -> Encoded:
        return self._clips.inputs(file_at(rows, index), rows.split) | super().example(rows, index, seed)

    def pad(self, examples: list[Encoded]) -> tuple[dict[str, NDArray[Any]], Ints]:
        fills = {name: IGNORED if name == "labels" else 0 for name in examples[0]}
        arrays = {name: stack([example[name] for example in examples], fill) for name, fill in fills.items()}
        return arrays, np.array([self._clips.tokens(example) for example in examples])

    def score_split(self, rows: Rows, outputs: Outputs, loss: Statistic) -> Scores:
        references = [rows.record(index, ["target"])["target"] for index in outputs]
        return error_rates(list(outputs), references, list(outputs.values()))

    def trivial_rules(self, rows: Rows, outputs: Outputs, train: Rows) -> dict[str, Scores]:
        words = Counter(word for text in islice(train.cells("target"), _ROWS_COUNTED) for word in text.split())
        guesses = dict.fromkeys(outputs, max(words, key=words.__getitem__, default=""))
        return {"commonest word": self.score_split(rows, guesses, constant(0))}

    def prediction_and_reference(self, rows: Rows, outputs: Outputs) -> tuple[Any, Any]:
        return only(outputs), rows.record(min(outputs), ["target"])["target"]

    def prediction(self, rows: Rows, outputs: Outputs) -> dict[str, Any]:
        return {"prediction": only(outputs), "score": None}

    def answers(self, rows: Rows, outputs: Outputs) -> Answer:
        expected = rows.record(min(outputs), ["target"])["target"]
        return Answer(expected, only(outputs), error_rates([0], [expected], [only(outputs)])["wer"].value)

    def preprocessing_config(self) -> dict[str, Any]:
        return {**super().preprocessing_config(), "generate": self.options.generate.for_scores}


def _holding(rows: Rows, column: str, index: int) -> Example:
    return rows.example(index, rows.user_column("target"), detail=f"has {rows.record(index, [column])[column]}")


class _WithDecoder(SpeechToText):
    generates = True

    def configure(self, splits: Mapping[str, Rows]) -> list[Finding]:
        data = self.options.data
        self.spec.fit_embeddings()
        settle_start_and_end(self.spec)
        self._start = language_tokens(self.spec, data.source_lang, data.target_lang, is_needed=self.labelled)
        return []

    def media_limits(self, prober: Prober) -> Limits:
        limits = super().media_limits(prober)
        clips = self._probed_clips(prober)

        def run(length: int) -> Pass:
            return clips.probe(prober, clips.rate, labels=torch.zeros(1, length, dtype=torch.int64))

        stated = getattr(self.spec.config, "max_target_positions", None)
        return replace(limits, target_length=length_bound(run, [stated + 1] if stated else []))

    @property
    def _encoding(self) -> TranscriptEncoding:
        """The model itself puts its start token before the labels. After its task tokens, Whisper writes a space."""
        tokenizer = self.spec.require_tokenizer()
        end = (tokenizer.eos_token_id,)
        prefix = " " if self._start else ""
        return TranscriptEncoding(self._start, end, False, self.options.data.lower_case, prefix, tokenizer=tokenizer)

    def check_rows(self, rows: Rows) -> list[Finding]:
        """Many corpora are in capitals. A model that has learnt ordinary text spells those in other, rare tokens."""
        texts = list(islice(rows.cells("target"), _ROWS_SAMPLED))
        if self.options.data.lower_case or not all(text.isupper() for text in texts):
            return []
        tokenizer = self.spec.require_tokenizer()
        upper, lower = (sum(map(len, ids_of(tokenizer, each))) for each in (texts, [text.lower() for text in texts]))
        if upper < _MORE_TOKENS * lower:
            return []
        message = f"the transcripts are in capitals, which take {upper / lower:.1f} times as many tokens as lower case"
        why = "the model has to learn its words anew, and on little data it ends up worse than it began"
        return [Finding("suspicious-labels", "warning", message, "data.lower_case=true", why)]

    def _unfit_transcripts(self, rows: Rows, is_usable: Mask) -> list[Violation]:
        limit = self._target_limit
        lengths = rows.lengths("labels")
        one, many = (
            f"{subject} more tokens than the decoder takes ({limit})"
            for subject in ("transcript has", "transcripts have")
        )
        cause = Cause("sequence-too-long", one, many, advice="split the clips")
        return self._too_long(cause, rows, lengths > (limit or np.inf), lambda index: f"has {lengths[index]} tokens")

    def begin(self, rows: Rows, limits: Limits) -> None:
        if self.options.generate.max_new_tokens == "auto":
            longest = int(rows.lengths("labels").max()) if self.labelled else None
            # The decoder's first positions hold the start token, the language, the task and that it writes no times.
            room = limits.max_target_length and limits.max_target_length - 4
            self.options = self.options.updated({"generate.max_new_tokens": new_tokens(longest, room)})

    def score(self, model: HfModel, batch: Batch, rows: Rows, in_lockstep: bool) -> Scored:
        sums, output = self.forward(model, batch) if self.labelled else ({}, None)
        row_sums = self.row_sums(output, batch)
        del output
        audio = {name: each for name, each in batch.inputs.items() if name != "labels"}
        written = model.generate(
            **audio, **self.options.generate.arguments(predicts=not self.labelled), synced_gpus=in_lockstep
        )
        texts = self.spec.require_tokenizer().batch_decode(written.tolist(), skip_special_tokens=True)
        return Scored(sums, [text.strip() for text in texts], row_sums)


class _Ctc(SpeechToText):
    head = Head("AutoModelForCTC", "MODEL_FOR_CTC_MAPPING", "transcript", reads_text=False)
    own_settings = SpeechToText.own_settings - {"source_lang", "target_lang", "lower_case"}
    takes_row_weights = False

    def configure(self, splits: Mapping[str, Rows]) -> list[Finding]:
        """The pad token is CTC's blank."""
        spec = self.spec
        if spec.settings.config.get("ctc_loss_reduction", "mean") != "mean":
            raise usage_error("the loss is a mean over the clips of a step", "remove model.config.ctc_loss_reduction")
        spec.config.ctc_loss_reduction = "mean"
        spec.config.pad_token_id = spec.require_tokenizer().pad_token_id
        if spec.settings.tokenizer:
            spec.config.vocab_size = spec.tokenizer_size
        return []

    def resolve_max_lengths(self, limits: Limits, prober: Prober) -> list[Finding]:
        """Also finds how many frames the model makes of a clip."""
        findings = super().resolve_max_lengths(limits, prober)
        frames: list[int] = []
        with prober.copy.model.register_forward_hook(lambda _, args, output: frames.append(output.logits.shape[1])):
            for seconds in (1, 2):
                self._clips.probe(prober, seconds * self._clips.rate)
        self._frames = frames
        return findings

    @property
    def _encoding(self) -> TranscriptEncoding:
        return TranscriptEncoding((), (), True, tokenizer=self.spec.require_tokenizer())

    def _unfit_transcripts(self, rows: Rows, is_usable: Mask) -> list[Violation]:
        first, second = self._frames
        frames = np.floor(first + (second - first) * (rows.values(SIZE) / self._clips.rate - 1)).astype(int)
        needed = rows.measure("labels", _frames_needed, "frames")
        one = "transcript needs more frames than its clip gives"
        many = "transcripts need more frames than their clips give"
        why = "CTC takes a frame for each token and one between equal tokens, and the loss would be infinite"
        cause = Cause("sequence-too-long", one, many, why, advice="check that each belongs to its clip")
        return self._too_long(
            cause, rows, is_usable & (needed > frames), lambda i: f"needs {needed[i]} frames, and has {frames[i]}"
        )

    def _spelt(self, labels: list[int]) -> str:
        return str(self.spec.require_tokenizer().decode(labels, group_tokens=False))

    def count_targets(self, arrays: Mapping[str, NDArray[Any]]) -> NDArray[Any] | None:
        return np.ones(len(arrays["labels"])) if self.labelled else None

    def model_inputs(self, batch: Batch) -> dict[str, Any]:
        return dict(batch.inputs)

    def score(self, model: HfModel, batch: Batch, rows: Rows, in_lockstep: bool) -> Scored:
        sums, output = self.forward(model, batch)
        texts = self.spec.require_tokenizer().batch_decode(output.logits.argmax(-1).tolist())
        return Scored(sums, texts, self.row_sums(output, batch))

    def row_sums(self, output: Any, batch: Batch) -> dict[str, Tensor]:
        """The clips of a batch are about equally long, so each is given all of the frames."""
        if not self.labelled or self.keeps_custom_loss:
            return {}
        frames = output.logits.float().log_softmax(-1).transpose(0, 1).cpu()
        labels = batch.host["labels"]
        lengths = (labels != IGNORED).sum(1)
        spans = torch.full_like(lengths, len(frames))
        blank = self.spec.config.pad_token_id
        losses = F.ctc_loss(frames, labels.clamp(min=0), spans, lengths, blank, "none", zero_infinity=True)
        return {"labels": losses / lengths.clamp(min=1)}


def _frames_needed(labels: pa.Array) -> pa.Array:
    return pa.array([len(ids) + np.count_nonzero(np.diff(ids) == 0) for ids in labels.to_pylist()], pa.int64())
