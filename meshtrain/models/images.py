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


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageClassifier(Model):
    """Reads `image`, as `[rows, cols, colors]`, and `label`. A prediction is a class's number."""

    image_shape: Annotated[Sequence[PositiveInt], Field(min_length=3, max_length=3)]
    num_classes: PositiveInt = 10
    dropout_rate: Rate = adjustable(0.0)

    @abc.abstractmethod
    def summarize(self, image: Tensor, training: bool) -> Tensor:
        """What the last layer reads."""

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
        x = self.summarize(2 * batch["image"] - 1, batch.training)
        x = mt.dropout(x, batch.training, rate=self.dropout_rate)
        classes = Dimension("classes", self.num_classes)
        return layers.dense(x, classes, x.shape - batch.dim, name="logits")


@gin.register
@dataclasses.dataclass(frozen=True, kw_only=True)
class Perceptron(ImageClassifier):
    """One layer named `hidden` or, if its size is 0, a linear model."""

    hidden_size: NonNegativeInt = 512

    def summarize(self, image: Tensor, training: bool) -> Tensor:
        if not self.hidden_size:
            return image
        hidden = Dimension("hidden", self.hidden_size)
        return layers.dense(image, hidden, image.shape - "batch", activation=mt.relu, name="hidden")


@gin.register
@dataclasses.dataclass(frozen=True, kw_only=True)
class RecurrentNetwork(ImageClassifier):
    """A gated recurrent unit (Cho et al., 2014) that reads an image row by row."""

    hidden_size: PositiveInt = 128

    def summarize(self, image: Tensor, training: bool) -> Tensor:
        hidden, gate = Dimension("hidden", self.hidden_size), Dimension("gate", 3)
        inputs = layers.dense(image, [gate, hidden], ["cols", "colors"], name="input")

        def step(state: Tensor, row: Tensor) -> tuple[Tensor, tuple[()]]:
            recurrent = layers.dense(state, [gate, hidden], use_bias=False, name="recurrent")
            (xr, xz, xh), (hr, hz, hh) = mt.unstack(row, gate), mt.unstack(recurrent, gate)
            keep, candidate = mt.sigmoid(xz + hz), mt.tanh(xh + mt.sigmoid(xr + hr) * hh)
            return keep * state + (1 - keep) * candidate, ()

        start = mt.zeros([image.shape["batch"], hidden], inputs.dtype)
        return mt.scan(step, start, image.shape["rows"], inputs)[0]


@gin.register
@dataclasses.dataclass(frozen=True, kw_only=True)
class VGG(ImageClassifier):
    """Simonyan and Zisserman (2015), with batch norm. `width` multiplies every layer's size."""

    depth: Literal[11, 13, 16, 19] = 11
    width: PositiveFloat = 1.0

    def summarize(self, image: Tensor, training: bool) -> Tensor:
        early, late = {11: (1, 2), 13: (2, 2), 16: (2, 3), 19: (2, 4)}[self.depth]
        stages = [(early, 64), (early, 128), (late, 256), (late, 512), (late, 512)]
        x = _padded(image)
        for stage, (count, size) in enumerate(stages):
            for index in range(count):
                name = f"stage_{stage}/layer_{index}"
                x = mt.relu(_normed_convolution(x, self._scaled(size), training, name))
            x = layers.max_pool2d(x)
        for index, name in enumerate(("hidden", "second_hidden")):
            x = mt.dropout(x, training, rate=self.dropout_rate) if index else x
            hidden = Dimension(name, self._scaled(4096))
            x = layers.dense(x, hidden, x.shape - "batch", activation=mt.relu, name=name)
        return x

    def _scaled(self, size: int) -> int:
        return max(1, round(self.width * size))


@gin.register
@dataclasses.dataclass(frozen=True, kw_only=True)
class ResNet(ImageClassifier):
    """He et al. (2016), in the form for small images. Each later stage halves rows and columns."""

    widths: Annotated[Sequence[PositiveInt], Field(min_length=1)] = (16, 32, 64)
    blocks_per_stage: Depth = 1

    def summarize(self, image: Tensor, training: bool) -> Tensor:
        x = mt.relu(_normed_convolution(_padded(image), self.widths[0], training, "stem"))
        for stage, width in enumerate(self.widths):
            convolve = functools.partial(_normed_convolution, size=width, training=training)
            for index in range(self.blocks_per_stage):
                stride = 2 if stage and not index else 1
                with mt.variable_scope(f"stage_{stage}/block_{index}"):
                    y = mt.relu(convolve(x, name="first", stride=stride))
                    if stride > 1:
                        x = convolve(x, name="shortcut", stride=stride, filter_size=1)
                    x = mt.relu(x + convolve(y, name="second"))
        return mt.reduce_mean(x, ["rows", "cols"])


def _padded(image: Tensor) -> Tensor:
    """The image with a border, so that it can be halved five times, or split as it shrinks."""
    for name in ("rows", "cols"):
        border = -image.shape[name].size % _PADDED_MULTIPLE
        image = mt.pad(image, [border // 2, border - border // 2], name)
    return image


def _normed_convolution(
    x: Tensor, size: int, training: bool, name: str, stride: int = 1, filter_size: int = 3
) -> Tensor:
    with mt.variable_scope(name):
        channels = Dimension("channels", size)
        x = layers.conv2d(x, channels, filter_size, stride, filter_initializer=_HE_NORMAL)
        return layers.batch_norm(x, training, epsilon=1e-5)
