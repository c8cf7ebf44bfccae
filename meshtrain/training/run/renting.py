"""Chooses how many chips to rent: the cheapest that finish in time."""

import math
from collections.abc import Iterator

from meshtrain.language import UserError
from meshtrain.planning.hardware.machines import MAX_DEVICES, Hardware
from meshtrain.planning.report.text import Findings
from meshtrain.planning.search.planner import BUDGET
from meshtrain.training.run.solving import Solver

# With no deadline, more chips are worth this much more than the least cost.
_PRICE_OF_SPEED = 1.1
# Costs rise with the count from here on, so larger ones are not tried.
_TOO_DEAR = 1.15


def survey(solver: Solver) -> list[Findings]:
    """A short search at each count that can be rented, from the fewest that hold the state."""
    hardware, found = solver.planner.hardware, list[Findings]()
    state_bytes = sum(x.value.bytes for x in solver.workload.graph.all_variables)
    if solver.setup.experiment.parallelism.offload == "none":
        state_bytes += round(sum(solver.workload.slots.values()))
    refusal = UserError(f"no number of {hardware.chip.name} holds this model")
    for count in _counts(hardware, solver.setup.experiment.batch_size):
        if count * hardware.memory_bytes < state_bytes:
            continue
        try:
            found.append(solver.on(hardware.with_count(count)).search(BUDGET // 16, 1, most_axes=2))
        except UserError as error:  # Nothing divides the model or the batch over so many.
            refusal = error
            continue
        fitting = [x for x in found if x.plans[0].fits]
        if found[-1].plans[0].fits and _is_last(fitting):
            break
    if not found:
        raise refusal
    return found


def _is_last(fitting: list[Findings]) -> bool:
    """Whether the latest is no faster than the one before, or is dearer than one that would do."""
    *earlier, latest = fitting
    if earlier and latest.plans[0].step_seconds >= earlier[-1].plans[0].step_seconds:
        return True
    least = min((_chip_seconds(x) for x in earlier if x.is_in_time), default=math.inf)
    return _chip_seconds(latest) > _TOO_DEAR * least


def best_of(surveyed: list[Findings]) -> Findings:
    """The cheapest that is in time, or with none the fastest. All are of one chip."""
    fitting = [x for x in surveyed if x.plans[0].fits]
    if not fitting:
        return min(surveyed, key=lambda x: x.shortfall_bytes)
    in_time = [x for x in fitting if x.is_in_time]
    if in_time and in_time[0].assumptions.deadline_hours:
        return min(in_time, key=_chip_seconds)
    least = min(map(_chip_seconds, in_time), default=math.inf)
    affordable = [x for x in fitting if _chip_seconds(x) <= _PRICE_OF_SPEED * least]
    return min(affordable, key=lambda x: x.plans[0].step_seconds)


def _chip_seconds(findings: Findings) -> float:
    return findings.hardware.count * findings.plans[0].step_seconds


def _counts(hardware: Hardware, batch_size: int) -> Iterator[int]:
    """Powers of two, and whole nodes or slices that divide the batch. A TPU host has 4 chips."""
    chip = hardware.chip
    fewest = 4 * chip.devices_per_chip if chip.platform == "tpu" else 1
    for count in range(fewest, MAX_DEVICES + 1):
        is_whole = count % chip.island_size == 0
        if (count.bit_count() == 1 and (is_whole or count < chip.island_size)) or (
            is_whole and batch_size % count == 0
        ):
            yield count
