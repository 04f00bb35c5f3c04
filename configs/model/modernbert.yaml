# Encoder, 150M parameters, 8,192 tokens.
name: answerdotai/ModernBERT-base
