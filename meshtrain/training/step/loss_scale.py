"""Dynamic loss scaling, which keeps small gradients from vanishing in float16."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from meshtrain.language import Graph

_SCALE, _FINITE_STEPS = "loss_scale/scale", "loss_scale/finite_steps"
LOSS_SCALE_SLOTS = (_SCALE, _FINITE_STEPS)
_FIRST_SCALE = 2.0**15
_LARGEST_SCALE = 2.0**30
_GROWTH_PERIOD = 1000


class LossScale:
    """Halves at each overflow, and doubles after a long time with none. Off without float16."""

    def __init__(self, graph: Graph) -> None:
        self._is_on = any(x.dtype == jnp.float16 for x in graph.tensors)

    def initial_slots(self) -> dict[str, jax.Array]:
        slots = {_SCALE: jnp.float32(_FIRST_SCALE), _FINITE_STEPS: jnp.int32(0)}
        return slots if self._is_on else {}

    def value(self, slots: Mapping[str, jax.Array]) -> Any:
        return slots.get(_SCALE, 1.0)

    def metrics(self, slots: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        return {"loss_scale": slots[_SCALE]} if self._is_on else {}

    def next_slots(self, slots: Mapping[str, jax.Array], finite: jax.Array) -> dict[str, jax.Array]:
        if not self._is_on:
            return {}
        count = jnp.where(finite, slots[_FINITE_STEPS] + 1, 0)
        factor = jnp.where(finite, jnp.where(count == _GROWTH_PERIOD, 2.0, 1.0), 0.5)
        scale = jnp.clip(slots[_SCALE] * factor, 1.0, _LARGEST_SCALE)
        return {_SCALE: scale, _FINITE_STEPS: count % _GROWTH_PERIOD}
