"""What a kernel for grouped products must do, and the call that it is asked about."""

from typing import NamedTuple, Protocol

import jax

from meshtrain.language.graph import Operation
from meshtrain.lowering.kernels.heavy import Target
from meshtrain.lowering.kernels.table import Rung


class GroupedCall(NamedTuple):
    """One grouped product, under a layout, on a platform."""

    operation: Operation
    target: Target

    @property
    def occupancy(self) -> float:
        """The share of the slots that tokens fill, at an even load. A kernel skips the rest."""
        _, weights, owners = self.operation.inputs
        one_expert = weights.shape.size / weights.shape[0].size
        return self.operation.flops / (2 * owners.shape.size * one_expert)

    @property
    def weights_order(self) -> tuple[int, int, int]:
        """How a GPU's memory holds the weights' `[groups, inputs, outputs]`, the outermost first.

        An all-gather puts outermost the dimension that it gathers, and a reduce-scatter wants it
        there. A kernel that takes any other order costs a transpose of every expert at every use.
        """
        (x, weights, _), layout = self.operation.inputs, self.target.layout
        source = weights
        while not source.variable and len(source.operation.inputs) == 1:
            (source,) = source.operation.inputs
        stored, used = layout.tensor_split(source), layout.split(source.shape)
        gathered = {name for name in stored if stored[name] != used[name]}
        _, *names = weights.shape.names
        inputs, outputs = ([name for name in names if (name in x.shape) == side] for side in (1, 0))
        if gathered & set(inputs[:1]):
            return 1, 0, 2
        return (2, 0, 1) if gathered & set(outputs[:1]) else (0, 1, 2)


class Products(Protocol):
    """Grouped products of one device's arrays, which have one size of dtype.

    The rows are sorted by group, and group g has those from `bounds[g]` to `bounds[g + 1]`.
    """

    def multiply(
        self, x: jax.Array, weights: jax.Array, bounds: jax.Array, transposed: bool
    ) -> jax.Array:
        """[rows, a] x [groups, a, b] -> [rows, b]. Rows after the last group are zeros.

        If `transposed`, the weights are [groups, b, a].
        """

    def outer(self, x: jax.Array, y: jax.Array, bounds: jax.Array) -> jax.Array:
        """[rows, a] x [rows, b] -> [groups, a, b], summed over each group's rows."""


class GroupedKernel(Rung, Protocol):
    """One way to compute them. To add one, subclass this and list it in `kernels.KERNELS`."""

    def products(self, call: GroupedCall) -> Products:
        """Its products for this call. Whatever they need is imported only now."""

    def takes_float8(self, call: GroupedCall) -> bool:
        """Whether its products take 8-bit floats. They then give bfloat16."""
        return False
