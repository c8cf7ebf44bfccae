"""The pictures of `plan.html`, as inline SVG."""

import html
import math
from collections.abc import Sequence

import numpy as np

from meshtrain.planning.report import text as report
from meshtrain.planning.search.plans import Plan

_BLUE, _GREEN, _RED = "#0072b2", "#009e73", "#c22"
_MEMORY_COLORS = (_BLUE, "#56b4e9", _GREEN, "#e69f00", "#cc79a7")  # One for each kind of memory.

# In pixels: a chart's size, and its margins.
_WIDTH, _HEIGHT = 540, 300
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 10, 14, 36


class _Chart:
    """A chart with bytes on its vertical axis. A horizontal position is a fraction of its width.

    It begins with grid lines, and a dashed line at a device's memory if that is within range.
    """

    def __init__(self, most_bytes: float, memory_bytes: float) -> None:
        self._elements: list[str] = []
        if memory_bytes < 3 * most_bytes:  # A line any higher would flatten the data.
            most_bytes = max(most_bytes, memory_bytes)
        self._top_bytes = 1.08 * most_bytes

        # At most six grid lines, at round numbers.
        power_of_ten = 10 ** math.floor(math.log10(self._top_bytes / 2))
        spacing = power_of_ten * math.ceil(self._top_bytes / power_of_ten / 6)
        for level in np.arange(0, self._top_bytes, spacing):
            self._add_horizontal_line(level, 'stroke="#e4e6ee"')
            self.add_text(-0.015, self.y(level) + 4, report.size(level), "end")
        if memory_bytes < self._top_bytes:
            self._add_horizontal_line(memory_bytes, f'stroke="{_RED}" stroke-dasharray="5 4"')
            self.add_text(0.01, self.y(memory_bytes) - 4, "a device's memory", "start")

    def x(self, fraction: float) -> float:
        """Pixels from the left."""
        return round(_LEFT + fraction * (_WIDTH - _LEFT - _RIGHT), 1)

    def y(self, byte_count: float) -> float:
        """Pixels from the top."""
        height = byte_count / self._top_bytes * (_HEIGHT - _BOTTOM - _TOP)
        return round(_HEIGHT - _BOTTOM - height, 1)

    def add(self, element: str) -> None:
        """Draws an SVG element over the earlier ones."""
        self._elements.append(element)

    def add_text(self, fraction: float, y: float, text: str, anchor: str = "middle") -> None:
        self.add(f'<text x="{self.x(fraction)}" y="{y}" text-anchor="{anchor}">{text}</text>')

    def svg(self) -> str:
        return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img">{"".join(self._elements)}</svg>'

    def _add_horizontal_line(self, byte_count: float, style: str) -> None:
        self.add(f'<path d="M{self.x(0)} {self.y(byte_count)}H{self.x(1)}" {style}/>')


def memory_over_step(plan: Plan, memory_bytes: float) -> str:
    """A stacked area chart of each kind of memory, from the start of the step to its end."""
    chart = _Chart(plan.estimated_peak_bytes, memory_bytes)
    stacked = np.cumsum(list(plan.memory_over_step.values()), 0)  # [kind, event]
    # Each area is filled down to zero, so the tallest is drawn first.
    for heights, color in reversed(list(zip(stacked, _MEMORY_COLORS, strict=True))):
        outline = f"M{chart.x(0)} {chart.y(0)}"
        for event, byte_count in enumerate(heights, 1):
            outline += f"V{chart.y(byte_count)}H{chart.x(event / len(heights))}"
        chart.add(f'<path d="{outline}V{chart.y(0)}z" fill="{color}"/>')
    caption = "operations in order, forward and then backward; each loop once"
    chart.add_text(0.5, _HEIGHT - 14, caption)
    return chart.svg()


def memory_legend(plan: Plan) -> str:
    """The key to the colors of `memory_over_step`, as HTML."""
    return "".join(
        f'<i style="background:{color}"></i>{kind}'
        for kind, color in zip(plan.memory_over_step, _MEMORY_COLORS, strict=True)
    )


def time_against_memory(plans: Sequence[Plan], memory_bytes: float) -> str:
    """A dot for each plan. One that is far over a device's memory is drawn at the top edge."""
    largest_peak = max(plan.peak_bytes for plan in plans)
    ceiling = 1.5 * max(memory_bytes, plans[0].peak_bytes)
    chart = _Chart(min(largest_peak, ceiling), memory_bytes)

    times = [plan.estimated_step_seconds for plan in plans]
    left_seconds, right_seconds = 0.98 * min(times), 1.06 * max(times)
    span_seconds = right_seconds - left_seconds
    for fraction in (0.06, 0.35, 0.65, 0.94):
        seconds = left_seconds + fraction * span_seconds
        chart.add_text(fraction, _HEIGHT - 18, report.duration(seconds))

    for rank, plan in reversed(list(enumerate(plans, 1))):  # The best is drawn last, on top.
        fraction = (plan.estimated_step_seconds - left_seconds) / span_seconds
        y = max(_TOP, chart.y(plan.peak_bytes))
        tooltip = html.escape(f"{rank}: {plan.mesh_shape}; {report.verdict(plan)}")
        chart.add(
            f'<circle cx="{chart.x(fraction)}" cy="{y}" r="5" fill="{_dot_color(rank, plan)}">'
            f"<title>{tooltip}</title></circle>"
        )
        label = str(rank)
        if plan.is_own:
            label += " yours"
        if y == _TOP:
            label += f" ({report.size(plan.peak_bytes)})"
        chart.add_text(fraction + 0.016, y + 4, label, "start")
    return chart.svg()


def _dot_color(rank: int, plan: Plan) -> str:
    if not plan.fits:
        return _RED
    return _GREEN if rank == 1 else _BLUE


def shard_grid(columns: int, rows: int) -> str:
    """A variable as a box that is cut into shards, with one device's shard filled in."""
    width, height = 128, 24
    cuts = []
    if columns <= 32:  # Any more would be too close to see.
        cuts += [f"M{width * column / columns:.1f} 0v{height}" for column in range(1, columns)]
    if rows <= 8:
        cuts += [f"M0 {height * row / rows:.1f}h{width}" for row in range(1, rows)]
    shard_width, shard_height = max(1, width / columns), max(1, height / rows)
    return (
        f'<svg width="{width}" height="{height}"><rect width="100%" height="100%" fill="#dde6f0"/>'
        f'<rect width="{shard_width:.1f}" height="{shard_height:.1f}" fill="{_BLUE}"/>'
        f'<path d="{"".join(cuts)}" stroke="white"/></svg>'
    )
