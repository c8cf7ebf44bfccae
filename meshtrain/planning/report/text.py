"""Plans explained in words and in a table."""

import dataclasses
from collections.abc import Callable

from rich import box, filesize
from rich.table import Table
from rich.text import Text

from meshtrain.planning.hardware.machines import Hardware
from meshtrain.planning.report.evidence import Evidence
from meshtrain.planning.report.outlook import Assumptions, Outlook
from meshtrain.planning.search.plans import Plan

HEADINGS = ("", "Plan", "Estimated step", "Estimated peak a device", "Verdict")


@dataclasses.dataclass(eq=False)
class Findings:
    """All that a report tells."""

    hardware: Hardware
    parameters: int
    assumptions: Assumptions
    plans: list[Plan]  # Best first.
    evidence: Evidence
    search_seconds: float = 0.0
    smallest_hardware: str | None = None  # If nothing fits: the least on which something would.
    advice: list[str] = dataclasses.field(default_factory=list)  # On settings that change results.

    def outlook(self, plan: Plan) -> Outlook:
        return self.assumptions.outlook(plan.step_seconds, self.hardware)

    def with_range(self, estimate: float, text: Callable[[float], str]) -> str:
        """An estimate and any likely range, as in "1.25 s (1.11 s to 1.4 s)"."""
        if not self.evidence.errors:
            return text(estimate)
        least, most = self.evidence.likely_range(estimate)
        return f"{text(estimate)} ({text(least)} to {text(most)})"

    @property
    def is_in_time(self) -> bool:
        """Whether the best plan meets any deadline, by estimate."""
        hours, deadline = self.outlook(self.plans[0]).run_hours, self.assumptions.deadline_hours
        return not (hours and deadline) or hours <= deadline

    @property
    def shortfall_bytes(self) -> int:
        """How far the smallest plan is over a device's memory, or its host's; 0 if a plan fits."""
        if self.plans[0].fits:
            return 0
        limit, hosts_limit = self.hardware.memory_bytes, self.hardware.chip.host_memory_bytes
        excesses = [
            max(x.peak_bytes - limit, x.estimated_host_bytes - hosts_limit) for x in self.plans
        ]
        return max(1, round(min(excesses)))


def size(count: float) -> str:
    """A count of bytes as text, such as "1.25 GB"."""
    return filesize.decimal(round(count), precision=2)


def duration(seconds: float) -> str:
    """A time as text, such as "1.25 s" or "125 ms"."""
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


def amount(value: float) -> str:
    """Hours or money, to about three digits: "0.0421", "12.5" or "12,480"."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def settings(plan: Plan) -> dict[str, object]:
    """The plan's settings, by the names of their gin macros."""
    return {name.upper(): value for name, value in vars(plan.choices).items()}


def verdict(plan: Plan) -> str:
    """Whether the plan fits, and whether that is the compiler's word or an estimate."""
    fit = "fits" if plan.fits else "does not fit"
    if plan.compiled_peak_bytes is None:
        return f"{fit}, by estimate only"
    return f"{fit}: compiled, {size(plan.compiled_peak_bytes)}"


def headline(findings: Findings) -> list[str]:
    """A few lines on the best plan, and how the second and the user's own compare with it.

    If nothing fits, the last line says by how much, and what hardware would do.
    """
    best, hardware = findings.plans[0], findings.hardware
    lines = [
        f"{findings.parameters:,} parameters on {hardware.description}, "
        f"whose devices have {size(hardware.memory_bytes)} each. Every time is an estimate.",
        f"It assumes {findings.assumptions}.",
    ]
    if not best.fits:
        larger = findings.smallest_hardware
        remedy = f"By estimate, the smallest that would do is {larger}." if larger else ""
        shortfall = f"Nothing fits: the least plan is {size(findings.shortfall_bytes)} over."
        return [*lines, " ".join([shortfall, *findings.advice, remedy])]
    lines.append(
        f"The best plan takes {findings.with_range(best.step_seconds, duration)} a "
        f"step, and is limited by {best.limiting_factor}. It needs {size(best.peak_bytes)} a "
        f"device, and {verdict(best)}."
    )
    if best.compiled_seconds:
        parts = ", ".join(f"{name} {duration(x)}" for name, x in best.compiled_seconds.items())
        searched = duration(best.estimated_step_seconds)
        lines.append(f"That time is the compiled step's: {parts}. The search said {searched}.")
    lines += _in_words(findings)
    for rank, plan in enumerate(findings.plans[1:], 2):
        name = "The plan with each 'auto' at its default" if plan.is_own else f"Plan {rank}"
        if plan.fits and (plan.is_own or rank == 2):
            step = duration(plan.estimated_step_seconds)
            lines.append(f"{name} takes {step}: {_differences(best, plan)}.")
        elif plan.is_own:
            lines.append(f"{name} needs {size(plan.peak_bytes)}, and {verdict(plan)}.")
    return [*lines, *findings.advice, *filter(None, [findings.evidence.note])]


def _in_words(findings: Findings) -> list[str]:
    outlook, deadline = findings.outlook(findings.plans[0]), findings.assumptions.deadline_hours
    text = f"That is an MFU of {outlook.mfu:.0%}"
    if outlook.tokens_per_second:
        text += f" and {outlook.tokens_per_second:,.0f} tokens a second"
    if outlook.run_hours:
        text += f". The run takes {findings.with_range(outlook.run_hours, amount)} hours"
    if outlook.cost:
        text += f", and costs {findings.with_range(outlook.cost, amount)}"
    lines = [f"{text}."]
    if not findings.is_in_time:
        lines.append(
            f"Nothing that was tried ends within {deadline:g} hours, and this is the fastest. "
            "More chips may need a larger BATCH_SIZE."
        )
    elif deadline and findings.evidence.likely_range(outlook.run_hours or 0)[1] > deadline:
        lines.append(f"It is within {deadline:g} hours by estimate, but not over the whole range.")
    return lines


def _differences(best: Plan, other: Plan) -> str:
    """The part of the step in which `other` loses most, and any in which it gains most.

    For example: "3 ms more of all-gather and 1 ms less of compute".
    """
    extra_seconds = {
        part: other.seconds.get(part, 0) - best.seconds.get(part, 0)
        for part in best.seconds | other.seconds
    }
    ranked = sorted(extra_seconds, key=lambda part: -extra_seconds[part])
    phrases = []
    for part in dict.fromkeys([ranked[0], *(x for x in ranked[-1:] if extra_seconds[x] < 0)]):
        direction = "more" if extra_seconds[part] > 0 else "less"
        phrases.append(f"{duration(abs(extra_seconds[part]))} {direction} of {part}")
    return " and ".join(phrases)


def cells(rank: int, plan: Plan, findings: Findings) -> list[list[str]]:
    """A plan's row of the table: the lines of text under each of `HEADINGS`."""
    label = [str(rank), "yours"] if plan.is_own else [str(rank)]
    bindings = [f"{name} = {value}" for name, value in settings(plan).items() if value != ""]
    times = [f"{part} {duration(seconds)}" for part, seconds in plan.seconds.items()]
    sizes = [f"{kind} {size(count)}" for kind, count in plan.peak_bytes_by_kind.items() if count]
    if plan.estimated_host_bytes:
        sizes.append(f"and on the host {size(plan.estimated_host_bytes)}")
    return [
        label,
        bindings,
        [findings.with_range(plan.estimated_step_seconds, duration), *times],
        [size(plan.estimated_peak_bytes), *sizes],
        [verdict(plan), f"limited by {plan.limiting_factor}"],
    ]


def table(findings: Findings, count: int) -> Table:
    """A table for the terminal, of the first `count` plans and the user's own."""
    result = Table(box=box.SIMPLE_HEAD, show_lines=True, pad_edge=False)
    for heading in HEADINGS:
        may_wrap = heading in ("Plan", "Verdict")
        result.add_column(heading, overflow="fold", no_wrap=not may_wrap)
    for rank, plan in enumerate(findings.plans, 1):
        if rank <= count or plan.is_own:
            row = cells(rank, plan, findings)
            result.add_row(*(Text("\n".join(lines)) for lines in row))
    return result
