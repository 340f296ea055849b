"""Choosing the layers that prune their inputs."""
