"""`safetrain.limits` against real forward passes, on a tiny model of each text architecture that transformers has.

python -m benchmarks.architectures [MODEL_TYPE ...]
"""

import sys
import warnings
from collections import Counter

import torch
import transformers as hf
from accelerate import init_empty_weights
from transformers.models.auto import modeling_auto

import safetrain

HEADS = {
    "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForMaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForSequenceClassification": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
}
POSITIONS = 96
SHORT = 16
MOST_PARAMETERS = 20_000_000
SIZES = {
    32: "hidden_size d_model n_embd dim emb_dim embedding_size word_embed_proj_dim d_embed pooler_hidden_size "
    "intermediate_size d_ff ffn_dim dff n_inner d_inner hidden_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size "
    "moe_intermediate_size shared_expert_intermediate_size input_embedding_size output_embedding_size",
    2: "num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads decoder_attention_heads "
    "num_key_value_heads num_encoder_attention_heads num_decoder_attention_heads num_hidden_layers n_layer n_layers "
    "num_layers encoder_layers decoder_layers num_decoder_layers num_encoder_layers num_experts_per_tok",
    4: "num_experts num_local_experts n_routed_experts",
    8: "rotary_dim attention_window",
    16: "head_dim d_kv d_head",
    128: "vocab_size decoder_vocab_size src_vocab_size tgt_vocab_size entity_vocab_size",
    POSITIONS: "max_position_embeddings n_positions max_seq_len max_encoder_position_embeddings "
    "max_decoder_position_embeddings max_target_positions",
}
IDS = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2, "decoder_start_token_id": 2, "sep_token_id": 2}


def tiny(model_type, auto_class):
    """None for a model of several parts, or one that these sizes do not make small."""
    usual = hf.AutoConfig.for_model(model_type)
    if set(usual.sub_configs) - {"attn_config", "ffn_config"}:
        return None
    fields = usual.to_dict()
    settings = {
        key: size for size, keys in SIZES.items() for key in keys.split() if key in fields and fields[key] != -1
    }
    settings |= {key: value for key, value in IDS.items() if key in fields or key == "pad_token_id"}
    settings |= {"decoder_start_token_id": 2} if usual.is_encoder_decoder else {}
    config = hf.AutoConfig.for_model(model_type, **settings)
    with init_empty_weights():
        if getattr(hf, auto_class).from_config(config).num_parameters() > MOST_PARAMETERS:
            return None
    return getattr(hf, auto_class).from_config(config).eval()


def batch_of(auto_class, model, length=SHORT, target_length=SHORT):
    ids = torch.arange(length)[None] % 90 + 10
    ids[0, -1] = 2
    labels = torch.full((1, target_length), 9) if model.config.is_encoder_decoder else ids.clone()
    labels = torch.tensor([0]) if auto_class.endswith("Classification") else labels
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}


def runs(auto_class, model, **lengths):
    try:
        with torch.no_grad():
            model(**batch_of(auto_class, model, **lengths))
    except Exception:
        return False
    return True


def result(model_type, auto_class):
    try:
        model = tiny(model_type, auto_class)
    except Exception:
        model = None
    if model is None or not runs(auto_class, model):
        return "not built"
    try:
        limits = safetrain.limits(model)
    except safetrain.SafetrainError:
        report = safetrain.check(model, [batch_of(auto_class, model)], collator=lambda rows: rows[0])
        says_so = "limits-unknown" in [each.code for each in report.findings] and report.dry_runs != ["not run"]
        return "not probed, and says so" if says_so else "wrong"
    sides = {"length": limits.max_length}
    sides |= {"target_length": limits.max_target_length} if auto_class == "AutoModelForSeq2SeqLM" else {}
    for side, limit in sides.items():
        if not runs(auto_class, model, **{side: limit or 2 * POSITIONS}):
            return "wrong"
        if limit and runs(auto_class, model, **{side: limit + 1}):
            return "wrong"
    return "exact, finite" if any(sides.values()) else "exact, unbounded"


def heads_of(model_type):
    return [auto_class for auto_class, names in HEADS.items() if model_type in names]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity(hf.logging.CRITICAL)
    order = ["wrong", "not probed, and says so", "exact, finite", "exact, unbounded", "not built"]
    counts = Counter()
    for name in sys.argv[1:] or sorted({name for names in HEADS.values() for name in names}):
        results = {head.removeprefix("AutoModelFor"): result(name, head) for head in heads_of(name)}
        counts[min(results.values(), key=order.index)] += 1  # An architecture is as good as its worst head.
        print(f"{name:<28}{'; '.join(f'{head}: {each}' for head, each in results.items())}", flush=True)
    print("\n" + "\n".join(f"{counts[each]:>4}  {each}" for each in order))
    sys.exit(counts["wrong"] > 0)
