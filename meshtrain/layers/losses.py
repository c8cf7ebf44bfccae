"""Losses for each example, in float32."""

import jax.numpy as jnp

from meshtrain import language as mt
from meshtrain.language import Tensor
from meshtrain.language.shapes import DimensionLike


def softmax_cross_entropy_with_logits(
    logits: Tensor, targets: Tensor, vocab_dim: DimensionLike, z_loss: float = 0.0
) -> Tensor:
    """The cross entropy of `softmax(logits)` over `vocab_dim`, in float32, for each example.

    Args:
        targets: Integer ids without `vocab_dim`, or a distribution over it.
        z_loss: The weight of `logsumexp(logits) ** 2`, which keeps the logits from drifting.

    >>> logits, ids = mt.zeros("batch:8,vocab:100"), mt.zeros("batch:8", "int32")
    >>> mt.layers.softmax_cross_entropy_with_logits(logits, ids, "vocab").shape
    [batch=8]
    """
    logits = mt.cast(logits, "float32")
    vocab = logits.shape[vocab_dim]
    log_z = mt.reduce_logsumexp(logits, vocab)
    if jnp.issubdtype(targets.dtype, jnp.integer):
        # Unlike a gather, a masked sum leaves a split vocabulary where it is.
        target_logit_only = mt.where(mt.one_hot(targets, vocab, bool), logits, 0)
        loss = log_z - mt.reduce_sum(target_logit_only, vocab)
    else:
        loss = mt.reduce_sum(targets * (log_z - logits), vocab)
    if z_loss:
        loss += z_loss * mt.square(log_z)
    return loss


def sigmoid_cross_entropy_with_logits(logits: Tensor, targets: Tensor) -> Tensor:
    """The binary cross entropy of each `sigmoid(logit)` against a target from 0 to 1."""
    logits = mt.cast(logits, "float32")
    return mt.softplus(logits) - logits * targets


def weights_nonzero(targets: Tensor, dtype: str = "float32") -> Tensor:
    """Loss weights that leave out padding: 0 where `targets` is 0, and 1 elsewhere."""
    return mt.cast(mt.not_equal(targets, 0), dtype)
