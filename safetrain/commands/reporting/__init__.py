"""What a run tells its user: the terminal, the run folder, trackers and the model card."""
