"""Metrics that no library computes as the tasks need them."""
