"""Copies of a model that cost no memory, and the limits that running them reveals."""
