"""Who this process is, and how the ranks of a run agree to continue or stop."""
