"""A dense autoencoder: the smallest model on which to try a mesh or a choice of dtypes."""

import dataclasses

import gin
from pydantic import PositiveInt

from meshtrain import language as mt
from meshtrain import layers
from meshtrain.language import Dimension, Feature, Tensor
from meshtrain.language.features import Features
from meshtrain.models.interface import Batch, Depth, Model


@gin.register
@dataclasses.dataclass(frozen=True, kw_only=True)
class Autoencoder(Model):
    """Reconstructs the vector `x` through dense layers, with a squared error.

    The hidden dimensions are `hidden_even` and `hidden_odd` in turn. A kernel has one of each, so a
    layout can split either.

    Args:
        io_size: The size of `x`.
        hidden_size: The size of each hidden layer.
        num_hidden_layers: The number of hidden layers, each with a ReLU.
    """

    io_size: PositiveInt = 16
    hidden_size: PositiveInt = 64
    num_hidden_layers: Depth = 2

    def features(self) -> Features:
        return {"x": Feature({"io": self.io_size})}

    def loss(self, batch: Batch) -> None:
        mt.add_loss("squared_error", mt.square(self.predict(batch) - batch["x"]))

    def predict(self, batch: Batch) -> Tensor:
        x = batch["x"]
        for index in range(self.num_hidden_layers):
            hidden = Dimension("hidden_odd" if index % 2 else "hidden_even", self.hidden_size)
            x = layers.dense(x, hidden, activation=mt.relu, name=f"layer_{index}")
        return mt.cast(layers.dense(x, batch["x"].shape["io"], name="output"), "float32")
