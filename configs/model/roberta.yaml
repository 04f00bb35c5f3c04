# Encoder, 125M parameters.
name: FacebookAI/roberta-base
