"""Ways to do less work for the same gradient, and their verification."""
