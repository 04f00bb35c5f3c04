"""Hydra config files, installed as safetrain.configs."""
