"""The batch plan, the step, the dry run, the loop and evaluation."""
