"""Turning rows into a model's inputs."""
