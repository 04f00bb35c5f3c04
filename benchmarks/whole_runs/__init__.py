"""The parts of `benchmarks.speed`."""
