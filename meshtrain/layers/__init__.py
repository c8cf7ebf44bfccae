"""Layers composed from the language's operations."""

from meshtrain.layers.experts import mixture_of_experts
from meshtrain.layers.linear import dense, dense_relu_dense, embedding
from meshtrain.layers.losses import (
    sigmoid_cross_entropy_with_logits,
    softmax_cross_entropy_with_logits,
    weights_nonzero,
)
from meshtrain.layers.norms import layer_norm, rms_norm
from meshtrain.layers.positions import relative_position_bucket, rotary_embedding

__all__ = [
    "dense",
    "dense_relu_dense",
    "embedding",
    "layer_norm",
    "mixture_of_experts",
    "relative_position_bucket",
    "rms_norm",
    "rotary_embedding",
    "sigmoid_cross_entropy_with_logits",
    "softmax_cross_entropy_with_logits",
    "weights_nonzero",
]
