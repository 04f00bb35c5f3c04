"""Tiny random models, saved as a user's would be."""

import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers, processors

SPECIALS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
START, PAD, END, UNKNOWN, MASK = range(5)
WORDS = [f"w{i}" for i in range(59)]
VOCAB = len(SPECIALS) + len(WORDS)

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
