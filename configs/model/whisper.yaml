# Sound, 8M parameters in the encoder, which is all that classification uses.
name: openai/whisper-tiny
lr: 1.0e-4
