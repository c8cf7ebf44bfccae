"""Layers composed from the language's operations.

A layer is a function that makes its variables in a scope called `name`. Calls with one name share
their variables. With `name=None`, each call gets a new scope.
"""

from meshtrain.layers.attention import (
    dot_product_attention,
    masked_local_attention_1d,
    multihead_attention,
)
from meshtrain.layers.block_convolutions import (
    conv2d_transpose_with_blocks,
    conv2d_with_blocks,
    conv3d_transpose_with_blocks,
    conv3d_with_blocks,
)
from meshtrain.layers.convolutions import (
    bspline_kernel,
    conv1d,
    conv1d_transpose,
    conv2d,
    conv2d_transpose,
    conv3d,
    conv3d_transpose,
)
from meshtrain.layers.experts import mixture_of_experts
from meshtrain.layers.linear import dense, dense_relu_dense, embedding
from meshtrain.layers.losses import (
    sigmoid_cross_entropy_with_logits,
    softmax_cross_entropy_with_logits,
    weights_nonzero,
)
from meshtrain.layers.norms import batch_norm, corr, layer_norm, rms_norm
from meshtrain.layers.pooling import (
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from meshtrain.layers.positions import relative_position_bucket, rotary_embedding

__all__ = [
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "bspline_kernel",
    "conv1d",
    "conv1d_transpose",
    "conv2d",
    "conv2d_transpose",
    "conv2d_transpose_with_blocks",
    "conv2d_with_blocks",
    "conv3d",
    "conv3d_transpose",
    "conv3d_transpose_with_blocks",
    "conv3d_with_blocks",
    "corr",
    "dense",
    "dense_relu_dense",
    "dot_product_attention",
    "embedding",
    "layer_norm",
    "masked_local_attention_1d",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "mixture_of_experts",
    "multihead_attention",
    "relative_position_bucket",
    "rms_norm",
    "rotary_embedding",
    "sigmoid_cross_entropy_with_logits",
    "softmax_cross_entropy_with_logits",
    "weights_nonzero",
]
