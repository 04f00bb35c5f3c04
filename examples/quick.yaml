# A config file of your own needs only the keys that it changes:
#   safetrain --config-dir examples --config-name quick
model: google/bert_uncased_L-2_H-128_A-2
data: demo
train:
  lr: 1.0e-3
  schedule: cosine
  warmup: 0.1
