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
    """Halves the scale at each overflow, and doubles it after many steps with none.

    Its state is two slots beside the optimizer's. For a graph with no float16 it is off: it has no
    slots, and its value is 1.
    """

    def __init__(self, graph: Graph) -> None:
        self.is_on = any(x.dtype == jnp.float16 for x in graph.tensors)

    def initial_slots(self) -> dict[str, jax.Array]:
        if not self.is_on:
            return {}
        return {_SCALE: jnp.float32(_FIRST_SCALE), _FINITE_STEPS: jnp.int32(0)}

    def value(self, slots: Mapping[str, jax.Array]) -> Any:
        """What to multiply the loss by."""
        return slots.get(_SCALE, 1.0)

    def metrics(self, slots: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        return {"loss_scale": slots[_SCALE]} if self.is_on else {}

    def next_slots(
        self, slots: Mapping[str, jax.Array], is_finite: jax.Array
    ) -> dict[str, jax.Array]:
        """The slots after a step whose loss and gradients were finite, or not."""
        if not self.is_on:
            return {}
        finite_steps = jnp.where(is_finite, slots[_FINITE_STEPS] + 1, 0)
        growth = jnp.where(finite_steps == _GROWTH_PERIOD, 2.0, 1.0)
        factor = jnp.where(is_finite, growth, 0.5)
        scale = jnp.clip(slots[_SCALE] * factor, 1.0, _LARGEST_SCALE)
        return {_SCALE: scale, _FINITE_STEPS: finite_steps % _GROWTH_PERIOD}
