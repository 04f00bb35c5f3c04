"""Answering in a chat that holds images."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import pyarrow.compute as pc
from torch import Tensor

from safetrain.config.schema import DataConfig
from safetrain.data.cache import cache_key
from safetrain.data.columns import Role, column_for, find_column, holds_lists, text_columns
from safetrain.data.names import COMPLETION_NAMES, IMAGE_NAMES, PROMPT_NAMES, named
from safetrain.data.rows import Ints, Rows
from safetrain.data.source import Source
from safetrain.data.violations import Cause, Violation, rows_with_problem
from safetrain.findings import Finding, refusal, usage_error
from safetrain.findings.text import nearest
from safetrain.models.hub import Tokenizer
from safetrain.models.limits import Limits
from safetrain.models.probing.prober import Prober
from safetrain.models.spec import Head, ModelSpec
from safetrain.tasks.causal_lm import BAD_CHAT, CausalLM, chat_columns
from safetrain.tasks.core.base import as_setting
from safetrain.tasks.core.batch import IGNORED, Batch, stack
from safetrain.tasks.media.files import (
    UNREADABLE,
    file_of,
    load_processor,
    media_column,
    media_columns,
    require_reader,
)
from safetrain.tasks.media.image_chats import (
    CODE,
    IMAGES,
    RENDERED,
    ImageChatEncoding,
    ImageTemplate,
    image_file,
    image_stamps,
)
from safetrain.tasks.media.images import open_image
from safetrain.tasks.preprocessing.causal_rows import PROBLEM
from safetrain.tasks.preprocessing.chat_template import settle_template
from safetrain.tasks.preprocessing.messages import Chat

_CAUSES = (
    BAD_CHAT,
    UNREADABLE,
    Cause(
        "image-placeholders",
        "row has placeholders that do not match its images",
        "rows have placeholders that do not match their images",
        advice="write <image> once for each image, in the questions, or leave all of them out",
    ),
    Cause(
        "sequence-too-long",
        "row would be cut through an image or its question",
        "rows would be cut through an image or their question",
        "the model would get more features than it has image tokens",
        "data.overlong=skip",
        "raise data.max_length, or make the images smaller under model.processor",
    ),
)
_PROBED_IMAGE = (96, 64)


class ImageTextToText(CausalLM):
    name = "image_text_to_text"
    head = Head("AutoModelForImageTextToText", "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING", "words")
    own_settings = frozenset({"media", "target", "system", "train_on", "block_size"})
    can_be_cropped = False
    is_chat = True

    @classmethod
    def is_suggested(cls, data: DataConfig, spec: ModelSpec, source: Source) -> bool:
        """Many such models have a class for text alone too, which rows without images are trained with."""
        if not spec.supports(cls.head):
            return False
        chats = [cell for column in chat_columns(source) for cell in source.sample(column)]
        has_images = data.media or _image_columns(source) or "'type': 'image" in repr(chats)
        return bool(has_images or not spec.supports(CausalLM.head))

    def choose_columns(self, source: Source) -> dict[str, Any]:
        data = self.options.data
        self._load_processor()
        if data.train_on == "all":
            raise usage_error("data.train_on=all would put the image tokens in the loss", "data.train_on=assistant")
        if data.overlong == "truncate_left":
            raise usage_error("data.overlong=truncate_left would cut through the images", "data.overlong=truncate")
        found = _image_columns(source)[:1]
        media = media_column(source, "image", data.media) if data.media else next(iter(found), None)
        usual = chat_columns(source) or named(source.columns, PROMPT_NAMES)[:1]
        text = text_columns(source, data.text or usual or None, (media or "", data.target or ""))
        has_target = (
            data.target or not holds_lists(source, text[0], dict) or named(source.columns, COMPLETION_NAMES[:1])
        )
        is_read = self.labelled and has_target
        target = column_for(source, "data.target", data.target, COMPLETION_NAMES, "the answer") if is_read else None
        return self._without_blocks({"data.text": as_setting(text), "data.target": target, "data.media": media})

    def _load_processor(self) -> None:
        spec = self.spec
        require_reader(self.name, "PIL", "images")
        self._image_token_id = getattr(spec.config, "image_token_id", None)
        if spec.config.is_encoder_decoder or self._image_token_id is None:
            message = f"a {spec.config.model_type} model does not take images as tokens of a chat"
            raise refusal("task-mismatch", message, "choose one that does, such as SmolVLM, LLaVA or Qwen-VL")
        spec.processor = spec.processor or load_processor(spec.settings, "AutoProcessor", "image")
        spec.processor.tokenizer = spec.require_tokenizer()
        images = spec.processor.image_processor
        for key, value in spec.settings.processor.items():
            if not hasattr(images, key):
                guess = nearest(key, images.to_dict())
                fix = f"did you mean model.processor.{guess}?" if guess else "remove it"
                raise usage_error(f"model.processor.{key} is not a field of {type(images).__name__}", fix)
            setattr(images, key, value)

    def roles(self, source: Source) -> dict[str, Role]:
        media = self.options.data.media
        return super().roles(source) | (
            {"media": Role((find_column(source, "data.media", media),), "json")} if media else {}
        )

    def configure(self, splits: Mapping[str, Rows]) -> list[Finding]:
        spec = self.spec
        tokenizer = spec.require_offsets("finding a chat's answers")
        settle_template(tokenizer, spec.settings, needed=False)
        if spec.settings.chat_template or not spec.processor.chat_template:
            spec.processor.chat_template = tokenizer.chat_template
        if not spec.processor.chat_template:
            message = f"{spec.settings.name} has no chat template, which would say where the images go"
            raise refusal(
                "chat-template", message, "set model.chat_template, or choose the model's instruction-tuned kind"
            )
        self._images = ImageTemplate(spec.processor)
        spec.stop_ids = tuple(each for each in (self._images.end_of_turn, tokenizer.eos_token_id) if each is not None)
        return []

    def resolve_max_lengths(self, limits: Limits, prober: Prober) -> list[Finding]:
        return super().resolve_max_lengths(limits, prober) + self._count_features(prober)

    def _count_features(self, prober: Prober) -> list[Finding]:
        """Some models do not compare the two, and quietly use the first features only."""
        from PIL import Image

        core = prober.copy.model.base_model
        if not hasattr(core, "get_image_features"):
            return []
        text = self._images.render(Chat([{"role": "user", "content": "<image>a"}]))
        inputs = self._images.inputs([text], [[Image.new("RGB", _PROBED_IMAGE, "grey")]])
        compute = core.get_image_features
        made = []

        def record(*args: Any, **kwargs: Any) -> Any:
            made.append(compute(*args, **kwargs))
            return made[-1]

        with mock.patch.object(core, "get_image_features", record):
            prober.run(inputs)
        parts = getattr(made[0], "pooler_output", None) if made else None
        if parts is None:
            return []
        features = sum(part.shape[:-1].numel() for part in ([parts] if isinstance(parts, Tensor) else parts))
        tokens = int((inputs["input_ids"] == self._image_token_id).sum())
        if features == tokens:
            return []
        message = f"the processor writes {tokens} tokens for an image, and the model makes {features} features of it"
        fix = "use the processor that belongs to the model, and check model.processor and model.config"
        return [Finding("image-placeholders", "error", message, fix)]

    def encode(self, rows: Rows) -> tuple[Rows, list[Violation]]:
        data = self.options.data
        processor = self.spec.processor
        find = partial(file_of, rows)
        encoding = ImageChatEncoding(
            self._chat_columns(rows),
            self.budget.source,
            cuts=data.overlong == "truncate",
            only_last=data.train_on == "last",
            labelled=self.labelled,
            system=data.system,
            image_token_id=int(self._image_token_id or 0),
            template=self._images,
            find=find,
            with_references=self.has_references,
        )
        stamps = [cache_key([image_stamps(find, row) for row in chunk.to_pylist()]) for chunk in rows.chunks()]
        key = (
            self.tokenizer_key,
            processor.to_json_string(),
            processor.image_processor.to_json_string(),
            processor.chat_template,
        )
        encoded = rows.alone().derive((key, encoding, stamps), encoding.encode)
        return encoded, self._faults(encoded)

    def _unusable(self, rows: Rows) -> list[Violation]:
        def having(code: str) -> Any:
            return rows.where(CODE, lambda array: pc.equal(array, code).fill_null(False), code)

        return [each for cause in _CAUSES for each in rows_with_problem(cause, rows, PROBLEM, having(cause.code))]

    def per_token(self, lists: Sequence[str]) -> list[str]:
        return [name for name in lists if name in ("input_ids", "attention_mask", "labels")]

    def collate(self, rows: Rows, indices: Ints, seed: Sequence[int]) -> Batch:
        """The processor makes the whole batch, since each model stacks its images in its own way."""
        every = [*indices.tolist(), *self._companion(rows, indices)]
        records = [rows.record(index, ["file", RENDERED, IMAGES]) for index in every]
        find = partial(file_of, rows)
        images = [[open_image(image_file(find, each["file"], name)) for name in each[IMAGES]] for each in records]
        made = self._images.inputs([each[RENDERED] for each in records], images, pads_left=not self.labelled)
        shape = made["input_ids"].shape
        arrays = {
            name: (each[:, : self.budget.source] if each.shape == shape else each).numpy()
            for name, each in made.items()
            if isinstance(each, Tensor)
        }
        if self.labelled:
            arrays["labels"] = stack([rows.record(index, ["labels"])["labels"] for index in every], IGNORED)
            arrays["labels"][len(indices) :] = IGNORED
        tokens = arrays["attention_mask"].sum(axis=1) * (np.arange(len(every)) < len(indices))
        return replace(self.batch_of(arrays, tokens, rows, np.array(every)), indices=indices)

    def _companion(self, rows: Rows, indices: Ints) -> list[int]:
        """Returns a row with an image, for a batch that has none. Under FSDP all ranks must run the vision tower."""
        has_images = rows.lengths(IMAGES) > 0
        if has_images[indices].any() or not has_images.any():
            return []
        return [int(np.where(has_images, rows.lengths("input_ids"), np.inf).argmin())]

    def served_ids(self, tokenizer: Tokenizer, raw: Rows, index: int) -> None:
        return None


def _image_columns(source: Source) -> list[str]:
    return media_columns(source, "image") or named(source.columns, IMAGE_NAMES)
