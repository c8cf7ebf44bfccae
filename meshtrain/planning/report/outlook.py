"""From a plan's step to what a renter asks: how many tokens a second, how long and how much."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from meshtrain.language.errors import UserError, suggest
from meshtrain.planning.hardware.machines import Hardware

Price = float | Mapping[str, float] | None  # For one chip and one hour, or such a price by chip.


class Outlook(NamedTuple):
    """Estimates for a whole run. Each is None if the settings do not tell."""

    tokens_per_second: float | None
    mfu: float
    run_hours: float | None
    cost: float | None


@dataclasses.dataclass(frozen=True)
class Assumptions:
    """What a plan is for. Rows are taken to be full, and all the time to go on steps.

    Args:
        lengths: The sequence length of each feature of tokens.
        flops: Of one step, as MFU counts them.
        steps: None if only the data can tell, as for `TRAIN_EPOCHS` with none at hand.
    """

    batch_size: int
    lengths: Mapping[str, int]
    flops: float
    steps: int | None
    price: Price = None
    deadline_hours: float | None = None

    @property
    def tokens_per_step(self) -> int:
        return self.batch_size * sum(self.lengths.values())

    def outlook(self, step_seconds: float, hardware: Hardware) -> Outlook:
        hours = self.steps * step_seconds / 3600 if self.steps else None
        price = price_of(hardware, self.price)
        return Outlook(
            tokens_per_second=self.tokens_per_step / step_seconds or None,
            mfu=self.flops / (step_seconds * hardware.count * hardware.chip.flops),
            run_hours=hours,
            cost=hours * hardware.chips * price if hours and price else None,
        )

    def __str__(self) -> str:
        batch = f"a batch of {self.batch_size:,}"
        if self.lengths:
            lengths = " + ".join(f"{length:,}" for length in self.lengths.values())
            batch += f" rows of {lengths} tokens"
        if not self.steps:
            return f"{batch}. For the hours, set TRAIN_TOKENS or TRAIN_STEPS"
        tokens = f", which is {self.steps * self.tokens_per_step:,} tokens" if self.lengths else ""
        return f"{batch}, for {self.steps:,} steps{tokens}"


def price_of(hardware: Hardware, price: Price) -> float | None:
    """The price of one of its chips for an hour, if the user has given one."""
    if isinstance(price, Mapping):
        return price.get(hardware.name, price.get(hardware.chip.name))
    return price


def check_prices(price: Price, known_chips: list[str]) -> None:
    for name in price if isinstance(price, Mapping) else ():
        if name not in known_chips and name.rpartition("-")[0] not in known_chips:
            raise UserError(
                f"PRICE_PER_CHIP_HOUR: {name!r} is no chip. {suggest(name, known_chips)}"
            )
