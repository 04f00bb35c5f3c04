"""Loading a model, learning its limits, and writing the export."""
