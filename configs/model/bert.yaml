# Encoder, 110M parameters.
name: google-bert/bert-base-uncased
