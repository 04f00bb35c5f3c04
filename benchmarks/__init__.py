"""Measurements. Each module is run from the repository's root, as in `python -m benchmarks.faults`."""
