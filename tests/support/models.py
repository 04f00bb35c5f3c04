"""Tiny random models, saved as a user's would be."""

import json

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SPECIALS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
START, PAD, END, UNKNOWN, MASK = range(5)
WORDS = [f"w{i}" for i in range(59)]
VOCAB = len(SPECIALS) + len(WORDS)
LETTERS = len(SPECIALS) + 1 + 256

_ENCODER = {
    "vocab_size": VOCAB,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 24,
    "pad_token_id": PAD,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}
DROPOUT = ["model.config.hidden_dropout_prob=0.2", "model.config.attention_probs_dropout_prob=0.2"]


def tokenizer(template="<s> $A </s>", pad="<pad>", segments=False):
    backend = Tokenizer(models.WordLevel({token: i for i, token in enumerate(SPECIALS + WORDS)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing(
        single=template, pair=f"{template} $B:1 </s>:1", special_tokens=[("<s>", START), ("</s>", END)]
    )
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        mask_token="<mask>",
        pad_token=pad,
        model_input_names=["input_ids", *(["token_type_ids"] if segments else []), "attention_mask"],
    )


def letters(template="<s> $A </s>", chat_template=None):
    """A token for each byte, so that any text can be encoded and every word has several tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate([*SPECIALS, "<end>", *alphabet])}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = tokenizer(template).backend_tokenizer.post_processor
    names = dict(zip(("bos_token", "pad_token", "eos_token", "unk_token", "mask_token"), SPECIALS, strict=True))
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, extra_special_tokens=["<end>"], chat_template=chat_template, **names
    )


_LETTERS = letters()


def letters_of(ids):
    return _LETTERS.decode(ids)


def llama_config(**changes):
    sizes = {name: value for name, value in _ENCODER.items() if "dropout" not in name}
    rest = {"vocab_size": LETTERS, "bos_token_id": START, "eos_token_id": END, "tie_word_embeddings": True}
    return hf.LlamaConfig(**{**sizes, **rest, "initializer_range": 0.2, **changes})


def vit_config():
    return hf.ViTConfig(
        **{k: v for k, v in _ENCODER.items() if k not in ("vocab_size", "pad_token_id")}, image_size=16, patch_size=8
    )


def wav2vec2_config(**changes):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
    front = {"conv_dim": (8, 8), "conv_stride": (10, 8), "conv_kernel": (20, 8), "classifier_proj_size": 8}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    noise = (
        "hidden_dropout",
        "activation_dropout",
        "attention_dropout",
        "final_dropout",
        "layerdrop",
        "mask_time_prob",
    )
    return hf.Wav2Vec2Config(**{**sizes, **front, **positions, **dict.fromkeys(noise, 0.0), **changes})


def bert_config(**changes):
    return hf.BertConfig(**{**_ENCODER, "max_position_embeddings": 32, **changes})


def roberta_config(**changes):
    return hf.RobertaConfig(**{**_ENCODER, "max_position_embeddings": 34, "type_vocab_size": 1, **changes})


def longformer_config():
    sizes = {"vocab_size": 261, "pad_token_id": 257, "max_position_embeddings": 1026, "attention_window": 32}
    return hf.LongformerConfig(**{**_ENCODER, **sizes})


def marian_config(**changes):
    sides = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
    sizes = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in sides.items()}
    ids = {"pad_token_id": PAD, "decoder_start_token_id": PAD, "eos_token_id": END, "forced_eos_token_id": END}
    rest = {"vocab_size": VOCAB, "d_model": 16, "max_position_embeddings": 512, "dropout": 0.0}
    return hf.MarianConfig(**{**sizes, **ids, **rest, **changes})


def gpt2_config(**changes):
    sizes = {"vocab_size": VOCAB, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32}
    return hf.GPT2Config(**{**sizes, "bos_token_id": END, "eos_token_id": END, **changes})


def save(folder, model_class, config, with_tokenizer=None):
    torch.manual_seed(0)
    model_class(config).save_pretrained(folder)
    if with_tokenizer is not None:
        with_tokenizer.save_pretrained(folder)
    return folder


def save_whisper(folder):
    """It hears one second. Ids after that of `<|notimestamps|>` would be times."""
    chars = letters("$A")
    marks = ["<|en|>", "<|de|>", "<|transcribe|>", "<|translate|>", "<|notimestamps|>"]
    chars.add_tokens(marks, special_tokens=True)
    english, german, transcribe, translate, no_times = chars.convert_tokens_to_ids(marks)
    sides = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
    sizes = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in sides.items()}
    sizes |= {"d_model": 16, "num_mel_bins": 8, "max_source_positions": 50, "max_target_positions": 32}
    ids = {"pad_token_id": PAD, "bos_token_id": END, "eos_token_id": END, "decoder_start_token_id": START}
    config = hf.WhisperConfig(**sizes, **ids, vocab_size=len(chars), begin_suppress_tokens=None, init_std=0.2)
    save(folder, hf.WhisperForConditionalGeneration, config, chars)
    hf.WhisperFeatureExtractor(feature_size=8, chunk_length=1).save_pretrained(folder)
    hf.GenerationConfig(
        **ids,
        is_multilingual=True,
        lang_to_id={"<|en|>": english, "<|de|>": german},
        task_to_id={"transcribe": transcribe, "translate": translate},
        no_timestamps_token_id=no_times,
    ).save_pretrained(folder)
    return folder


def save_ctc(folder):
    """It makes 200 frames a second, and spells in capitals."""
    vocabulary = {token: at for at, token in enumerate(["<pad>", "<s>", "</s>", "<unk>", "|", *"ABCDEFGHILNOWRY'"])}
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    chars = hf.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"))
    save(folder, hf.Wav2Vec2ForCTC, wav2vec2_config(vocab_size=len(vocabulary)), chars)
    hf.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    return folder


IMAGE_TEMPLATE = (
    "<s>{% for m in messages %}[{{ m.role }}]{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<end>\n{% endfor %}"
    "{{ '[assistant]' if add_generation_prompt }}"
)


def save_llava(folder, patch_size=8):
    """An image has four features, and as many tokens unless the processor gets another `patch_size`."""
    chars = letters("<s> $A")
    chars.add_tokens(["<image>"], special_tokens=True)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
    vision = hf.CLIPVisionConfig(**sizes, image_size=16, patch_size=8)
    text = llama_config(vocab_size=len(chars), tie_word_embeddings=False)
    config = hf.LlavaConfig(vision_config=vision, text_config=text, image_token_index=LETTERS, vision_feature_layer=-1)
    images = hf.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
    processor = hf.LlavaProcessor(images, chars, patch_size, "default", IMAGE_TEMPLATE, num_additional_image_tokens=1)
    return save(folder, hf.LlavaForConditionalGeneration, config, processor)
