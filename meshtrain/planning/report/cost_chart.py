"""The picture of `plan.html` that compares hardware: cost against hours, as inline SVG."""

import html
import math
from collections.abc import Callable, Sequence

from meshtrain.planning.report.text import Findings, amount

_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
# In pixels: the chart's size, and its margins.
_WIDTH, _HEIGHT = 1100, 400
_LEFT, _RIGHT, _TOP, _BOTTOM = 80, 70, 20, 46
_LABEL_WIDTH, _LABEL_HEIGHT = 64, 14

_Pixel = tuple[float, float]


def cost_against_hours(all_findings: Sequence[Findings]) -> str:
    """A dot for each that fits, and a line through each chip's. The first has its ranges too.

    With no prices the cost is in chip-hours. With no length of the run, both are for one step.
    """
    fitting = [findings for findings in all_findings if findings.plans[0].fits]
    if not fitting:
        return ""
    outlooks = [findings.outlook(findings.plans[0]) for findings in fitting]
    unit = "hours" if outlooks[0].run_hours else "seconds a step"
    has_prices = all(outlook.cost for outlook in outlooks)
    points = {}
    for findings, outlook in zip(fitting, outlooks, strict=True):
        time = outlook.run_hours or findings.plans[0].step_seconds
        points[findings] = time, (has_prices and outlook.cost) or time * findings.hardware.chips

    chosen, deadline = fitting[0], fitting[0].assumptions.deadline_hours
    ends = list(zip(*map(chosen.evidence.likely_range, points[chosen]), strict=True))
    times, costs = zip(*points.values(), *ends, strict=True)
    x, across = _log_axis([*times, *filter(None, [deadline])], _LEFT, _WIDTH - _RIGHT)
    y, up = _log_axis(costs, _HEIGHT - _BOTTOM, _TOP)

    elements = [_text(_WIDTH / 2, _HEIGHT - 4, unit)]
    for tick in across:
        elements.append(f'<path d="M{x(tick)} {_TOP}V{_HEIGHT - _BOTTOM}" stroke="#e4e6ee"/>')
        elements.append(_text(x(tick), _HEIGHT - _BOTTOM + 16, amount(tick)))
    for tick in up:
        elements.append(f'<path d="M{_LEFT} {y(tick)}H{_WIDTH - _RIGHT}" stroke="#e4e6ee"/>')
        elements.append(_text(_LEFT - 8, y(tick) + 4, amount(tick), "end"))
    if deadline:
        line = f"M{x(deadline)} {_TOP}V{_HEIGHT - _BOTTOM}"
        elements.append(f'<path d="{line}" stroke="#c22" stroke-dasharray="5 4"/>')
        elements.append(_text(x(deadline), _TOP - 6, "the deadline"))
    (x1, y1), (x2, y2) = ((x(time), y(cost)) for time, cost in ends)
    elements.append(f'<path d="M{x1} {y1}L{x2} {y2}" stroke="#1c2430" stroke-dasharray="2 3"/>')

    labels: list[_Pixel] = []
    for index, chip in enumerate(dict.fromkeys(each.hardware.chip for each in fitting)):
        color = _COLORS[index % len(_COLORS)]
        of_chip = sorted((e for e in fitting if e.hardware.chip == chip), key=points.__getitem__)
        pixels = [(x(points[each][0]), y(points[each][1])) for each in of_chip]
        path = "L".join(f"{left} {top}" for left, top in pixels)
        elements.append(f'<path d="M{path}" stroke="{color}" fill="none"/>')
        for each, (left, top) in zip(of_chip, pixels, strict=True):
            radius = 8 if each is chosen else 4
            elements.append(f'<circle cx="{left}" cy="{top}" r="{radius}" fill="{color}"/>')
            labels.append(_clearest([(left + radius, top + 16), (left + radius, top - 8)], labels))
            label = _text(*labels[-1], each.hardware.name, "start")
            elements.append(label.replace("<text", f'<text style="fill:{color}"', 1))
    title = f"Estimated {'cost' if has_prices else f'chip-{unit}'} against {unit}"
    return (
        f"<h2>{title}</h2>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img">{"".join(elements)}</svg>'
        "<small>The large dot is the choice, and the dotted line its likely range.</small>"
    )


def _clearest(places: Sequence[_Pixel], labels: Sequence[_Pixel]) -> _Pixel:
    """The first of the places at which a label would overlap the fewest others."""

    def overlaps(place: _Pixel) -> int:
        left, top = place
        return sum(abs(left - x) < _LABEL_WIDTH and abs(top - y) < _LABEL_HEIGHT for x, y in labels)

    return min(places, key=overlaps)


def _log_axis(
    values: Sequence[float], start: int, end: int
) -> tuple[Callable[[float], float], list[float]]:
    """From a value to its pixel, and the round values to mark."""
    low, high = min(values) / 1.1, max(values) * 1.1

    def pixel(value: float) -> float:
        return round(start + (end - start) * math.log(value / low) / math.log(high / low), 1)

    digits = (1, 2, 5) if high > 12 * low else (1, 1.5, 2, 3, 4, 5, 7)
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)))
    ticks = [digit * 10.0**power for power in powers for digit in digits]
    return pixel, [tick for tick in ticks if low <= tick <= high]


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{html.escape(text)}</text>'
