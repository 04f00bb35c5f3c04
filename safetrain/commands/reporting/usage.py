"""The model card's code, which loads an export with plain transformers or peft and runs it on one input."""

from safetrain.config.schema import Config
from safetrain.models.serving import loading_code
from safetrain.tasks.causal_lm import CausalLM
from safetrain.tasks.core.base import BaseTask
from safetrain.tasks.custom import Task
from safetrain.tasks.embedding import Embedding
from safetrain.tasks.preferences.compared_answers import ComparedAnswers

_HERE = "."
_TEXT = "Your text goes here."
_SECOND = "And a second text here."
_TOKENIZER = "tokenizer = transformers.AutoTokenizer.from_pretrained(path)"
_LOGITS = "logits = model(**inputs).logits[0]"
_TOP_CLASS = [_LOGITS, "print(model.config.id2label[int(logits.argmax())], float(logits.softmax(-1).max()))"]
_IMAGE = ["from PIL import Image", 'image = Image.new("RGB", (224, 224))  # Or Image.open(FILE).convert("RGB").']
_AUDIO = [
    "extractor = transformers.AutoFeatureExtractor.from_pretrained(path)",
    "clip = torch.randn(extractor.sampling_rate).numpy()  # Put your own samples here: mono, at that rate.",
    'inputs = extractor(clip, sampling_rate=extractor.sampling_rate, return_tensors="pt")',
]
_NEW_TOKENS = 'written[0, inputs["input_ids"].shape[1] :]'
# What follows once `inputs` are there.
_OUTPUTS = {
    "classification": _TOP_CLASS,
    "image_classification": _TOP_CLASS,
    "audio_classification": _TOP_CLASS,
    "multilabel": [_LOGITS, "print([model.config.id2label[at] for at, logit in enumerate(logits) if logit > 0])"],
    "regression": [_LOGITS, "print(float(logits))"],
    "reward": [_LOGITS, "print(float(logits))"],
    "reranking": [_LOGITS, "print(float(logits.sigmoid()))"],
    "token_classification": [
        _LOGITS,
        "print([model.config.id2label[tag] for tag in logits.argmax(-1).tolist()])  # One for each token.",
    ],
    "question_answering": [
        "output = model(**inputs)",
        "start = int(output.start_logits.argmax())",
        "end = start + int(output.end_logits[0, start:].argmax())",
        'print(tokenizer.decode(inputs["input_ids"][0, start : end + 1]))',
    ],
    "masked_lm": [_LOGITS, 'print(logits[inputs["input_ids"][0] == mask_id].argmax(-1).tolist())'],
}
_POOLED = {"mean": "states.mean(0)", "cls": "states[0]", "max": "states.amax(0)", "lasttoken": "states[-1]"}


def usage_code(task: BaseTask, config: Config) -> str:
    """It runs as it is in the export's folder. With a user's own task or extra inputs, it only loads the model."""
    parts = [["import torch", "import transformers"], _loading(task, config)]
    if not isinstance(task, Task) and not task.numbers.inputs:
        parts += [_inputs(task), _outputs(task)]
    return "\n\n".join("\n".join(lines) for lines in parts)


def _loading(task: BaseTask, config: Config) -> list[str]:
    settings = config.model
    if config.adapter.is_saved_apart:
        lines = loading_code(_HERE, task.head, settings)
    else:
        module, _, name = (settings.target or f"transformers.{task.head.auto_class}").rpartition(".")
        arguments = "".join(f", {key}={value!r}" for key, value in settings.args.items())
        arguments += ", trust_remote_code=True" * settings.trust_remote_code
        lines = [f"import {module}"] if settings.target else []
        lines += [f"path = {_HERE!r}", f"model = {module}.{name}.from_pretrained(path{arguments})"]
    return [*lines, "model.eval().requires_grad_(False)"]


def _inputs(task: BaseTask) -> list[str]:
    if task.name == "image_classification":
        processor = "processor = transformers.AutoImageProcessor.from_pretrained(path)"
        return [*_IMAGE, processor, 'inputs = processor(image, return_tensors="pt")']
    if task.name == "image_text_to_text":
        parts = f'[{{"type": "image", "image": image}}, {{"type": "text", "text": "{_TEXT}"}}]'
        return [*_IMAGE, "tokenizer = transformers.AutoProcessor.from_pretrained(path)", *_chat(parts, None)]
    if not task.head.reads_text:
        return _AUDIO
    if task.spec.tokenizer is None:
        ids = 'inputs = {"input_ids": torch.tensor([[0, 1, 2]])}  # Put the ids of your own tokenizer here.'
        return [ids, f"mask_id = {task.options.data.mask_token_id}"] if task.name == "masked_lm" else [ids]
    return [_TOKENIZER, *_text_inputs(task)]


def _text_inputs(task: BaseTask) -> list[str]:
    data = task.options.data
    if isinstance(task, CausalLM | ComparedAnswers) and task.is_chat:
        return _chat(f'"{_TEXT}"', _SECOND if task.name == "reward" else None)
    text = repr((data.prefix or "") + _TEXT + (data.separator or ""))
    lines = []
    if task.name == "masked_lm":
        lines = [f"mask_id = {'tokenizer.mask_token_id' if data.mask_token_id is None else data.mask_token_id}"]
        text = 'f"Your text {tokenizer.decode([mask_id])} here."'
    elif task.name == "reward":
        text = f'{text} + "{_SECOND}" + (tokenizer.eos_token or "")'
    elif task.name == "token_classification":
        text += ".split(), is_split_into_words=True"
    elif data.text_pair and not isinstance(task, Embedding):
        text += f", {_SECOND!r}"
    cut = f", truncation=True, max_length={task.budget.source}" if task.budget.source else ""
    segments = "" if "token_type_ids" in task.input_names else ", return_token_type_ids=False"
    return [*lines, f'inputs = tokenizer({text}{cut}{segments}, return_tensors="pt")']


def _chat(question: str, answer: str | None) -> list[str]:
    reply = f', {{"role": "assistant", "content": "{answer}"}}' if answer else ""
    options = "add_generation_prompt=True, " * (answer is None) + 'tokenize=True, return_dict=True, return_tensors="pt"'
    return [
        f'messages = [{{"role": "user", "content": {question}}}{reply}]',
        f"inputs = tokenizer.apply_chat_template(messages, {options})",
    ]


def _outputs(task: BaseTask) -> list[str]:
    has_tokenizer = task.spec.tokenizer is not None
    if task.name in _OUTPUTS:
        lines = _OUTPUTS[task.name]
        return lines if has_tokenizer else [line.replace("tokenizer.decode", "") for line in lines]
    if isinstance(task, Embedding):
        pooled = f"print(torch.nn.functional.normalize({_POOLED[task.pooling]}, dim=0))"
        return ["states = model(**inputs).last_hidden_state[0]", pooled]
    lines = [] if task.head.reads_text else [_TOKENIZER]
    if not task.generates:  # CTC.
        return [*lines, _LOGITS, "print(tokenizer.decode(logits.argmax(-1)))"]
    lines.append(f"written = model.generate(**inputs, max_new_tokens={_new_tokens(task)}, do_sample=False)")
    ids = "written[0]" if task.spec.config.is_encoder_decoder else _NEW_TOKENS
    return [*lines, f"print(tokenizer.decode({ids}, skip_special_tokens=True))" if has_tokenizer else f"print({ids})"]


def _new_tokens(task: BaseTask) -> str:
    """A decoder's prompt and answer share its context."""
    most = task.options.generate.max_new_tokens
    context = task.spec.context_length
    if task.spec.config.is_encoder_decoder or not context or int(most) < context / 2:
        return str(most)
    return f'min({most}, {context} - inputs["input_ids"].shape[1])'
