# Decoder, 135M parameters.
name: HuggingFaceTB/SmolLM2-135M-Instruct
lr: 1.0e-4
