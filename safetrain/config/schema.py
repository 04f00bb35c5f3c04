"""Every setting, with its type, default and meaning. docs/configuration.md is generated from this file."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _number_as_text(value: Any) -> Any:
    return str(value) if isinstance(value, int) and not isinstance(value, bool) else value


Auto = Literal["auto"]
Text = Annotated[str, BeforeValidator(_number_as_text)]
Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Duration = Positive | Annotated[str, Field(pattern=r"^(\d+(\.\d+)?[smhd]?|\d+:\d\d:\d\d)$")]
Columns = Text | Annotated[list[Text], Field(min_length=1)]
Size = Count | Annotated[str, Field(pattern=r"^\d+(\.\d+)? ?[kKmMgGtT](i?[bB])?$")]
ClassPath = Annotated[str, Field(pattern=r"^\w+(\.\w+)+$")]
FileFormat = Literal[
    "auto", "csv", "tsv", "xlsx", "jsonl", "json", "parquet", "conll", "text", "fasttext", "label_first", "label_last"
]
TaskName = Literal[
    "auto",
    "classification",
    "multilabel",
    "regression",
    "token_classification",
    "question_answering",
    "masked_lm",
    "causal_lm",
    "seq2seq",
    "image_classification",
    "audio_classification",
    "preference",
    "reward",
    "embedding",
    "reranking",
    "speech_to_text",
    "image_text_to_text",
]

# The sections that belong to the task of their name.
TASK_SECTIONS = ("preference", "embedding", "reranking")
# `model=x` is short for `model.name=x`, and so on.
SHORTHANDS = {"model": "name", "data": "path", "adapter": "name", "strategy": "name"}


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        strict=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        serialize_by_alias=True,
    )


class ModelConfig(Section):
    name: Text
    """A preset, a hub id, a folder or a checkpoint of a run; `model=` is short for this."""
    target: Text | None = Field(default=None, alias="_target_")
    """Your own subclass of a transformers model, as `module.Class`, to load the checkpoint into."""
    args: dict[str, Any] = {}
    """`model.args.NAME` is an argument for the constructor of that class, after the config."""
    tokenizer: Text | None = None
    """Another tokenizer than the model's; `none` for tokenised rows that have no tokenizer."""
    revision: Text | None = None
    """A branch, tag or commit on the hub."""
    attention: Text | None = None
    """The attention implementation, such as `eager` or `sdpa`."""
    chat_template: Text | None = None
    """Another chat template than the tokenizer's: a Jinja file, Jinja text, or a model whose template to borrow.
    `none` trains prompts and completions as plain text."""
    pretrained: bool = True
    """`false` builds random weights from the model's config."""
    config: dict[str, Any] = {}
    """`model.config.KEY` sets a field of the Hugging Face config, and is checked against it."""
    processor: dict[str, Any] = {}
    """`model.processor.KEY` sets a field of a vision-language model's image processor, such as `do_image_splitting`."""
    resize_embeddings: bool = False
    """Grow the embedding matrix to fit the tokenizer."""
    quantize: Literal["none", "nf4", "int8"] = "none"
    """Keep the frozen linear layers in 4 or 8 bits, with `adapter=lora` or in `eval` and `predict`."""
    trust_remote_code: bool = False
    """Run code from the model's repository."""
    lr: Positive = 5e-5
    """The rate that `train.lr=auto` picks; small presets raise it."""


class AdapterConfig(Section):
    name: Literal["none", "head", "lora"] = "none"
    """`head` and `lora` freeze the backbone; `adapter=` is short for this."""
    r: Count = 16
    """LoRA's rank."""
    alpha: Positive | Auto = "auto"
    """LoRA's update is scaled by alpha / r. `auto` is twice the rank."""
    dropout: Fraction = 0.0
    """Dropout on the input of each LoRA update."""
    targets: list[Text] = []
    """The endings of the names of the layers to adapt; by default every linear layer of the backbone's blocks."""
    merge: bool = False
    """Export a whole model with the updates added in, and not an adapter."""

    @property
    def is_saved_apart(self) -> bool:
        """Whether the export is an adapter, and not a whole model."""
        return self.name == "lora" and not self.merge


class DataConfig(Section):
    path: Text | Annotated[list[Text | dict[str, Any]], Field(min_length=1)]
    """A preset, a file, a folder, a glob, a URL or a hub id; `data=` is short for this. A list mixes several, and each
    may be `{path: ..., text: ...}` with its own reading keys. `data.1.text=` sets a key of the second."""
    weights: list[Positive] | None = None
    """Each source's share of the training rows, in any unit; by default its size."""
    revision: Text | None = None
    """A branch, tag or commit of a hub data set."""
    subset: Text | None = None
    """One configuration of a hub data set, or the key under which a JSON document holds its rows."""
    split: Text | None = None
    """The split of a folder or hub set to use: by default `train`, and for `eval` and `predict` `test`."""
    validation: Text | None = None
    """A file, a folder, a glob, a split of the data or a key of its JSON document; by default its validation split."""
    test: Text | None = None
    """Likewise. It is scored once, at the end."""
    validation_fraction: Fraction | Auto = "auto"
    """Held out when there is no validation split; 0 for none. `auto` is 10%, at most 5,000 rows."""
    group: Text | None = None
    """A column whose equal values stay on one side of the held-out split."""
    split_seed: Seed = 0
    """Seeds the held-out split."""
    text: Columns | None = None
    """The text column, by name, dotted path or position from 0. A list is joined with line breaks. It also names the
    words to tag, the question, the query, the prompt or the chat."""
    text_pair: Text | None = None
    """The second text of a pair, the context of a question, or a query's positive."""
    negative: Columns | None = None
    """The columns of texts that do not match the query. A cell may hold a list."""
    chosen: Text | None = None
    """The better answer of a pair."""
    rejected: Text | None = None
    """The worse answer."""
    label: Columns | None = None
    """The column of classes, numbers, tags or answers. For `multilabel` it may list columns of 0 and 1."""
    target: Text | None = None
    """The column that a model learns to write: a target, a completion, an answer or a transcript."""
    media: Text | None = None
    """The column of images or audio clips: paths, relative to the table, or the files' bytes."""
    weight: Text | None = None
    """A column of numbers that weigh the rows in the training loss."""
    target_file: Text | None = None
    """Targets, line by line, for a plain text file."""
    validation_target_file: Text | None = None
    """The same for `data.validation`."""
    label_file: Text | None = None
    """Labels, line by line, for a plain text file."""
    validation_label_file: Text | None = None
    """The same for `data.validation`."""
    labels: Columns | None = None
    """Class names in order: a list, a JSON array in a file, or a file with one name a line."""
    label_pattern: Text | None = None
    """A regular expression whose first group takes the label from a media file's name, in place of its folder's."""
    label_separator: Text | None = None
    """What stands between the labels in one `multilabel` cell; by default the one of `,` `;` `|` that occurs."""
    unlabelled: Text | None = None
    """The label that means "no label". Such rows are left out."""
    format: FileFormat = "auto"
    """`auto` goes by the file's extension, then by its contents. The last three are lines of text with their labels."""
    delimiter: Text | None = None
    """One character, or `tab`."""
    quote: Text | None = None
    """One character, or `none` when quotes are only text."""
    header: bool | Auto = "auto"
    """Whether the table's first row names the columns."""
    skip_lines: Natural | Auto = "auto"
    """Lines above the table, such as a title."""
    sheet: Text | None = None
    """A spreadsheet's sheet, by name or position from 0."""
    encoding: Text | None = None
    """By default UTF-8. For a file that is not, it is guessed, and the guess is told."""
    decimal: Literal["auto", "point", "comma"] = "auto"
    """The decimal mark of `regression` labels that are written as text."""
    source_lang: Text | None = None
    """The language to translate from, or the one that is spoken; never guessed."""
    target_lang: Text | None = None
    """The language to translate into."""
    prefix: Text | None = None
    """Text put before each `seq2seq` source, plain prompt or query."""
    separator: Text | None = None
    """Text put after each `causal_lm` prompt; by default a line break, unless the rows bring their own space."""
    system: Text | None = None
    """A system message for chats that have none. The exported chat template adds it too."""
    train_on: Literal["assistant", "last", "all"] = "assistant"
    """What `causal_lm` learns of a chat or a prompt and completion: each answer, the last one, or every token."""
    max_length: Count | Auto = "auto"
    """Tokens a row. `auto` is the smaller of the model's limit and its trained context."""
    max_target_length: Count | Auto = "auto"
    """The same for `seq2seq` targets."""
    max_seconds: Positive = 30.0
    """The length budget of an audio clip."""
    lower_case: bool = False
    """Train on transcripts in lower case."""
    overlong: Literal["truncate", "truncate_left", "skip", "stop"] = "truncate"
    """What happens to raw rows over budget. Targets always lose their end. Contexts, sentences to tag and documents
    are split, and lose nothing."""
    stride: Natural | Auto = "auto"
    """Tokens that two windows on a context share. `auto` is 128, or a third of a smaller budget."""
    block_size: Natural | Auto = "auto"
    """Language modelling joins texts and cuts blocks of this size; 0 keeps each text a row. `auto` is at most 2,048
    for plain text files, and 0 for tables."""
    mask_token_id: Natural | None = None
    """For `masked_lm` without a tokenizer."""
    mask_probability: Annotated[float, Field(gt=0, le=1)] = 0.15
    """The share of tokens that `masked_lm` predicts."""
    cache_dir: Text | None = None
    """Where prepared rows are kept; by default `safetrain` in the user's cache folder."""
    workers: Count | Auto = "auto"
    """Processes of each rank that prepare large data. `auto` is the rank's share of the cores, and at most 16."""

    @property
    def first_path(self) -> str:
        """The path of the only source, or of the first."""
        first = self.path if isinstance(self.path, str) else self.path[0]
        return first if isinstance(first, str) else str(first["path"])


class ChecksConfig(Section):
    bad_rows: Literal["stop", "skip"] = "stop"
    """`skip` trains on the other rows and lists the bad ones in skipped.jsonl."""
    max_bad_fraction: Annotated[float, Field(ge=0, le=1)] = 0.01
    """Skipping still stops above this share of all rows, or when a class vanishes."""
    allow: list[Text] = []
    """Codes to waive; they become notes. A certain crash cannot be waived."""
    fail_on: Literal["error", "warning"] = "error"
    """The least severity that refuses a run."""
    dry_run: bool = True
    """Rehearse on every rank before step 1."""
    non_finite: Literal["stop", "skip"] = "stop"
    """What follows a step whose loss or gradient is NaN or infinite. Its update is never applied."""
    max_skipped_steps: Count = 10
    """With `checks.non_finite=skip`, the run still stops at the next such step after this many."""
    stall_seconds: Annotated[float, Field(ge=1, le=1e6)] | Auto = "auto"
    """With several ranks, how long one may be silent, or all idle, before the job is ended. `auto` is 600, and 120
    for the first test collective."""


class TrainConfig(Section):
    batch_size: Count = 32
    """Rows per optimizer step, over all ranks."""
    micro_batch_tokens: Count | Auto = "auto"
    """Tokens in one forward pass: the memory knob. It never changes the rows of a step. `auto` is 16,384 on CUDA and
    4,096 elsewhere, or less if that would not fit. It shrinks by itself when memory runs out."""
    epochs: Positive = 3
    """Passes over the training rows."""
    max_steps: Count | None = None
    """The number of steps; it replaces `train.epochs`."""
    max_time: Duration | None = None
    """Save and stop before this long has passed since the start: seconds, `90m`, `4h`, `2d` or `03:50:00`."""
    lr: NonNegative | Auto = "auto"
    """The peak learning rate. `auto` is `model.lr`; 1e-3 with `adapter=head`; ten times `model.lr`, up to 1e-3,
    with `adapter=lora`. For `preference` it is a fiftieth of that."""
    optimizer: Literal["adamw", "adafactor", "sgd"] = "adamw"
    """`sgd` has no momentum unless `optimizer.momentum` is set."""
    lr_scale: dict[str, NonNegative] = {}
    """Glob patterns of parameter names, each with a factor on the rate, as in `{classifier:10}`. The last match
    wins."""
    freeze: list[Text] = []
    """Glob patterns of the parameters that are not trained. A module's name stands for all that it holds."""
    freeze_vision: bool = False
    """Do not train or adapt a vision-language model's vision tower."""
    label_smoothing: Fraction = 0.0
    """Smooths class and token targets in the training loss."""
    schedule: Literal["linear", "cosine", "inverse_sqrt", "constant"] = "linear"
    """How the rate falls after warm-up."""
    warmup: NonNegative = 0
    """Steps; below 1, a share of the run."""
    weight_decay: NonNegative = 0
    """Biases and normalisation weights are exempt."""
    max_grad_norm: NonNegative = 1.0
    """Gradients are clipped to this norm; 0 for no clipping."""
    class_weights: Literal["none", "balanced"] | Annotated[list[Positive], Field(min_length=2)] = "none"
    """A weight for each class in the training loss. `balanced` is inverse to the classes' sizes."""
    seed: Seed = 0
    """Seeds new weights, the order of rows, masking and dropout."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Trained weights stay in fp32. `auto` is bf16 on a GPU that has it, and fp32 elsewhere."""
    gradient_checkpointing: bool = False
    """Recompute activations to save memory."""
    deterministic: bool = False
    """Use deterministic GPU kernels, so that a repeated run is bit-identical there too."""
    fast_paths: bool = True
    """Cut steps by length, leave padding out, and run the vocabulary head only on targets, where each is proved to
    give the plain result."""
    compile: bool = False
    """Compile each layer with `torch.compile`. Its batches keep their padding."""

    @property
    def freezes(self) -> bool:
        return bool(self.freeze or self.freeze_vision)

    @property
    def max_seconds(self) -> float | None:
        if not isinstance(self.max_time, str):
            return self.max_time
        if ":" in self.max_time:
            return float(sum(int(part) * 60**n for n, part in enumerate(reversed(self.max_time.split(":")))))
        return float(self.max_time.rstrip("smhd")) * {"m": 60, "h": 3600, "d": 86400}.get(self.max_time[-1], 1)


class PreferenceConfig(Section):
    loss: Literal["auto", "dpo", "orpo", "simpo", "kto"] = "auto"
    """`auto` is `dpo` for pairs, and `kto` for single answers with a thumb up or down."""
    beta: Positive | Auto = "auto"
    """`auto` is 2 for `simpo`, and 0.1 for the others."""
    gamma: NonNegative = 0.5
    """The margin that `simpo` asks for."""
    undesirable_weight: Positive = 1.0
    """What an answer with a thumb down weighs in `kto`, where one with a thumb up weighs 1."""
    reference: Text | None = None
    """The reference model of `dpo` and `kto`; by default the one that training starts from."""


class EmbeddingConfig(Section):
    scale: Positive = 20.0
    """Cosine similarities are multiplied by this: the inverse temperature."""
    dims: list[Count] | None = None
    """Matryoshka widths. The loss is summed over the embedding's first so many numbers, for each."""
    pooling: Literal["auto", "mean", "cls", "max", "lasttoken"] = "auto"
    """`auto` is the model's own; without one, `lasttoken` for a decoder and `mean` for an encoder."""
    document_prefix: Text | None = None
    """Text put before each positive and negative; by default the model's own prompt. `data.prefix` is the query's."""


class RerankingConfig(Section):
    negatives: Count = 4
    """How many negatives are mined for a query that has none."""


class CheckpointConfig(Section):
    every: Count | Auto = "auto"
    """Steps between checkpoints. `auto` is every ten minutes. There is always one at the end and after a signal."""
    keep: Natural = 2
    """How many stay. With 0 none is written, but for the one with which a run under `train.max_time` stops."""
    background: bool | Auto = "auto"
    """Write while training goes on, if main memory has room for a copy. `auto` does so from 1 GB."""


class ExportConfig(Section):
    dtype: Literal["fp32", "bf16", "fp16"] = "fp32"
    """The type of the exported weights."""


class PlanConfig(Section):
    gpus: Count | None = None
    """How many GPUs `safetrain plan` plans for; by default those of this machine."""
    nodes: Count = 1
    """How many machines hold them."""
    gpu_memory: Size | None = None
    """The memory of each GPU, such as `24GB`; by default this machine's. A run plans with it too."""
    host_memory: Size | None = None
    """Likewise, the main memory of each machine."""


class EvalConfig(Section):
    every: Count | Literal["epoch"] = "epoch"
    """Steps between validations. There is always one at the end."""
    metric: Text = "loss"
    """The validation score that picks the best weights and ranks the trials of a sweep. Lower is better for `loss`,
    `perplexity`, `rmse`, `mae`, `wer` and `cer`."""
    keep_best: bool = False
    """Export the weights of the best validation, and not the last."""
    patience: Count | None = None
    """Stop after this many validations in a row with no new best."""
    max_rows: Count | None = None
    """Score a fixed random sample of this many rows in each validation, or in `safetrain eval`."""
    generate: bool | Count | Auto = "auto"
    """Also score a language model by what it writes. `true` does so for every scored row in every validation, and a
    number for that many answers at the end. `auto` is 64; `seq2seq` writes in every validation unless it is `false`."""
    answer_pattern: Text | None = None
    """A regular expression whose last match, or that match's first group, is what `exact_match` compares."""
    metrics: list[Text] = []
    """More scores: built-in names, or `module.function`, which takes the predictions and the references and returns a
    number or a dict of numbers."""
    before: bool = True
    """After training, score the model that it began with too, unless that had new weights."""


class GenerateConfig(Section):
    max_new_tokens: Count | Auto = "auto"
    """`auto` follows the longest training target."""
    num_beams: Count = 1
    """1 is greedy decoding."""
    do_sample: bool | Auto = "auto"
    """Whether `predict` samples, with `train.seed`. `auto` does if one of the next three is set. Scores never do."""
    temperature: Positive | None = None
    """For sampling. This and the next three are by default those of the model's generation config."""
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    """Sample from the likeliest tokens that together have this probability."""
    top_k: Natural | None = None
    """Sample from this many of the likeliest tokens; 0 for all."""
    repetition_penalty: Positive | None = None
    """Above 1, `predict` makes the tokens that a text has already less likely."""

    @property
    def for_scores(self) -> dict[str, Any]:
        """The settings that evaluation generates with, and that an export keeps."""
        return self.model_dump(include={"max_new_tokens", "num_beams"})

    def arguments(self, predicts: bool) -> dict[str, Any]:
        """Returns the arguments of transformers' `generate`."""
        if not predicts:
            return self.for_scores | {"do_sample": False}
        sampling = self.model_dump(include={"temperature", "top_p", "top_k"}, exclude_none=True)
        samples = bool(sampling) if self.do_sample == "auto" else self.do_sample
        penalty = self.model_dump(include={"repetition_penalty"}, exclude_none=True)
        return self.for_scores | penalty | (sampling if samples else {}) | {"do_sample": samples}


class PredictConfig(Section):
    output: Text | None = None
    """A `.jsonl` or `.csv` file; by default `predictions.jsonl` in the run folder."""
    keep: list[Text] = []
    """Input columns to carry over."""
    probabilities: bool = False
    """Also write the probability of every class or tag, as `scores`. `multilabel` always does."""
    thresholds: bool = False
    """For two classes or `multilabel`, decide by the thresholds that training chose on its validation split."""


class AuditConfig(Section):
    folds: Annotated[int, Field(ge=2, le=100)] = 5
    """`safetrain audit` trains this many models, each without one part of the rows."""


class StrategyConfig(Section):
    name: Literal["auto", "ddp", "dp", "fsdp", "zero1", "zero2", "zero3"] = "auto"
    """`auto` is DDP for several ranks, or the stage of a DeepSpeed config. For `eval` and `predict` it is `fsdp` if
    the model fits no single device. `strategy=` is short for this."""
    offload: bool = False
    """Keep the optimizer's state in main memory, and under `fsdp` and `zero3` the weights too."""
    hybrid: bool = False
    """Under `fsdp`, shard within each node and replicate across nodes."""
    deepspeed_config: Text | None = None
    """Your own DeepSpeed JSON, for what safetrain has no key for."""


class Config(Section):
    model: ModelConfig
    adapter: AdapterConfig = AdapterConfig()
    task: TaskName | ClassPath = "auto"
    """`auto` goes by the columns and the model. `module.Class` names your own `safetrain.Task`."""
    data: DataConfig
    collator: dict[str, Any] = {}
    """`collator._target_` names your own collator, a class or a function. Other keys under it are its arguments."""
    checks: ChecksConfig = ChecksConfig()
    train: TrainConfig = TrainConfig()
    preference: PreferenceConfig = PreferenceConfig()
    embedding: EmbeddingConfig = EmbeddingConfig()
    reranking: RerankingConfig = RerankingConfig()
    optimizer: dict[str, Any] = {}
    """`optimizer._target_` names any torch optimizer. Other keys are its arguments, or those of `train.optimizer`."""
    callbacks: list[ClassPath | dict[str, Any]] = []
    """Your own `safetrain.Callback` classes, each as `module.Class` or as `{_target_: module.Class, ARGUMENT: ...}`."""
    checkpoint: CheckpointConfig = CheckpointConfig()
    resume: Text = "auto"
    """`auto` continues the run in the folder if there is one, `never` starts again, and `must` refuses to. A
    checkpoint's path continues from there, and also accepts corrected data."""
    trackers: list[Literal["tensorboard", "mlflow", "wandb"]] = []
    """Any of `tensorboard`, `mlflow` and `wandb`, each an extra of that name. Their own variables say where to."""
    eval: EvalConfig = EvalConfig()
    export: ExportConfig = ExportConfig()
    plan: PlanConfig = PlanConfig()
    generate: GenerateConfig = GenerateConfig()
    predict: PredictConfig = PredictConfig()
    audit: AuditConfig = AuditConfig()
    strategy: StrategyConfig = StrategyConfig()
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """`auto` takes CUDA, then MPS, then the CPU."""
    nproc: Count | Auto = "auto"
    """Ranks to start when no launcher did. `auto` is one for each visible GPU, or 1 under `strategy=dp`."""
    output_dir: Text | None = None
    """The run folder; by default `hydra.run.dir` if you set that, or else `outputs/<model>-<data>-<hash>`."""

    @property
    def writes_checkpoints(self) -> bool:
        return self.checkpoint.keep > 0 or self.train.max_time is not None

    def updated(self, settings: dict[str, Any]) -> "Config":
        """A copy in which the dotted keys of `settings` have new values."""
        tree = self.model_dump()
        for key, value in settings.items():
            section, _, name = key.rpartition(".")
            (tree[section] if section else tree)[name] = value
        return Config.model_validate(tree)
