"""Fine-tune Hugging Face models; a bad run is refused before step 1 with the row, the cause and the fix."""

__version__ = "0.1.0"
