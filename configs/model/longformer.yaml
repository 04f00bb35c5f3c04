# Encoder, 149M parameters, 4,096 tokens.
name: allenai/longformer-base-4096
