"""Applies a function a chunk at a time, so that its inner values are never all in memory."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import jax

from meshtrain import language as mt
from meshtrain.language import Dimension, Tensor
from meshtrain.language.operations.control import map_chunks

Outputs = TypeVar("Outputs")


def in_chunks(function: Callable[..., Outputs], xs: Sequence[Tensor], chunk: Dimension) -> Outputs:
    """Computes `function(*xs)` in a loop over chunks, which the backward pass computes again.

    Args:
        function: Must treat each index of the chunked dimension on its own, and keep that
            dimension in its outputs.
        chunk: Has the name of the dimension to cut, and the size of one chunk.
    """
    return _in_chunks(function, xs, chunk, is_loss=False)


def add_losses_in_chunks(
    function: Callable[..., Mapping[str, Tensor]],
    xs: Sequence[Tensor],
    weights: Tensor,
    chunk: Dimension,
) -> None:
    """Adds to the loss each term that `in_chunks` would give. They have the shape of `weights`.

    The terms go nowhere else, so a training step knows their gradient, and computes no chunk twice.
    """

    def terms(*arguments: Tensor) -> dict[str, Tensor]:
        *parts, like = arguments
        return {name: mt.transpose(x, like.shape) for name, x in function(*parts).items()}

    for name, values in _in_chunks(terms, [*xs, weights], chunk, is_loss=True).items():
        mt.add_loss(name, values, weights)


def _in_chunks(
    function: Callable[..., Outputs], xs: Sequence[Tensor], chunk: Dimension, is_loss: bool
) -> Outputs:
    size = xs[0].shape[chunk.name].size
    if size <= chunk.size:
        return function(*xs)
    chunks = Dimension("chunks", math.ceil(size / chunk.size))
    padded = Dimension(chunk.name, chunks.size * chunk.size)

    def cut(x: Tensor) -> Tensor:
        x = mt.pad(x, [0, padded.size - size], chunk.name)
        # With `chunks` last, a chunk takes every nth index. So if a layout splits the dimension,
        # each device has a share of each chunk.
        return mt.replace_dimensions(x, chunk.name, [chunk, chunks])

    def join(y: Tensor) -> Tensor:
        y = mt.replace_dimensions(y, [chunk, chunks], padded)
        return mt.slice(y, 0, size, chunk.name)

    with xs[0].graph:
        outputs = map_chunks(function, chunks, [cut(x) for x in xs], is_loss)
    return jax.tree.map(join, outputs)
