"""Losses for each example, in float32."""

import jax.numpy as jnp

from meshtrain import language as mt
from meshtrain.language import Tensor
from meshtrain.language.shapes import DimensionLike


def softmax_cross_entropy_with_logits(
    logits: Tensor, targets: Tensor, vocab_dim: DimensionLike, z_loss: float = 0.0
) -> Tensor:
    """`targets` are ids or a distribution. `z_loss` weighs the square of the log-normaliser."""
    logits, vocab = mt.cast(logits, "float32"), logits.shape[vocab_dim]
    log_z = mt.reduce_logsumexp(logits, vocab)
    if jnp.issubdtype(targets.dtype, jnp.integer):
        # Unlike a gather, a masked sum leaves a split vocabulary where it is.
        chosen = mt.where(mt.one_hot(targets, vocab, bool), logits, 0)
        loss = log_z - mt.reduce_sum(chosen, vocab)
    else:
        loss = mt.reduce_sum(targets * (log_z - logits), vocab)
    return loss + z_loss * mt.square(log_z) if z_loss else loss


def sigmoid_cross_entropy_with_logits(logits: Tensor, targets: Tensor) -> Tensor:
    logits = mt.cast(logits, "float32")
    return mt.softplus(logits) - logits * targets


def weights_nonzero(targets: Tensor, dtype: str = "float32") -> Tensor:
    return mt.cast(mt.not_equal(targets, 0), dtype)
