"""The sublayers in which tokens meet. Each is a `Mixer`, which layer.py describes."""
