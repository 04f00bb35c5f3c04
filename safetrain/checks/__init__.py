"""Rules over a model's limits, applied to every row and to every batch."""
