"""What all tasks are built on, and how one is chosen."""
