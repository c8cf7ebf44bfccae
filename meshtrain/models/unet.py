"""A U-Net (Ronneberger et al., 2015) that labels each voxel of a volume."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Literal

import gin
from pydantic import Field, PositiveInt

from meshtrain import language as mt
from meshtrain import layers
from meshtrain.language import Dimension, Feature, Shape, Tensor, UserError
from meshtrain.language.features import Features
from meshtrain.models.interface import Batch, Model, adjustable


@gin.register
@dataclasses.dataclass(frozen=True, kw_only=True)
class UNet3D(Model):
    """Gives each voxel of `image`, `[depth, rows, cols, colors]`, a `label`.

    Args:
        volume_shape: `[depth, rows, cols]`.
        colors: The image's channels.
        num_classes: The number of labels. Class 0 is the background.
        widths: Each level's channels. Each level has half the resolution of the one before.
        spline_order: That of the B-spline kernel that resamples between levels.
    """

    volume_shape: Annotated[Sequence[PositiveInt], Field(min_length=3, max_length=3)] = adjustable()
    colors: PositiveInt = 1
    num_classes: PositiveInt = 2
    widths: Annotated[Sequence[PositiveInt], Field(min_length=1)] = (4, 8)
    spline_order: Literal[2, 4, 6, 8] = 4

    def __post_init__(self) -> None:
        halvings = len(self.widths) - 1
        if any(size % (2**halvings) for size in self.volume_shape):
            raise UserError(
                f"VOLUME_SHAPE = {self.volume_shape} cannot be halved {halvings} "
                "time(s); change it, or give fewer WIDTHS"
            )

    def features(self) -> Features:
        space = Shape(zip(("depth", "rows", "cols"), self.volume_shape, strict=True))
        return {
            "image": Feature(space + Dimension("colors", self.colors)),
            "label": Feature(space, "int32", self.num_classes),
        }

    def loss(self, batch: Batch) -> None:
        logits, label = self.logits(batch), batch["label"]
        losses = layers.softmax_cross_entropy_with_logits(logits, label, "classes")
        mt.add_loss("cross_entropy", losses)
        guess = mt.argmax(logits, "classes")
        mt.summary("accuracy", mt.equal(guess, label))
        # Intersection over union: the accuracy where either says that it is not background.
        mt.summary("foreground_iou", mt.equal(guess, label), (guess > 0) | (label > 0))

    def predict(self, batch: Batch) -> Tensor:
        return mt.argmax(self.logits(batch), "classes")

    def logits(self, batch: Batch) -> Tensor:
        """`[batch, depth, rows, cols, classes]`."""
        x = self._level(batch["image"], 0, batch.training)
        return layers.dense(x, Dimension("classes", self.num_classes), name="logits")

    def _level(self, x: Tensor, level: int, training: bool) -> Tensor:
        """One level of the U, with all the coarser ones between its two convolutions."""

        def convolved(x: Tensor, name: str) -> Tensor:
            with mt.variable_scope(f"level_{level}/{name}"):
                x = layers.conv3d(x, Dimension("channels", self.widths[level]))
                return mt.relu(layers.batch_norm(x, training, epsilon=1e-5))

        x = convolved(x, "down")
        if level + 1 < len(self.widths):
            coarse = self._level(self._downsample(x), level + 1, training)
            x = mt.concat([x, self._upsample(coarse)], "channels")
        return convolved(x, "up")

    def _downsample(self, x: Tensor) -> Tensor:
        """Halves the resolution."""
        channels = x.shape["channels"]
        x = mt.anonymize(x, channels)  # The kernel cannot have one name twice.
        kernel = layers.bspline_kernel(x.shape[-1], channels, self.spline_order, dtype=x.dtype)
        return mt.convolution(x, kernel, (2, 2, 2))

    def _upsample(self, x: Tensor) -> Tensor:
        """Doubles the resolution."""
        channels = x.shape["channels"]
        x = mt.anonymize(x, channels)
        kernel = layers.bspline_kernel(channels, x.shape[-1], self.spline_order, dtype=x.dtype)
        # Only one voxel in eight has a value to spread.
        return mt.convolution(x, kernel * 8, (2, 2, 2), transposed=True)
