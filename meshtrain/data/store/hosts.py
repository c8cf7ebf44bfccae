"""The hosts of a run, as the code that makes a store sees them."""

import dataclasses
from collections.abc import Callable


@dataclasses.dataclass(frozen=True)
class Hosts:
    """The hosts that make the data ready together. The default is one host alone."""

    index: int = 0
    count: int = 1
    wait: Callable[[], None] = lambda: None  # Returns once all have called it.

    def first_host_first(self, make_if_missing: Callable[[], None]) -> None:
        """Has every host make something, but the first before the rest, who may then find it."""
        if self.index == 0:
            make_if_missing()
        self.wait()
        make_if_missing()
