"""What a score is worth: resampling, intervals, and paired differences between runs. It needs no torch."""
