"""Limits must equal what the real model does, at L and at L + 1."""

import pytest
import torch
import transformers as hf

from benchmarks import architectures
from safetrain.models.probing.probe import find_limits
from safetrain.models.probing.prober import Prober
from safetrain.tasks.classification import Classification
from safetrain.tasks.masked_lm import MaskedLM
from safetrain.tasks.seq2seq import Seq2Seq
from tests.support import models

SMALL = {"vocab_size": 64, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
WIDTHS = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
ENCODER = {**SMALL, **WIDTHS, "intermediate_size": 16, "max_position_embeddings": 40}
SIDES = {
    f"{s}_{k}": v for s in ("encoder", "decoder") for k, v in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 8))
}
SEQ2SEQ = {**SMALL, **SIDES, "d_model": 16, "decoder_start_token_id": 2}
CASES = {
    "bert": (MaskedLM, ENCODER, 40, None),
    "roberta": (MaskedLM, ENCODER, 38, None),
    "mpnet": (Classification, ENCODER, 38, None),
    "distilbert": (Classification, {**SMALL, **WIDTHS, "hidden_dim": 8, "max_position_embeddings": 40}, 40, None),
    "longformer": (MaskedLM, {**ENCODER, "pad_token_id": 9, "attention_window": 4}, 30, None),
    "modernbert": (MaskedLM, {**ENCODER, "cls_token_id": 0, "sep_token_id": 2}, None, None),
    "gpt2": (Classification, {**SMALL, **WIDTHS, "n_positions": 40}, 40, None),
    "opt": (Classification, {**SMALL, **WIDTHS, "ffn_dim": 8, "max_position_embeddings": 40}, 40, None),
    "gptj": (Classification, {**SMALL, **WIDTHS, "n_positions": 40, "rotary_dim": 4}, 40, None),
    "ctrl": (Classification, {**SMALL, **WIDTHS, "n_positions": 40, "dff": 8}, 40, None),
    "mpt": (Classification, {**SMALL, **WIDTHS, "max_seq_len": 40}, 40, None),
    "llama": (Classification, ENCODER, None, None),
    "bart": (Seq2Seq, {**SEQ2SEQ, "max_position_embeddings": 40}, 40, 40),
    "marian": (Seq2Seq, {**SEQ2SEQ, "max_position_embeddings": 40}, 40, 40),
    "m2m_100": (Seq2Seq, {**SEQ2SEQ, "max_position_embeddings": 40}, None, None),
    "t5": (Seq2Seq, {**SMALL, **WIDTHS, "d_kv": 8, "d_ff": 8, "decoder_start_token_id": 1}, None, None),
    "led": (
        Seq2Seq,
        {
            **SEQ2SEQ,
            "max_encoder_position_embeddings": 4096,
            "max_decoder_position_embeddings": 30,
            "attention_window": 64,
        },
        4096,
        30,
    ),
}


def prober_of(config, head):
    return Prober.from_config(config, head, getattr(hf, head.auto_class).from_config)


def runs(model, head, length=8, target_length=8, token=5):
    ids = torch.full((1, length), token)
    labels = torch.full((1, target_length if model.config.is_encoder_decoder else length), 5)
    try:
        with torch.no_grad():
            model(input_ids=ids, labels=labels if head.labels_per_token else torch.tensor([0]))
    except (IndexError, RuntimeError, ValueError):
        return False
    return True


@pytest.mark.parametrize("name", CASES)
def test_limits_agree_with_the_real_model(name):
    task, settings, length, target_length = CASES[name]
    config = hf.AutoConfig.for_model(name, **settings)
    model = getattr(hf, task.head.auto_class).from_config(config).eval()

    limits = find_limits(prober_of(config, task.head), [], 40)

    assert (limits.max_length, limits.max_target_length) == (length, target_length)
    assert runs(model, task.head, length=length or 200, target_length=target_length or 200)
    assert length is None or not runs(model, task.head, length=length + 1)
    assert target_length is None or not runs(model, task.head, target_length=target_length + 1)
    assert limits.values["input_ids"].limit == 64
    assert (runs(model, task.head, token=63), runs(model, task.head, token=64)) == (True, False)
    assert limits.values["labels"].limit == (64 if task.head.labels_per_token else 2)


def test_each_input_is_tied_to_its_table():
    prober = prober_of(models.bert_config(type_vocab_size=3), MaskedLM.head)

    values = find_limits(prober, ["token_type_ids", "position_ids", "attention_mask"], 32).values

    assert {name: (bound.table, bound.limit) for name, bound in values.items()} == {
        "input_ids": ("embeddings.word_embeddings", 64),
        "token_type_ids": ("embeddings.token_type_embeddings", 3),
        "position_ids": ("embeddings.position_embeddings", 32),
        "labels": ("cls.predictions.decoder", 64),
    }


def test_a_decoder_with_its_own_vocabulary_has_its_own_limit():
    config = models.marian_config(decoder_vocab_size=20, share_encoder_decoder_embeddings=False)

    values = find_limits(prober_of(config, Seq2Seq.head), [], 512).values

    assert (values["input_ids"].limit, values["labels"].limit) == (64, 20)


def test_the_weightless_copy_of_a_large_model_holds_no_weights_and_draws_no_random_numbers():
    before = torch.get_rng_state()

    prober = prober_of(hf.OPTConfig(hidden_size=4096, ffn_dim=16384, num_attention_heads=32), Classification.head)

    assert find_limits(prober, [], 2048).max_length == 2048
    assert sum(parameter.untyped_storage().nbytes() for parameter in prober.copy.model.parameters()) < 10_000
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("name", ["albert", "big_bird", "bloom", "deberta-v2", "fnet", "mbart", "mixtral", "xlnet"])
def test_the_python_interface_is_exact_on_a_sample_of_architectures(name):
    assert architectures.result(name, architectures.heads_of(name)[0]).startswith("exact")
