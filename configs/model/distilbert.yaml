# Encoder, 67M parameters.
name: distilbert/distilbert-base-uncased
