"""Vocabulary heads: from ids to vectors, and from hidden states back to logits."""

import dataclasses

import gin
import jax
from pydantic import PositiveFloat

from meshtrain import language as mt
from meshtrain import layers
from meshtrain.language import Dimension, Tensor
from meshtrain.language.variables import Initializer
from meshtrain.models.interface import adjustable

VOCAB_MULTIPLE = 128
_PADDING_LOGIT = -1e30


def padded_vocab(size: int) -> Dimension:
    """The same on every mesh, so that checkpoints are too."""
    return Dimension("vocab", -(-size // VOCAB_MULTIPLE) * VOCAB_MULTIPLE)


def mask_padding(logits: Tensor, size: int) -> Tensor:
    vocab = logits.shape["vocab"]
    return (
        logits if vocab.size == size else mt.where(mt.range(vocab) < size, logits, _PADDING_LOGIT)
    )


@gin.register
@dataclasses.dataclass(frozen=True)
class Embedding:
    """One table of vectors. `size` is always that of the vocabulary before padding.

    Args:
        tied: The logits come from the same table, and not from one of their own.
        scale_hidden: Divides the hidden state by the root of its size first, as T5 1.0 does.
        init_stddev: By default, what gives the first logits a size of about 1.
    """

    tied: bool = True
    scale_hidden: bool = False
    init_stddev: PositiveFloat | None = adjustable(None)

    def embed(self, ids: Tensor, size: int, d_model: Dimension) -> Tensor:
        return layers.embedding(
            ids, padded_vocab(size), d_model, initializer=self._initializer(d_model)
        )

    def logits(self, hidden: Tensor, size: int) -> Tensor:
        """Float32, with `vocab` in place of `d_model`."""
        d_model = hidden.shape["d_model"]
        name = "embedding" if self.tied else "output_embedding"
        table = mt.get_variable(
            name, [padded_vocab(size), d_model], None, self._initializer(d_model)
        )
        if self.scale_hidden:
            hidden *= d_model.size**-0.5
        return mask_padding(mt.einsum([hidden, table], reduced_dims=d_model, dtype="float32"), size)

    def _initializer(self, d_model: Dimension) -> Initializer:
        default = 1.0 if self.scale_hidden else d_model.size**-0.5
        return jax.nn.initializers.normal(self.init_stddev or default)
