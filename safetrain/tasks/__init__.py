"""What differs between tasks: columns, encoding, batches, loss terms and metrics."""
