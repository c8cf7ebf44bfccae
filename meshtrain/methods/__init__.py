"""Ways to train a model."""

from meshtrain.methods.interface import HostBatch, Method, OwnLoss

__all__ = ["HostBatch", "Method", "OwnLoss"]
