"""Stops every host at one step, so that a run which must stop can still be saved.

Before each step the hosts meet, through the coordinator and not the devices. A host with a reason
to stop brings it to the next meeting, and so none starts a step that another will not take.
"""

import jax

from meshtrain.language.errors import TrainingFailed, UserError
from meshtrain.training import hosts
from meshtrain.training.failures import Terminated

# The others may be stuck in a collective that the failed host never joined.
_PATIENCE_SECONDS = 300


class Stops:
    """One host's side of those meetings."""

    def __init__(self) -> None:
        self._can_save: bool | None = None  # Known once a meeting has ended in a stop.

    def check_others(self, step: int) -> None:
        """Waits for every host to have taken `step` steps. Raises the reason if one must stop."""
        stops = {host: stop for host, stop in enumerate(hosts.gather(None)) if stop}
        if not stops:
            return
        self._can_save = all(stop["step"] == step for stop in stops.values())
        host, stop = min(stops.items())
        if stop["signal"]:
            raise Terminated(stop["reason"], stop["signal"])
        kind = UserError if stop["is_mistake"] else TrainingFailed
        raise kind(f"on host {host}: {stop['reason']}")

    def agree(self, step: int, error: Exception) -> bool:
        """Tells the others of `error`, and returns whether all have stopped after `step` steps."""
        if self._can_save is not None:
            return self._can_save
        if hosts.is_about_a_lost_host(error):
            return False
        own = {
            "step": step,
            "reason": str(error),
            "is_mistake": isinstance(error, UserError),
            "signal": error.signal if isinstance(error, Terminated) else None,
        }
        try:
            stops = hosts.gather(own, _PATIENCE_SECONDS)
        except jax.errors.JaxRuntimeError:
            return False
        return all(stop["step"] == step for stop in stops if stop)
