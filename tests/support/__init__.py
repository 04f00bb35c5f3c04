"""Tiny models, made-up rows and ways to run the command, shared by the tests."""
