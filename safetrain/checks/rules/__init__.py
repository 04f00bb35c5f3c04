"""Rules on rows and on whole splits."""
