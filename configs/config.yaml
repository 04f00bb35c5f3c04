# Hydra's primary config. It sets nothing: the defaults live in safetrain/config/schema.py, and
# `safetrain --cfg job` prints them. Later layers win: defaults, presets, this file (or yours), the command line.
defaults:
  - _self_
  # So that an experiment file can say `override /model: roberta`.
  - model: null
  - data: null
