# Hydra's primary config. It sets nothing: the defaults live in safetrain/config/schema.py, and
# `safetrain --cfg job` prints them. Later layers win: defaults, presets, this file (or yours), the command line.
defaults:
  - _self_
