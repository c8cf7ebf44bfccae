"""An embedding for each layer, as in Gemma 3n and the small models of Gemma 4."""

import dataclasses

import gin
from pydantic import PositiveInt

from meshtrain import language as mt
from meshtrain import layers
from meshtrain.language import Dimension, Tensor
from meshtrain.models.transformer.config import ACTIVATIONS, TransformerConfig

_SIZE = "_d_layer"


@gin.register
@dataclasses.dataclass(frozen=True)
class LayerEmbeddings:
    """Each layer ends by adding a gated projection of a short vector, which the token's id picks.

    Args:
        size: The size of that vector.
    """

    size: PositiveInt = 256

    def __call__(
        self, ids: Tensor, x: Tensor, vocab: Dimension, config: TransformerConfig
    ) -> Tensor:
        """Every layer's vectors, `[batch, length, _layer, _d_layer]`. `x` is the embedded `ids`."""
        each = [Dimension("_layer", config.num_layers), Dimension(_SIZE, self.size)]
        # Under this name, a storage rule for `d_model` splits the table.
        row = Dimension("d_model", config.num_layers * self.size)
        with mt.variable_scope("layer_embeddings"):
            rows = layers.embedding(ids, vocab, row, initializer=config.initializer())
            looked_up = mt.replace_dimensions(rows, row, each) * self.size**0.5
            projected = layers.dense(x, each, use_bias=False, name="projection")
            projected = config.normalize(projected * config.d_model**-0.5, dim=_SIZE)
        return (projected + looked_up) * 0.5**0.5

    def sublayer(self, x: Tensor, vectors: Tensor, config: TransformerConfig) -> Tensor:
        """What one layer adds to the residual stream `x`."""
        gate = ACTIVATIONS[config.activation](config.dense(x, vectors.shape[_SIZE], "gate"))
        return config.dense(gate * vectors, config.model_dim, "down", _SIZE)
