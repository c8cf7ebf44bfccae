"""The best plans for several kinds of hardware, side by side."""

from collections.abc import Sequence

from meshtrain.planning.report import text as report
from meshtrain.planning.report.text import Findings

HEADINGS = ("Hardware", "Step", "Tokens/s", "MFU", "Hours", "Cost", "Memory")


def ranked(all_findings: Sequence[Findings]) -> list[Findings]:
    """Those that fit and are in time come first: by cost if all have a price, else by speed."""
    has_prices = all(x.outlook(x.plans[0]).cost for x in all_findings)

    def rank(findings: Findings) -> tuple[bool, bool, float | None]:
        best, is_in_time = findings.plans[0], findings.is_in_time
        cost = findings.outlook(best).cost if has_prices and is_in_time else best.step_seconds
        return not best.fits, not is_in_time, cost

    return sorted(all_findings, key=rank)


def cells(findings: Findings) -> list[str]:
    """One row, under `HEADINGS`."""
    hardware, best = findings.hardware, findings.plans[0]
    if not best.fits:
        return [hardware.description, *["-"] * 5, f"{report.size(findings.shortfall_bytes)} over"]
    outlook = findings.outlook(best)
    return [
        hardware.description,
        report.duration(best.step_seconds),
        f"{outlook.tokens_per_second:,.0f}" if outlook.tokens_per_second else "-",
        f"{outlook.mfu:.0%}",
        *(
            findings.with_range(value, report.amount) if value else "-"
            for value in (outlook.run_hours, outlook.cost)
        ),
        report.verdict(best),
    ]
