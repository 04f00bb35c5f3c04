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

# `model=x` is short for `model.name=x`, and so on.
SHORTHANDS = {"model": "name", "data": "path", "adapter": "name", "strategy": "name"}


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class ModelConfig(Section):
    name: Text
    """A preset, a hub id or a folder; `model=` is short for this."""
    tokenizer: Text | None = None
    """Another tokenizer than the model's; `none` for tokenised rows that have no tokenizer."""
    revision: Text | None = None
    """A branch, tag or commit on the hub."""
    attention: Text | None = None
    """The attention implementation, such as `eager` or `sdpa`."""
    pretrained: bool = True
    """`false` builds random weights from the model's config."""
    config: dict[str, Any] = {}
    """`model.config.KEY` sets a field of the Hugging Face config, and is checked against it."""
    resize_embeddings: bool = False
    """Grow the word table to fit the tokenizer."""
    trust_remote_code: bool = False
    """Run code from the model's repository."""
    lr: Positive = 5e-5
    """The rate that `train.lr=auto` picks; small presets raise it."""


class AdapterConfig(Section):
    name: Literal["none", "head"] = "none"
    """`head` freezes the backbone; `adapter=` is short for this."""


class DataConfig(Section):
    path: Text
    """A preset, a file or a `save_to_disk` folder; `data=` is short for this."""
    split: Text | None = None
    """The split of a folder to train on, if not `train`."""
    validation: Text | None = None
    """A file, a folder, or a split of the data folder; by default that folder's validation split."""
    test: Text | None = None
    """Likewise. It is scored once, at the end."""
    validation_fraction: Fraction | Auto = "auto"
    """Held out when there is no validation split; 0 for none. `auto` is 10%, at most 5,000 rows."""
    group: Text | None = None
    """A column whose equal values stay on one side of the held-out split."""
    split_seed: Seed = 0
    """Seeds the held-out split."""
    text: Text | Annotated[list[Text], Field(min_length=1)] | None = None
    """The text column, by name, dotted path or position from 0. A list is joined with line breaks."""
    text_pair: Text | None = None
    """The second text of a pair."""
    label: Text | None = None
    """The class column."""
    target: Text | None = None
    """The column that a `seq2seq` model learns to write."""
    target_file: Text | None = None
    """Targets, line by line, for a plain text file."""
    validation_target_file: Text | None = None
    """The same for `data.validation`."""
    labels: Annotated[list[Text], Field(min_length=1)] | Text | None = None
    """Class names in order: a list, a JSON array in a file, or a file with one name a line."""
    unlabelled: Text | None = None
    """The label that means "no label". Such rows are left out."""
    format: Literal["auto", "csv", "tsv", "jsonl", "parquet", "text"] = "auto"
    """`auto` goes by the file's ending, then by its contents."""
    delimiter: Text | None = None
    """One character, or `tab`."""
    quote: Text | None = None
    """One character, or `none` when quotes are only text."""
    header: bool | Auto = "auto"
    """Whether the first row names the columns."""
    encoding: Text | None = None
    """By default UTF-8, or what a byte-order mark says."""
    source_lang: Text | None = None
    """The language to translate from; never guessed."""
    target_lang: Text | None = None
    """The language to translate into."""
    prefix: Text | None = None
    """Text put before each `seq2seq` source."""
    max_length: Count | Auto = "auto"
    """Tokens a row. `auto` is the smaller of the model's limit and its trained context."""
    max_target_length: Count | Auto = "auto"
    """The same for `seq2seq` targets."""
    overlong: Literal["truncate", "truncate_left", "skip", "stop"] = "truncate"
    """What happens to raw rows over budget. Targets always lose their end."""
    block_size: Natural | Auto = "auto"
    """`masked_lm` joins texts and cuts blocks of this size; 0 keeps each text a row. `auto` is at most 2,048 for
    plain text files, and 0 for tables."""
    mask_token_id: Natural | None = None
    """For `masked_lm` without a tokenizer."""
    mask_probability: Annotated[float, Field(gt=0, le=1)] = 0.15
    """The share of tokens that `masked_lm` predicts."""
    cache_dir: Text | None = None
    """Where prepared rows are kept; by default `safetrain` in the user's cache folder."""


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
    stall_seconds: Annotated[float, Field(ge=1, le=1e6)] | Auto = "auto"
    """With several ranks, how long one may be silent, or all idle, before the job is ended. `auto` is 600."""


class TrainConfig(Section):
    batch_size: Count = 32
    """Rows per optimizer step, over all ranks."""
    micro_batch_tokens: Count | Auto = "auto"
    """Padded tokens in one forward pass: the memory knob. It never changes the rows of a step. `auto` is 16,384 on
    CUDA and 4,096 elsewhere."""
    epochs: Positive = 3
    """Passes over the training rows."""
    max_steps: Count | None = None
    """The number of steps; it replaces `train.epochs`."""
    lr: NonNegative | Auto = "auto"
    """The peak learning rate. `auto` is `model.lr`, or 1e-3 with `adapter=head`."""
    optimizer: Literal["adamw", "adafactor", "sgd"] = "adamw"
    """`sgd` has no momentum."""
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    """How the rate falls after warm-up."""
    warmup: NonNegative = 0
    """Steps; below 1, a share of the run."""
    weight_decay: NonNegative = 0
    """Biases and normalisation weights are exempt."""
    max_grad_norm: NonNegative = 1.0
    """Gradients are clipped to this norm; 0 for no clipping."""
    seed: Seed = 0
    """Seeds new weights, the order of rows, masking and dropout."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Weights stay in fp32. `auto` is bf16 on a GPU that has it, and fp32 elsewhere."""
    gradient_checkpointing: bool = False
    """Recompute activations to save memory."""
    deterministic: bool = False
    """Use deterministic GPU kernels, so that a repeated run is bit-identical there too."""


class EvalConfig(Section):
    every: Count | Literal["epoch"] = "epoch"
    """Steps between validations. There is always one at the end."""
    metric: Text = "loss"
    """The validation score that ranks the trials of a sweep. Lower is better for `loss` and `perplexity`."""
    max_rows: Count | None = None
    """Score a fixed random sample of this many validation rows."""


class GenerateConfig(Section):
    max_new_tokens: Count | Auto = "auto"
    """`auto` follows the longest training target."""
    num_beams: Count = 1
    """1 is greedy decoding."""


class StrategyConfig(Section):
    name: Literal["auto", "ddp", "dp", "fsdp", "zero1", "zero2", "zero3"] = "auto"
    """`auto` is DDP for several ranks, or the stage of a DeepSpeed config; `strategy=` is short for this."""
    offload: bool = False
    """Keep the optimizer's state in main memory, and under `fsdp` and `zero3` the weights too."""
    deepspeed_config: Text | None = None
    """Your own DeepSpeed JSON, for what safetrain has no key for."""


class Config(Section):
    model: ModelConfig
    adapter: AdapterConfig = AdapterConfig()
    task: Literal["auto", "classification", "masked_lm", "seq2seq"] = "auto"
    """`auto` goes by the columns and the model."""
    data: DataConfig
    checks: ChecksConfig = ChecksConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    generate: GenerateConfig = GenerateConfig()
    strategy: StrategyConfig = StrategyConfig()
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """`auto` takes CUDA, then MPS, then the CPU."""
    nproc: Count | Auto = "auto"
    """Ranks to start when no launcher did. `auto` is one for each visible GPU, or 1 under `strategy=dp`."""
    output_dir: Text | None = None
    """The run folder; by default `outputs/<model>-<data>-<hash>`."""

    def updated(self, settings: dict[str, Any]) -> "Config":
        """A copy in which the dotted keys of `settings` have new values."""
        tree = self.model_dump()
        for key, value in settings.items():
            section, _, name = key.rpartition(".")
            (tree[section] if section else tree)[name] = value
        return Config.model_validate(tree)
