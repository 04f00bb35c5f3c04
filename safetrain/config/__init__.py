"""Hydra composition and the typed schema. No DictConfig leaves this package."""
