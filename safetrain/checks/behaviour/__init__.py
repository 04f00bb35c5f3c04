"""Experiments on a user's own model and batches."""
