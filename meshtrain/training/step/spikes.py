"""`SKIP_SPIKES`: finds a step whose loss or gradient norm is far above the recent ones."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

_RECENT, _COUNT = "spikes/recent", "spikes/count"
SPIKE_SLOTS = (_RECENT, _COUNT)

_WINDOW = 128  # Steps, as in MaxText and Levanter. No step is judged until it is half full.


class SpikeFilter:
    """Its state is two slots beside the optimizer's. With no threshold, it has none.

    A spike joins the window too. So a lasting rise, as from new data, is soon taken as usual.

    Args:
        deviations: How many standard deviations above the window's mean a spike is.
    """

    def __init__(self, deviations: float | None) -> None:
        self._deviations = deviations

    def initial_slots(self) -> dict[str, jax.Array]:
        if not self._deviations:
            return {}
        return {_RECENT: jnp.zeros((_WINDOW, 2)), _COUNT: jnp.int32(0)}

    def judge(
        self, slots: Mapping[str, jax.Array], values: jax.Array, counts: jax.Array
    ) -> tuple[jax.Array, dict[str, jax.Array]]:
        """Whether a step is a spike, and the slots after it.

        Args:
            values: [2], its loss and its gradient norm.
            counts: False if those are not finite, or if it had nothing to learn.
        """
        if not self._deviations:
            return jnp.bool(False), {}
        recent, count = slots[_RECENT], slots[_COUNT]
        is_filled = (jnp.arange(_WINDOW) < count)[:, None]
        mean, deviation = recent.mean(0, where=is_filled), recent.std(0, where=is_filled)
        is_high = (values > mean + self._deviations * deviation).any()
        recent = jnp.where(counts, recent.at[count % _WINDOW].set(values), recent)
        return counts & is_high & (count >= _WINDOW // 2), {_RECENT: recent, _COUNT: count + counts}
