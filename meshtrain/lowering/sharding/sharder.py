"""A layout on real devices: from named splits to JAX's shardings."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from meshtrain.language.tensor import Tensor
from meshtrain.lowering.sharding.layout import Layout, Split
from meshtrain.lowering.sharding.mesh import Mesh


@dataclasses.dataclass(frozen=True)
class Sharder:
    mesh: Mesh
    layout: Layout

    def sharding(self, split: Split) -> NamedSharding:
        return NamedSharding(self.mesh.jax_mesh, _spec(split))

    def constrain(self, array: jax.Array, x: Tensor) -> jax.Array:
        if self.mesh.shape.size == 1:
            return array
        return jax.lax.with_sharding_constraint(array, self.sharding(self.layout.tensor_split(x)))

    def per_shard(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Split | Any],
        outputs: Sequence[Split],
        checked: bool = True,
    ) -> Callable[..., Any]:
        """`function`, applied by each device to its own part of the arrays.

        An input that is a pytree has a tree of `PartitionSpec`s. Kernels cannot be `checked`.
        """
        if self.mesh.shape.size == 1:
            return function
        return jax.shard_map(
            lambda *arrays: tuple(jax.tree.leaves(function(*arrays))),
            mesh=self.mesh.jax_mesh,
            in_specs=tuple(_spec(x) if isinstance(x, dict) else x for x in inputs),
            out_specs=tuple(map(_spec, outputs)),
            check_vma=checked,
        )


def _spec(split: Split) -> PartitionSpec:
    return PartitionSpec(*(axes or None for axes in split.values()))
