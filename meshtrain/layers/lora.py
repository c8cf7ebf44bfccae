"""LoRA (Hu et al., 2021): trains a change of low rank to each dense layer, and freezes the rest.

    y = x . kernel + (alpha / rank) * (x . lora_a) . lora_b

    kernel   [*inputs, *outputs]      frozen
    lora_a   [*inputs, lora_rank]     starts at random
    lora_b   [lora_rank, *outputs]    starts at zero, so the model starts as it was

No model knows of it. `dense` hands each of its products to the adapter that `adapting` has set.
"""

import contextlib
import dataclasses
import math
import re
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp

from meshtrain import language as mt
from meshtrain.language import Dimension, Graph, Tensor, UserError, VariableDType
from meshtrain.language.errors import suggest
from meshtrain.language.graph import Variable
from meshtrain.layers.linear import Projection, adapting

_FACTORS = ("lora_a", "lora_b")


@dataclasses.dataclass(frozen=True)
class LoRA:
    """Adapters of one rank.

    Args:
        variables: Regular expressions for the kernels to adapt, or for their layers. By default,
            every dense layer but the experts.
        unfrozen: Regular expressions for variables that are trained whole, such as a new head.
    """

    rank: int
    alpha: float
    variables: Sequence[str] | None = None
    unfrozen: Sequence[str] = ()

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    @contextlib.contextmanager
    def applied_to(self, graph: Graph) -> Iterator[None]:
        """Adapts the dense layers that are built inside, and then freezes the other variables."""
        with adapting(self._adapted):
            yield
        for variable in graph.trainable_variables:
            if not is_adapter(variable.name) and not _matches(variable.name, self.unfrozen):
                variable.trainable, variable.is_frozen = False, True

    def check_adapts(self, graph: Graph) -> None:
        """Refuses a pattern that matches no dense layer of the graph."""
        adapted = [name for name in graph.variables if factors_of(name)[0] in graph.variables]
        kernels = [name for name in graph.variables if name.endswith("/kernel")]
        for pattern in self.variables or ():
            if not any(_names_kernel(name, [pattern]) for name in adapted):
                raise UserError(
                    f"LORA_VARIABLES: {pattern!r} matches the whole name of no dense layer. "
                    + suggest(pattern, kernels)
                )
        if not adapted:
            raise UserError(
                "LORA_RANK adapts the layers of mt.layers.dense, and the model has none"
            )

    def merged(self, kernel: Variable, weights: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        """A kernel's weights with its adapter's change added, in float32."""
        assert kernel.input_dims
        leading = weights.shape[: kernel.shape.axis(kernel.input_dims[0])]
        a, b = a.reshape(*leading, -1, self.rank), b.reshape(*leading, self.rank, -1)
        change = jnp.matmul(a, b, precision="highest")  # [*leading, inputs, outputs]
        return weights.astype(jnp.float32) + self.scale * change.reshape(weights.shape)

    def _adapted(self, projection: Projection) -> Tensor:
        if not self._adapts(projection):
            return projection.output
        x, rank = projection.input, Dimension("lora_rank", self.rank)
        experts, reduced, new = projection.expert_dims, projection.reduced_dims, projection.new_dims
        dtype = VariableDType("float32", "float32", x.dtype)
        bound = 1 / math.sqrt(reduced.size)  # As in PEFT.

        def uniform(key: jax.Array, sizes: Sequence[int], dtype: jnp.dtype) -> jax.Array:
            return jax.random.uniform(key, sizes, dtype, -bound, bound)

        a = mt.get_variable("lora_a", experts + reduced + rank, dtype, uniform, input_dims=reduced)
        zeros = jax.nn.initializers.zeros
        b = mt.get_variable("lora_b", experts + rank + new, dtype, zeros, input_dims=rank)
        narrow = mt.einsum([x, a], x.shape - reduced + rank)
        return projection.output + mt.einsum([narrow * self.scale, b], projection.output.shape)

    def _adapts(self, projection: Projection) -> bool:
        name = projection.kernel.name
        if _matches(name, self.unfrozen):
            return False
        if self.variables is None:
            return not projection.expert_dims
        return _names_kernel(name, self.variables)


def is_adapter(name: str) -> bool:
    return name.rpartition("/")[2] in _FACTORS


def factors_of(kernel_name: str) -> list[str]:
    """The names that a kernel's two factors have, if it is adapted."""
    return [kernel_name.removesuffix("kernel") + factor for factor in _FACTORS]


def _names_kernel(name: str, patterns: Sequence[str]) -> bool:
    return _matches(name, patterns) or _matches(name.removesuffix("/kernel"), patterns)


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(re.fullmatch(pattern, name) for pattern in patterns)
