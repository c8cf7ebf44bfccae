"""`plan.html`: one page with no script, which loads nothing from elsewhere."""

import html
import math
from collections.abc import Iterator, Sequence

import numpy as np

from meshtrain.language.variables import Variable
from meshtrain.lowering.sharding.layout import LayoutRules
from meshtrain.planning.report import text as report
from meshtrain.planning.search.plans import Plan

_COLORS = ("#0072b2", "#56b4e9", "#009e73", "#e69f00", "#cc79a7")
_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 540, 300, 70, 14, 36
_VARIABLE_HEADINGS = ("Variable", "Shape", "Split", "One device's part", "Copies", "A device holds")
_STYLE = """
body { font: 14px/1.45 system-ui, sans-serif; max-width: 1120px; margin: 2em auto; padding: 0 1em;
  color: #1c2430; background: white }
h1 { font-size: 1.5em } h2 { font-size: 1.1em; margin-top: 1.6em }
.charts { display: flex; flex-wrap: wrap; gap: 0 24px } .charts > div { flex: 1 1 420px }
svg text { font-size: 12px; fill: #445 } table { border-collapse: collapse; width: 100% }
td, th { text-align: left; vertical-align: top; padding: .4em .8em .4em 0;
  border-bottom: 1px solid #dde }
small { color: #667; white-space: nowrap }
i { display: inline-block; width: .8em; height: .8em; margin: 0 .3em 0 .8em }
"""


def page(findings: report.Findings, variables: Sequence[Variable]) -> str:
    best, limit = findings.plans[0], findings.hardware.chip.memory_bytes
    legend = "".join(
        f'<i style="background:{color}"></i>{kind}'
        for kind, color in zip(best.memory_over_step, _COLORS, strict=True)
    )
    plans = [
        [_cell(lines, ranked=column != 1) for column, lines in enumerate(report.cells(rank, plan))]
        for rank, plan in enumerate(findings.plans, 1)
    ]
    largest = [[html.escape(name), report.size(count)] for name, count in best.largest_tensors]
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>meshtrain plan</title><style>{_STYLE}</style>
<h1>A plan for {html.escape(findings.hardware.name)}</h1>
<p>{"<br>".join(map(html.escape, report.headline(findings)))}</p>
<div class="charts">
<div><h2>Estimated memory over the step, plan 1</h2>{_memory_chart(best, limit)}{legend}</div>
<div><h2>Estimated time against memory</h2>{_plans_chart(findings.plans, limit)}</div>
</div>
<h2>The plans</h2>{_table(report.HEADINGS, plans)}
<h2>The largest tensors at the peak of plan 1</h2>{_table(["Tensor", "A device holds"], largest)}
<h2>How each variable lies on the mesh {html.escape(best.mesh_shape)}</h2>
{_table(_VARIABLE_HEADINGS, list(_variable_rows(best, variables)))}
</html>
"""


def _cell(lines: Sequence[str], ranked: bool) -> str:
    first, *rest = (html.escape(line).replace(",", ",<wbr>") for line in lines)
    return "<br>".join(
        [f"<b>{first}</b>", *(f"<small>{x}</small>" for x in rest)] if ranked else [first, *rest]
    )


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>\n" for row in rows)
    return f"<table><tr>{head}</tr>\n{body}</table>"


class _Chart:
    """Bytes go up. Across go shares of the width."""

    def __init__(self, most_bytes: float, limit: float) -> None:
        self._top = 1.08 * (max(most_bytes, limit) if limit < 3 * most_bytes else most_bytes)
        self.parts: list[str] = []
        unit = 10 ** math.floor(math.log10(self._top / 2))
        for tick in np.arange(0, self._top, unit * math.ceil(self._top / unit / 6)):
            self._rule(tick, 'stroke="#e4e6ee"')
            self.text(-0.015, self.y(tick) + 4, report.size(tick), "end")
        if limit < self._top:
            self._rule(limit, 'stroke="#c22" stroke-dasharray="5 4"')
            self.text(0.01, self.y(limit) - 4, "a device's memory", "start")

    def x(self, share: float) -> float:
        return round(_LEFT + share * (_WIDTH - _LEFT - 10), 1)

    def y(self, count: float) -> float:
        return round(_HEIGHT - _BOTTOM - count / self._top * (_HEIGHT - _BOTTOM - _TOP), 1)

    def text(self, share: float, y: float, text: str, anchor: str = "middle") -> None:
        self.parts.append(f'<text x="{self.x(share)}" y="{y}" text-anchor="{anchor}">{text}</text>')

    def svg(self) -> str:
        return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img">{"".join(self.parts)}</svg>'

    def _rule(self, count: float, style: str) -> None:
        self.parts.append(f'<path d="M{self.x(0)} {self.y(count)}H{self.x(1)}" {style}/>')


def _memory_chart(plan: Plan, limit: float) -> str:
    chart = _Chart(plan.estimated_peak_bytes, limit)
    tops = np.cumsum(list(plan.memory_over_step.values()), 0)
    for top, color in reversed(list(zip(tops, _COLORS, strict=True))):
        steps = "".join(f"V{chart.y(n)}H{chart.x((i + 1) / len(top))}" for i, n in enumerate(top))
        chart.parts.append(
            f'<path d="M{chart.x(0)} {chart.y(0)}{steps}V{chart.y(0)}z" fill="{color}"/>'
        )
    chart.text(0.5, _HEIGHT - 14, "operations in order, forward and then backward; each loop once")
    return chart.svg()


def _plans_chart(plans: Sequence[Plan], limit: float) -> str:
    chart = _Chart(
        min(max(plan.peak_bytes for plan in plans), 1.5 * max(limit, plans[0].peak_bytes)), limit
    )
    times = [plan.estimated_step_seconds for plan in plans]
    least, most = 0.98 * min(times), 1.06 * max(times)
    for share in (0.06, 0.35, 0.65, 0.94):
        chart.text(share, _HEIGHT - 18, report.duration(least + share * (most - least)))
    for rank, plan in reversed(list(enumerate(plans, 1))):
        share = (plan.estimated_step_seconds - least) / (most - least)
        y = max(_TOP, chart.y(plan.peak_bytes))
        color = "#c22" if not plan.fits else _COLORS[2 if rank == 1 else 0]
        title = html.escape(f"{rank}: {plan.mesh_shape}; {report.verdict(plan)}")
        chart.parts.append(
            f'<circle cx="{chart.x(share)}" cy="{y}" r="5" fill="{color}">'
            f"<title>{title}</title></circle>"
        )
        off_the_chart = f" ({report.size(plan.peak_bytes)})" if y == _TOP else ""
        chart.text(share + 0.016, y + 4, f"{rank}{' yours' * plan.is_own}{off_the_chart}", "start")
    return chart.svg()


def _variable_rows(plan: Plan, variables: Sequence[Variable]) -> Iterator[list[str]]:
    layout = plan.rules
    for variable in variables:
        split = {name: axes for name, axes in layout.storage_split(variable).items() if axes}
        ways = [layout.ways(axes) for axes in split.values()]
        parts = math.prod(ways)
        words = variable.name, str(variable.shape), str(LayoutRules(split)) or "whole"
        yield [
            *map(html.escape, words),
            _shards(math.prod(ways[:1]), math.prod(ways[1:])),
            str(layout.mesh_shape.size // parts),
            report.size(variable.value.bytes / parts),
        ]


def _shards(across: int, down: int) -> str:
    """The variable as a box, cut by its first split across and by the others down."""
    width, height = 128, 24
    cuts = [f"M{width * i / across:.1f} 0v{height}" for i in range(1, across) if across <= 32]
    cuts += [f"M0 {height * i / down:.1f}h{width}" for i in range(1, down) if down <= 8]
    return (
        f'<svg width="{width}" height="{height}"><rect width="100%" height="100%" fill="#dde6f0"/>'
        f'<rect width="{max(1, width / across):.1f}" height="{max(1, height / down):.1f}" '
        f'fill="{_COLORS[0]}"/>'
        f'<path d="{"".join(cuts)}" stroke="white"/></svg>'
    )
