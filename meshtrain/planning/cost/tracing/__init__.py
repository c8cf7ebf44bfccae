"""Walks a training step, and lists its buffers, its work and its exchanges."""
