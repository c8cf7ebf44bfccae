"""Applies a function a chunk at a time, so that its inner values are never all in memory."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax

from meshtrain import language as mt
from meshtrain.language import Dimension, Tensor

Outputs = TypeVar("Outputs")


def in_chunks(function: Callable[..., Outputs], xs: Sequence[Tensor], chunk: Dimension) -> Outputs:
    """`function(*xs)`, where each index of the dimension named as `chunk` is on its own."""
    size = xs[0].shape[chunk.name].size
    if size <= chunk.size:
        return function(*xs)
    chunks = Dimension("chunks", -(-size // chunk.size))
    padded = Dimension(chunk.name, chunks.size * chunk.size)

    # A chunk takes every nth index, so it has a share on each device if the dimension is split.
    def cut(x: Tensor) -> Tensor:
        x = mt.pad(x, [0, padded.size - size], chunk.name)
        return mt.replace_dimensions(x, chunk.name, [chunk, chunks])

    def joined(y: Tensor) -> Tensor:
        return mt.slice(mt.replace_dimensions(y, [chunk, chunks], padded), 0, size, chunk.name)

    with xs[0].graph:
        _, outputs = mt.scan(
            lambda state, parts: (state, mt.recompute_grad(function, parts)),
            (),
            chunks,
            [cut(x) for x in xs],
        )
    return jax.tree.map(joined, outputs)
