# Encoder, 23M parameters: quick on a CPU.
name: sentence-transformers/all-MiniLM-L6-v2
lr: 2.0e-4
