"""Marian with a source budget of 1024 tokens, and 512 positions. `torchrun --nproc-per-node 4` runs it too."""

import tempfile

from transformers import ByT5Tokenizer, DataCollatorForSeq2Seq, MarianConfig, MarianMTModel, Trainer, TrainingArguments

import safetrain

tokenizer = ByT5Tokenizer()
sides = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in (("layers", 1), ("ffn_dim", 32))}
ids = {"pad_token_id": 0, "decoder_start_token_id": 0, "eos_token_id": 1, "forced_eos_token_id": 1}
model = MarianMTModel(MarianConfig(vocab_size=384, d_model=32, max_position_embeddings=512, **sides, **ids))
pairs = [{"translation": {"en": f"Room {i} is free.", "es": f"La sala {i} está libre."}} for i in range(64)]
pairs[37]["translation"]["en"] *= 40


def train(max_length):
    texts = [pair["translation"] for pair in pairs]
    rows = [tokenizer(each["en"], text_target=each["es"], truncation=True, max_length=max_length) for each in texts]
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(folder, num_train_epochs=1, use_cpu=True, disable_tqdm=True)
        return safetrain.guard(Trainer(model, args, DataCollatorForSeq2Seq(tokenizer, model), rows)).train()


try:
    train(max_length=1024)
except safetrain.SafetrainError as error:
    print(error)
print(f"trained; loss {train(safetrain.limits(model).max_length).training_loss:.3f}")
