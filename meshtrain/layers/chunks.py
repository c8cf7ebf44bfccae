"""Applies a function a chunk at a time, so that its inner values are never all in memory."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax

from meshtrain import language as mt
from meshtrain.language import Dimension, Tensor

Outputs = TypeVar("Outputs")


def in_chunks(function: Callable[..., Outputs], xs: Sequence[Tensor], chunk: Dimension) -> Outputs:
    """Computes `function(*xs)` in a loop over chunks, which the backward pass computes again.

    Args:
        function: Must treat each index of the chunked dimension on its own, and keep that
            dimension in its outputs.
        chunk: Has the name of the dimension to cut, and the size of one chunk.
    """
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

    def step(no_state: tuple[()], parts: Sequence[Tensor]) -> tuple[tuple[()], Outputs]:
        return no_state, mt.recompute_grad(function, parts)

    with xs[0].graph:
        _, outputs = mt.scan(step, (), chunks, [cut(x) for x in xs])
    return jax.tree.map(join, outputs)
