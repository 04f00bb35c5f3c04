# Encoder-decoder, 60M parameters.
name: google-t5/t5-small
lr: 3.0e-4
