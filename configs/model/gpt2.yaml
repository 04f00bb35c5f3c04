# Decoder, 124M parameters.
name: openai-community/gpt2
