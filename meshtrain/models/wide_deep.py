"""Wide and deep (Cheng et al., 2016): the chance of a click, from fields of weighted ids."""

import dataclasses
from collections.abc import Sequence

import gin
import jax
from pydantic import NonNegativeFloat, PositiveInt

from meshtrain import language as mt
from meshtrain import layers
from meshtrain.language import Dimension, Feature, Tensor
from meshtrain.language.features import Features
from meshtrain.layers.linear import bias
from meshtrain.models.interface import Batch, Model, Rate, adjustable


@gin.register
@dataclasses.dataclass(frozen=True, kw_only=True)
class WideAndDeep(Model):
    """Predicts the chance that `label` is 1, from each field's entry in `ids` and `weights`.

    It adds a linear model, in the scope `wide`, to a perceptron over embeddings, in `deep`.

    Args:
        num_fields: The number of ids in an example.
        vocab_size: The number of different ids, which all the fields share.
        embedding_size: The size of an id's vector.
        hidden_sizes: The perceptron's layers.
        l2_weight: The weight of a loss on half the sum of the embedding table's squares.
        dropout_rate: For the output of each hidden layer.
    """

    num_fields: PositiveInt = 39
    vocab_size: PositiveInt = 200_000
    embedding_size: PositiveInt = 80
    hidden_sizes: Sequence[PositiveInt] = (1024, 512, 256, 128)
    l2_weight: NonNegativeFloat = adjustable(8e-5)
    dropout_rate: Rate = adjustable(0.0)

    def features(self) -> Features:
        fields = Dimension("fields", self.num_fields)
        return {
            "ids": Feature(fields, "int32", self.vocab_size),
            "weights": Feature(fields),
            "label": Feature((), "int32", 2),
        }

    def loss(self, batch: Batch) -> None:
        logit, label = self.logit(batch), batch["label"]
        mt.add_loss("cross_entropy", layers.sigmoid_cross_entropy_with_logits(logit, label))
        mt.summary("accuracy", mt.equal(logit > 0, label > 0))
        if batch.training and self.l2_weight:
            with mt.variable_scope("deep/table"):
                squares = mt.square(mt.cast(self._table(), "float32"))
                mt.add_loss("l2", self.l2_weight / 2 * mt.reduce_sum(squares))

    def predict(self, batch: Batch) -> Tensor:
        return mt.sigmoid(self.logit(batch))

    def score(self, batch: Batch) -> Tensor:
        return -layers.sigmoid_cross_entropy_with_logits(self.logit(batch), batch["label"])

    def logit(self, batch: Batch) -> Tensor:
        """The log-odds of a click: `[batch]`."""
        with mt.variable_scope("wide"):
            wide = self._wide(batch)
        with mt.variable_scope("deep"):
            return wide + self._deep(batch)

    def _wide(self, batch: Batch) -> Tensor:
        zeros = jax.nn.initializers.zeros
        weights = mt.get_variable("weights", {"vocab": self.vocab_size}, initializer=zeros)
        return mt.reduce_sum(_weighted_rows(weights, batch), "fields") + bias([])

    def _deep(self, batch: Batch) -> Tensor:
        with mt.variable_scope("table"):
            x = _weighted_rows(self._table(), batch)  # [batch, fields, embedding]
        for index, size in enumerate(self.hidden_sizes):
            # A kernel has one dimension of each name, so a layout can split either.
            hidden = Dimension("hidden_odd" if index % 2 else "hidden_even", size)
            x = layers.dense(x, hidden, x.shape - batch.dim, name=f"layer_{index}")
            x = mt.dropout(mt.relu(x), batch.training, rate=self.dropout_rate)
        return layers.dense(x, [], x.shape - batch.dim, use_bias=False, name="output")

    def _table(self) -> Tensor:
        shape = {"vocab": self.vocab_size, "embedding": self.embedding_size}
        return mt.get_variable("embedding", shape, initializer=jax.nn.initializers.normal(0.01))


def _weighted_rows(table: Tensor, batch: Batch) -> Tensor:
    """The row of `table` for each field's id, times that field's weight."""
    return mt.gather(mt.cast(table, "float32"), batch["ids"], "vocab") * batch["weights"]
