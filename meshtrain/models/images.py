"""Classifiers of images: a perceptron, a recurrent network, VGG and ResNet."""

import abc
import dataclasses
import functools
from collections.abc import Sequence
from typing import Annotated, Literal

import gin
import jax
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from meshtrain import language as mt
from meshtrain import layers
from meshtrain.language import Dimension, Feature, Tensor
from meshtrain.language.features import Features
from meshtrain.models.interface import Batch, Depth, Model, Rate, adjustable

_HE_NORMAL = jax.nn.initializers.he_normal()
_PADDED_MULTIPLE = 32
# For each depth, the convolutions in each of VGG's five stages.
_VGG_CONVOLUTIONS = {
    11: (1, 1, 2, 2, 2),
    13: (2, 2, 2, 2, 2),
    16: (2, 2, 3, 3, 3),
    19: (2, 2, 4, 4, 4),
}
_VGG_CHANNELS = (64, 128, 256, 512, 512)
_VGG_HIDDEN_SIZE = 4096


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageClassifier(Model):
    """Reads `image`, as `[rows, cols, colors]`, and `label`. A prediction is a class's number."""

    image_shape: Annotated[Sequence[PositiveInt], Field(min_length=3, max_length=3)]
    num_classes: PositiveInt = 10
    dropout_rate: Rate = adjustable(0.0)

    @abc.abstractmethod
    def summarize(self, image: Tensor, training: bool) -> Tensor:
        """The network's body: from `[batch, rows, cols, colors]` to what the last layer reads."""

    def features(self) -> Features:
        shape = dict(zip(("rows", "cols", "colors"), self.image_shape, strict=True))
        return {"image": Feature(shape), "label": Feature((), "int32", self.num_classes)}

    def loss(self, batch: Batch) -> None:
        logits, label = self.logits(batch), batch["label"]
        losses = layers.softmax_cross_entropy_with_logits(logits, label, "classes")
        mt.add_loss("cross_entropy", losses)
        mt.summary("accuracy", mt.equal(mt.argmax(logits, "classes"), label))

    def predict(self, batch: Batch) -> Tensor:
        return mt.argmax(self.logits(batch), "classes")

    def score(self, batch: Batch) -> Tensor:
        logits = self.logits(batch)
        return -layers.softmax_cross_entropy_with_logits(logits, batch["label"], "classes")

    def logits(self, batch: Batch) -> Tensor:
        """`[batch, classes]`."""
        centred = 2 * batch["image"] - 1  # From [0, 1] to [-1, 1].
        x = self.summarize(centred, batch.training)
        x = mt.dropout(x, batch.training, rate=self.dropout_rate)
        classes = Dimension("classes", self.num_classes)
        return layers.dense(x, classes, x.shape - batch.dim, name="logits")


@gin.register
@dataclasses.dataclass(frozen=True, kw_only=True)
class Perceptron(ImageClassifier):
    """Classifies `image` as a `label`, with one hidden layer.

    Args:
        image_shape: `[rows, cols, colors]`.
        num_classes: The number of labels.
        dropout_rate: For the input of the last layer.
        hidden_size: The size of the dimension `hidden`. With 0, the model is linear.
    """

    hidden_size: NonNegativeInt = 512

    def summarize(self, image: Tensor, training: bool) -> Tensor:
        if not self.hidden_size:
            return image
        hidden = Dimension("hidden", self.hidden_size)
        return layers.dense(image, hidden, image.shape - "batch", activation=mt.relu, name="hidden")


@gin.register
@dataclasses.dataclass(frozen=True, kw_only=True)
class RecurrentNetwork(ImageClassifier):
    """Classifies `image` as a `label`, with a GRU (Cho et al., 2014) that reads it row by row.

    Args:
        image_shape: `[rows, cols, colors]`.
        num_classes: The number of labels.
        dropout_rate: For the input of the last layer.
        hidden_size: The size of the GRU's state.
    """

    hidden_size: PositiveInt = 128

    def summarize(self, image: Tensor, training: bool) -> Tensor:
        hidden, gate = Dimension("hidden", self.hidden_size), Dimension("gate", 3)
        inputs = layers.dense(image, [gate, hidden], ["cols", "colors"], name="input")

        def step(state: Tensor, row: Tensor) -> tuple[Tensor, tuple[()]]:
            # `state` is [batch, hidden]. `row` and `recurrent` are [batch, gate, hidden].
            recurrent = layers.dense(state, [gate, hidden], use_bias=False, name="recurrent")
            row_reset, row_keep, row_new = mt.unstack(row, gate)
            state_reset, state_keep, state_new = mt.unstack(recurrent, gate)
            keep = mt.sigmoid(row_keep + state_keep)
            reset = mt.sigmoid(row_reset + state_reset)
            new_state = mt.tanh(row_new + reset * state_new)
            return keep * state + (1 - keep) * new_state, ()

        start = mt.zeros([image.shape["batch"], hidden], inputs.dtype)
        last_state, _ = mt.scan(step, start, image.shape["rows"], inputs)
        return last_state


@gin.register
@dataclasses.dataclass(frozen=True, kw_only=True)
class VGG(ImageClassifier):
    """Classifies `image` as a `label`, with VGG (Simonyan and Zisserman, 2015) and batch norm.

    Args:
        image_shape: `[rows, cols, colors]`.
        num_classes: The number of labels.
        dropout_rate: For the output of each of the two hidden dense layers.
        depth: The number of layers that have weights.
        width: Multiplies every layer's size. 1 gives the published sizes.
    """

    depth: Literal[11, 13, 16, 19] = 11
    width: PositiveFloat = 1.0

    def summarize(self, image: Tensor, training: bool) -> Tensor:
        x = _padded(image)
        for stage, convolutions in enumerate(_VGG_CONVOLUTIONS[self.depth]):
            channels = self._scaled(_VGG_CHANNELS[stage])
            for index in range(convolutions):
                name = f"stage_{stage}/layer_{index}"
                x = mt.relu(_normed_convolution(x, channels, training, name))
            x = layers.max_pool2d(x)
        x = self._hidden_layer(x, "hidden")
        x = mt.dropout(x, training, rate=self.dropout_rate)
        return self._hidden_layer(x, "second_hidden")

    def _hidden_layer(self, x: Tensor, name: str) -> Tensor:
        hidden = Dimension(name, self._scaled(_VGG_HIDDEN_SIZE))
        return layers.dense(x, hidden, x.shape - "batch", activation=mt.relu, name=name)

    def _scaled(self, size: int) -> int:
        return max(1, round(self.width * size))


@gin.register
@dataclasses.dataclass(frozen=True, kw_only=True)
class ResNet(ImageClassifier):
    """Classifies `image` as a `label`, with the ResNet for small images (He et al., 2016).

    Args:
        image_shape: `[rows, cols, colors]`.
        num_classes: The number of labels.
        dropout_rate: For the input of the last layer.
        widths: Each stage's channels. Every stage but the first halves the rows and columns.
        blocks_per_stage: The number of residual blocks, each of two convolutions.
    """

    widths: Annotated[Sequence[PositiveInt], Field(min_length=1)] = (16, 32, 64)
    blocks_per_stage: Depth = 1

    def summarize(self, image: Tensor, training: bool) -> Tensor:
        x = mt.relu(_normed_convolution(_padded(image), self.widths[0], training, "stem"))
        for stage, width in enumerate(self.widths):
            convolve = functools.partial(_normed_convolution, size=width, training=training)
            for index in range(self.blocks_per_stage):
                stride = 2 if stage > 0 and index == 0 else 1
                with mt.variable_scope(f"stage_{stage}/block_{index}"):
                    y = mt.relu(convolve(x, name="first", stride=stride))
                    if stride > 1:
                        x = convolve(x, name="shortcut", stride=stride, filter_size=1)
                    x = mt.relu(x + convolve(y, name="second"))
        return mt.reduce_mean(x, ["rows", "cols"])


def _padded(image: Tensor) -> Tensor:
    """The image with a border, so that it can be halved five times, or split as it shrinks."""
    for name in ("rows", "cols"):
        border = -image.shape[name].size % _PADDED_MULTIPLE  # Up to the next multiple.
        image = mt.pad(image, [border // 2, border - border // 2], name)
    return image


def _normed_convolution(
    x: Tensor, size: int, training: bool, name: str, stride: int = 1, filter_size: int = 3
) -> Tensor:
    """A convolution to `size` channels, and then a batch norm."""
    with mt.variable_scope(name):
        channels = Dimension("channels", size)
        x = layers.conv2d(x, channels, filter_size, stride, filter_initializer=_HE_NORMAL)
        return layers.batch_norm(x, training, epsilon=1e-5)
