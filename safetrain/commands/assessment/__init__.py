"""What a result is worth: intervals, baselines, generated answers and mistakes, once a model has been scored."""
