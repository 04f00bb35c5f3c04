"""Training a part of a model: its head, or LoRA updates beside its frozen weights."""

from pathlib import Path
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from safetrain.config.overrides import exists
from safetrain.config.schema import AdapterConfig
from safetrain.findings import usage_error
from safetrain.findings.text import listed
from safetrain.models.hub import HfModel, adapter_base, location
from safetrain.models.spec import Head, ModelSpec

# peft's name for each head that its AutoPeftModel classes know.
_PEFT_TASKS = {
    "AutoModelForSequenceClassification": "SEQ_CLS",
    "AutoModelForTokenClassification": "TOKEN_CLS",
    "AutoModelForQuestionAnswering": "QUESTION_ANS",
    "AutoModelForCausalLM": "CAUSAL_LM",
    "AutoModelForSeq2SeqLM": "SEQ_2_SEQ_LM",
}
_LINEAR = (nn.Linear, Conv1D)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d)


def adapt(model: HfModel, new: list[str], spec: ModelSpec, head: Head, adapter: AdapterConfig) -> HfModel:
    """`new` names the weights that the checkpoint did not fill.

    They are trained, as is a embedding matrix that has grown.
    """
    if adapter.name == "none":
        return model
    if hasattr(model, "freeze_feature_encoder"):
        model.freeze_feature_encoder()  # Otherwise it asks for the audio's gradient, through every frozen layer.
    if adapter.name == "head":
        _untie_output(model)
        fresh = {id(model.get_parameter(name)) for name in new}
        for parameter in (each for part in _backbone(model) for each in part.parameters() if id(each) not in fresh):
            parameter.requires_grad_(False)
    else:
        model = _with_lora(model, new, spec, head, adapter)
    for table in (model.get_input_embeddings(), model.get_output_embeddings()) if spec.resized_from else ():
        if table is not None:
            table.requires_grad_(True)
    return model


def merge_saved_adapter(model: HfModel, folder: str) -> tuple[HfModel, set[str]]:
    """The model with a saved adapter added in, and the names of the weights that the adapter held whole."""
    import peft

    saved = {name.removeprefix("base_model.model.") for name in peft.load_peft_weights(folder, device="cpu")}
    merged = peft.PeftModel.from_pretrained(model, folder, torch_device="cpu").merge_and_unload()
    vars(merged).pop("peft_config", None)
    return merged, saved


def _backbone(model: HfModel) -> list[nn.Module]:
    if model.base_model is not model:
        return [model.base_model]
    return [
        part for part in model.children() if any(isinstance(m, nn.ModuleList | nn.Embedding) for m in part.modules())
    ]


def _untie_output(model: HfModel) -> None:
    """A language model's head is often its embedding matrix. It gets a copy, so that the table can stay as it is."""
    output = model.get_output_embeddings()
    if output is None or not any(output.weight is each for part in _backbone(model) for each in part.parameters()):
        return
    output.weight = nn.Parameter(output.weight.detach().clone())
    # Where the flag ties other weights too it has to stay; transformers does not tie two saved weights that differ.
    if len(model.all_tied_weights_keys) == 1:
        model.config.tie_word_embeddings = False


def _with_lora(model: HfModel, new: list[str], spec: ModelSpec, head: Head, adapter: AdapterConfig) -> HfModel:
    import peft

    if adapter_base(spec.settings) and not adapter.merge:
        raise usage_error(
            f"{spec.settings.name} is an adapter, and another cannot be saved on it", "adapter.merge=true"
        )
    whole = _trained_whole(model, new, head)
    # peft saves whole modules, and has no place for a weight that stands beside other modules.
    loose = {name: model.get_parameter(name) for name in new if not _is_within(name, whole)}
    if loose and not adapter.merge:
        message = f"an adapter cannot hold the new weight {next(iter(loose))}, which is in no layer of its own"
        raise usage_error(message, "adapter.merge=true")
    layers = {name: module for name, module in model.named_modules() if not _is_within(name, whole)}
    targets = _asked_targets(layers, adapter.targets) if adapter.targets else _usual_targets(model, layers)
    settings: dict[str, Any] = {
        "r": adapter.r,
        "lora_alpha": 2 * adapter.r if adapter.alpha == "auto" else adapter.alpha,
        "lora_dropout": adapter.dropout,
        "fan_in_fan_out": isinstance(layers[targets[0]], Conv1D),
    }
    config = peft.LoraConfig(
        task_type=_PEFT_TASKS.get(head.auto_class), target_modules=targets, modules_to_save=whole or None, **settings
    )
    adapted = peft.get_peft_model(model, config, revision=spec.settings.revision)
    for parameter in loose.values():
        parameter.requires_grad_(True)
    # The adapter must find its base from any working folder.
    base = location(spec.settings.name)
    adapted.peft_config["default"].base_model_name_or_path = str(Path(base).resolve()) if exists(base) else base
    return adapted


def _trained_whole(model: HfModel, new: list[str], head: Head) -> list[str]:
    """The head, unless it is a language model's, and any new layer."""
    backbone = _backbone(model)
    heads = [
        name for name, part in model.named_children() if part not in backbone and any(True for _ in part.parameters())
    ]
    heads = [] if head.is_lm_head else heads
    owners = dict.fromkeys(name.rpartition(".")[0] for name in new)
    leaves = [name for name in owners if not any(True for _ in model.get_submodule(name).children())]
    return [*heads, *(name for name in leaves if not _is_within(name, heads))]


def _usual_targets(model: HfModel, layers: dict[str, nn.Module]) -> list[str]:
    backbone = [module for part in _backbone(model) for module in part.modules()]
    stacks = [module for module in backbone if isinstance(module, nn.ModuleList | nn.Sequential)]
    inside = {module for part in stacks or backbone for module in part.modules()}
    for kinds in (_LINEAR, _CONVOLUTIONS):
        names = [name for name, module in layers.items() if module in inside and isinstance(module, kinds)]
        # peft cannot merge a grouped convolution.
        names = [name for name in names if getattr(layers[name], "groups", 1) == 1]
        if names:
            return names
    raise usage_error("this model has no layer that LoRA can adapt", "adapter=none")


def _asked_targets(layers: dict[str, nn.Module], endings: list[str]) -> list[str]:
    """peft is content if one of the names matches, and ignores the misspelt rest."""
    able = [name for name, module in layers.items() if isinstance(module, (*_LINEAR, *_CONVOLUTIONS))]
    matches = {ending: [name for name in able if f".{name}".endswith(f".{ending}")] for ending in endings}
    unknown = [ending for ending, names in matches.items() if not names]
    if unknown:
        known = listed(dict.fromkeys(name.rpartition(".")[2] for name in able), 16)
        raise usage_error(
            f"adapter.targets names {unknown[0]}, which is no layer of the backbone", f"choose from {known}"
        )
    return list(dict.fromkeys(name for names in matches.values() for name in names))


def _is_within(name: str, parents: list[str]) -> bool:
    return any(f"{name}.".startswith(f"{parent}.") for parent in parents)
