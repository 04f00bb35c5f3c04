"""The two sources of batches for the scan: the command's encoded rows, and a user's own collator."""
