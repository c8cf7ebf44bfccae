"""Plans explained in words and in a table."""

import dataclasses
from collections.abc import Sequence

from rich import box, filesize
from rich.table import Table
from rich.text import Text

from meshtrain.planning.hardware.chips import Hardware
from meshtrain.planning.search.plans import Plan


@dataclasses.dataclass
class Findings:
    hardware: Hardware
    parameters: int
    plans: list[Plan]  # Best first.
    search_seconds: float = 0.0
    smallest_hardware: str | None = None  # That would do, if nothing fits on this.

    @property
    def shortfall_bytes(self) -> int:
        least = min(plan.peak_bytes for plan in self.plans)
        return 0 if self.plans[0].fits else max(1, round(least - self.hardware.chip.memory_bytes))


def size(count: float) -> str:
    return filesize.decimal(round(count), precision=2)


def duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


def settings(plan: Plan) -> dict[str, object]:
    return {name.upper(): value for name, value in vars(plan.choices).items()}


def verdict(plan: Plan) -> str:
    fit = "fits" if plan.fits else "does not fit"
    if plan.compiled_peak_bytes is None:
        return f"{fit}, by estimate only"
    return f"{fit}: compiled, {size(plan.compiled_peak_bytes)}"


def headline(findings: Findings) -> list[str]:
    best, hardware = findings.plans[0], findings.hardware
    lines = [
        f"{findings.parameters:,} parameters on {hardware.name}, "
        f"with {size(hardware.chip.memory_bytes)} a device. Every time is an estimate."
    ]
    if not best.fits:
        larger = findings.smallest_hardware
        remedy = f"By estimate, the smallest that would do is {larger}." if larger else ""
        lines.append(
            f"Nothing fits: the least plan is {size(findings.shortfall_bytes)} over. {remedy}"
        )
        return lines
    lines.append(
        f"The best plan takes {duration(best.estimated_step_seconds)} a step, is limited by "
        f"{best.limiting_factor}, and {verdict(best)}."
    )
    for rank, plan in enumerate(findings.plans[1:], 2):
        name = "Your own" if plan.is_own else f"Plan {rank}"
        if plan.fits and (plan.is_own or rank == 2):
            lines.append(
                f"{name} takes {duration(plan.estimated_step_seconds)}: {reason(best, plan)}."
            )
        elif plan.is_own:
            lines.append(f"{name} needs {size(plan.peak_bytes)}, and {verdict(plan)}.")
    return lines


def reason(best: Plan, other: Plan) -> str:
    """The two largest differences in where the time goes, what is lost first."""
    gaps = {
        k: other.seconds.get(k, 0) - best.seconds.get(k, 0) for k in best.seconds | other.seconds
    }
    largest = sorted(gaps, key=lambda kind: -abs(gaps[kind]))[:2]
    return " and ".join(
        f"{duration(abs(gaps[kind]))} {'more' if gaps[kind] > 0 else 'less'} of {kind}"
        for kind in sorted(largest, key=lambda kind: -gaps[kind])
    )


def cells(rank: int, plan: Plan) -> list[list[str]]:
    """The lines of each column of the table. A column's first line is its total."""
    return [
        [f"{rank}", *["yours"] * plan.is_own],
        [f"{name} = {value}" for name, value in settings(plan).items() if value != ""],
        [
            duration(plan.estimated_step_seconds),
            *(f"{kind} {duration(seconds)}" for kind, seconds in plan.seconds.items()),
        ],
        [
            size(plan.estimated_peak_bytes),
            *(f"{kind} {size(count)}" for kind, count in plan.peak_bytes_by_kind.items() if count),
        ],
        [verdict(plan), f"limited by {plan.limiting_factor}"],
    ]


HEADINGS = ("", "Plan", "Estimated step", "Estimated peak a device", "Verdict")


def table(plans: Sequence[Plan], shown: Sequence[Plan]) -> Table:
    result = Table(box=box.SIMPLE_HEAD, show_lines=True, pad_edge=False)
    for heading in HEADINGS:
        result.add_column(
            heading, overflow="fold", no_wrap=heading.startswith("Est") or not heading
        )
    for rank, plan in enumerate(plans, 1):
        if plan in shown:
            result.add_row(*(Text("\n".join(lines)) for lines in cells(rank, plan)))
    return result
