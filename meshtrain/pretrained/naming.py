"""Finds, for each layer of a variable, the tensor of a public checkpoint that holds it."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from meshtrain.language.variables import Variable
from meshtrain.pretrained.family import Family

_LAYER = re.compile(r"(?<=/layer_)\d+(?=/)")


class Place(NamedTuple):
    """Part `part` of `parts` of a tensor, along its last axis once it is turned our way."""

    tensor: str
    transposed: bool
    part: int
    parts: int


def places(family: Family, variables: Iterable[Variable]) -> dict[str, list[Place]]:
    """A place for each layer of each variable that the family has."""
    variables = list(variables)
    # A pattern of layers repeats as one block, so their layers interleave our stacks.
    period = 1 + max(int(n) for v in variables for n in _LAYER.findall(v.name) or [0])
    by_name = {ours: weight for weight in family.weights for ours in weight.ours}
    found = {}
    for variable in variables:
        pattern = _LAYER.sub("{}", variable.name)
        first = int((_LAYER.findall(variable.name) or [0])[0])
        if weight := by_name.get(pattern):
            found[variable.name] = [
                Place(
                    weight.theirs.format(layer * period + first),
                    weight.transposed,
                    weight.ours.index(pattern),
                    len(weight.ours),
                )
                for layer in range(variable.stack.size)
            ]
    return found


def their_sizes(variable: Variable, vocab_size: int) -> tuple[int, ...]:
    """One layer as a matrix of inputs by outputs, a table or a vector, with no padding."""
    shape = variable.layer_shape
    if "vocab" in shape:
        return shape.resize("vocab", vocab_size).sizes
    if variable.input_dims is None:
        return shape.sizes
    inputs = variable.input_dims.size
    return (inputs, shape.size // inputs) if variable.input_dims else (shape.size,)


def to_ours(array: np.ndarray, variable: Variable) -> np.ndarray:
    shape = variable.layer_shape
    if "vocab" in shape:  # It is always first.
        array = np.pad(array, [(0, shape[0].size - len(array))] + [(0, 0)] * (array.ndim - 1))
    return array.reshape(shape.sizes)


def to_theirs(layer: np.ndarray, variable: Variable, vocab_size: int) -> np.ndarray:
    unpadded = layer[:vocab_size] if "vocab" in variable.shape else layer
    return unpadded.reshape(their_sizes(variable, vocab_size))
