"""A layout on real devices: from named splits to JAX's shardings."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from meshtrain.language.graph import Tensor
from meshtrain.lowering.sharding.layout import Layout, Split
from meshtrain.lowering.sharding.mesh import Mesh


@dataclasses.dataclass(frozen=True)
class Sharder:
    """Applies a layout to arrays on a mesh."""

    mesh: Mesh
    layout: Layout

    def sharding(self, split: Split) -> NamedSharding:
        """JAX's sharding for an array that is split so. The empty split is replicated."""
        return NamedSharding(self.mesh.jax_mesh, _partition_spec(split))

    def constrain(self, array: jax.Array, x: Tensor) -> jax.Array:
        """Tells XLA to shard `array`, the value of `x`, as the layout says."""
        return self.split(array, self.layout.tensor_split(x))

    def split(self, array: jax.Array, split: Split) -> jax.Array:
        """Tells XLA to shard `array` so."""
        if self.mesh.shape.size == 1:
            return array
        return jax.lax.with_sharding_constraint(array, self.sharding(split))

    def per_shard(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Split | Any],
        outputs: Sequence[Split],
        checked: bool = True,
    ) -> Callable[..., Any]:
        """Wraps `function` in `shard_map`, so that each device applies it to its own shards.

        Args:
            inputs: The split of each argument. One that is a pytree has a tree of `PartitionSpec`s.
            outputs: The split of each array that the function returns.
            checked: Whether JAX checks that a result is the same along the axes that do not split
                it. The check saves the gradient an all-reduce along them. JAX cannot check a
                kernel, nor a sort inside a pipeline.
        """
        # With no real device, only `shard_map` tells Pallas which chip it is compiling for.
        if self.mesh.shape.size == 1 and not self.mesh.is_stand_in:
            return function

        def with_flat_results(*arrays: Any) -> tuple[jax.Array, ...]:
            return tuple(jax.tree.leaves(function(*arrays)))

        return jax.shard_map(
            with_flat_results,
            mesh=self.mesh.jax_mesh,
            in_specs=tuple(_partition_spec(x) if isinstance(x, dict) else x for x in inputs),
            out_specs=tuple(_partition_spec(split) for split in outputs),
            check_vma=checked,
        )


def _partition_spec(split: Split) -> PartitionSpec:
    return PartitionSpec(*(axes or None for axes in split.values()))
