"""Everything that happens before step 1."""
