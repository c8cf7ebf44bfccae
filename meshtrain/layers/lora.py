"""LoRA (Hu et al., 2021): trains a change of low rank to each dense layer, and freezes the rest.

y = x . kernel + (alpha / rank) * (x . lora_a) . lora_b

kernel   [*inputs, *outputs]      frozen
lora_a   [*inputs, lora_rank]     starts at random
lora_b   [lora_rank, *outputs]    starts at zero, so the model starts as it was
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from meshtrain import language as mt
from meshtrain.language import Dimension, Graph, Tensor, UserError, VariableDType
from meshtrain.language.errors import suggest
from meshtrain.language.graph import Variable
from meshtrain.language.patterns import matches_any
from meshtrain.layers.transforms import Multiply, Projection, Transform

_FACTORS = ("lora_a", "lora_b")


@dataclasses.dataclass(frozen=True)
class LoRA(Transform):
    """Adapters of one rank.

    Args:
        variables: Regular expressions for the kernels to adapt, or for their layers. By default,
            every dense layer.
        unfrozen: Regular expressions for variables that are trained whole, such as a new head.
        adapts_experts: Whether that default takes in the experts.
    """

    rank: int
    alpha: float
    variables: Sequence[str] | None = None
    unfrozen: Sequence[str] = ()
    adapts_experts: bool = True

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    @classmethod
    def from_record(cls, record: Mapping[str, str]) -> "LoRA | None":
        """The adapters of a checkpoint, if it has any."""
        if "LORA_RANK" not in record:
            return None
        return cls(int(record["LORA_RANK"]), float(record["LORA_ALPHA"]))

    def recorded(self) -> dict[str, str]:
        return {"LORA_RANK": str(self.rank), "LORA_ALPHA": str(self.alpha)}

    def freezes(self, name: str) -> bool:
        return not self.adds(name) and not matches_any(name, self.unfrozen)

    def adds(self, name: str) -> bool:
        return name.rpartition("/")[2] in _FACTORS

    def beside(self, name: str) -> list[str]:
        layer, _, last = name.rpartition("/")
        return [f"{layer}/{factor}" for factor in _FACTORS] if last == "kernel" else []

    def check(self, graph: Graph) -> None:
        adapted = [name for name in graph.variables if graph.variables.keys() & self.beside(name)]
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

    def folded(self, variable: Variable, weights: jax.Array, *added: jax.Array) -> jax.Array:
        """A kernel's weights with its adapter's change added, in float32."""
        assert variable.input_dims
        a, b = added
        leading = weights.shape[: variable.shape.axis(variable.input_dims[0])]
        a, b = a.reshape(*leading, -1, self.rank), b.reshape(*leading, self.rank, -1)
        change = jnp.matmul(a, b, precision="highest")  # [*leading, inputs, outputs]
        return weights.astype(jnp.float32) + self.scale * change.reshape(weights.shape)

    def product(self, inner: Multiply, projection: Projection, x: Tensor, kernel: Tensor) -> Tensor:
        y = inner(projection, x, kernel)
        if not self._adapts(projection):
            return y
        a, b = self._factors(projection, x.dtype)
        narrow = mt.einsum([x, a], x.shape - projection.reduced_dims + a.shape["lora_rank"])
        return y + mt.einsum([narrow * self.scale, b], y.shape)

    def matrix(self, projection: Projection, kernel: Tensor) -> Tensor:
        if not self._adapts(projection):
            return kernel
        return kernel + self.scale * mt.einsum(
            self._factors(projection, kernel.dtype), kernel.shape
        )

    def _factors(self, projection: Projection, activation: jnp.dtype) -> tuple[Tensor, Tensor]:
        experts, reduced, new = projection.expert_dims, projection.reduced_dims, projection.new_dims
        rank, dtype = Dimension("lora_rank", self.rank), VariableDType("float32", None, activation)
        bound = 1 / math.sqrt(reduced.size)  # As in PEFT.

        def uniform(key: jax.Array, sizes: Sequence[int], dtype: jnp.dtype) -> jax.Array:
            return jax.random.uniform(key, sizes, dtype, -bound, bound)

        a = mt.get_variable("lora_a", experts + reduced + rank, dtype, uniform, input_dims=reduced)
        zeros = jax.nn.initializers.zeros
        b = mt.get_variable("lora_b", experts + rank + new, dtype, zeros, input_dims=rank)
        return a, b

    def _adapts(self, projection: Projection) -> bool:
        name = projection.name
        if matches_any(name, self.unfrozen):
            return False
        if self.variables is None:
            return self.adapts_experts or not projection.expert_dims
        return _names_kernel(name, self.variables)


def _names_kernel(name: str, patterns: Sequence[str]) -> bool:
    return matches_any(name, patterns) or matches_any(name.removesuffix("/kernel"), patterns)
