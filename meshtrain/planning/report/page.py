"""`plan.html`: one page with no script, which loads nothing from elsewhere."""

import html
import math
from collections.abc import Sequence

from meshtrain.language.graph import Variable
from meshtrain.lowering.sharding.layout import Layout, LayoutRules
from meshtrain.planning.report import charts, comparison
from meshtrain.planning.report import text as report
from meshtrain.planning.report.cost_chart import cost_against_hours

_VARIABLE_HEADINGS = ("Variable", "Shape", "Split", "One device's part", "Copies", "A device holds")
_STYLE = """
body { font: 14px/1.45 system-ui, sans-serif; max-width: 1120px; margin: 2em auto; padding: 0 1em;
  color: #1c2430; background: white }
h1 { font-size: 1.5em } h2 { font-size: 1.1em; margin-top: 1.6em }
.charts { display: flex; flex-wrap: wrap; gap: 0 24px } .charts > div { flex: 1 1 420px }
svg text { font-size: 12px; fill: #445 } table { border-collapse: collapse; width: 100% }
td, th { text-align: left; vertical-align: top; padding: .4em .8em .4em 0;
  border-bottom: 1px solid #dde }
pre { white-space: pre-wrap; background: #f3f5f9; padding: .8em; font-size: 12px }
small { color: #667; white-space: nowrap }
i { display: inline-block; width: .8em; height: .8em; margin: 0 .3em 0 .8em }
"""


def page(
    all_findings: Sequence[report.Findings],
    surveyed: Sequence[report.Findings],
    variables: Sequence[Variable],
    command: str,
) -> str:
    """The whole page. It compares the hardware, and then the plans for the first kind.

    Args:
        surveyed: The other counts of chips that were tried.
    """
    findings = all_findings[0]
    best, memory_bytes = findings.plans[0], findings.hardware.memory_bytes
    memory_chart = charts.memory_over_step(best, memory_bytes) + charts.memory_legend(best)
    plans_chart = charts.time_against_memory(findings.plans, memory_bytes)
    plan_rows = [
        _plan_row(report.cells(rank, plan, findings)) for rank, plan in enumerate(findings.plans, 1)
    ]
    largest = [[html.escape(name), report.size(count)] for name, count in best.largest_tensors]
    layout = best.rules
    variable_rows = [_variable_row(variable, layout) for variable in variables]
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>meshtrain plan</title><style>{_STYLE}</style>
{_comparison(all_findings, surveyed)}<h1>A plan for {html.escape(findings.hardware.name)}</h1>
<p>{"<br>".join(map(html.escape, report.headline(findings)))}</p>
<pre>{html.escape(command)}</pre>
<div class="charts">
<div><h2>Estimated memory over the step, plan 1</h2>{memory_chart}</div>
<div><h2>Estimated time against memory</h2>{plans_chart}</div>
</div>
<h2>The plans</h2>{_table(report.HEADINGS, plan_rows)}
<h2>The largest tensors at the peak of plan 1</h2>{_table(["Tensor", "A device holds"], largest)}
<h2>How each variable lies on the mesh {html.escape(best.mesh_shape)}</h2>
{_table(_VARIABLE_HEADINGS, variable_rows)}
</html>
"""


def _comparison(
    all_findings: Sequence[report.Findings], surveyed: Sequence[report.Findings]
) -> str:
    if len(all_findings) + len(surveyed) < 2:
        return ""
    rows = [list(map(html.escape, comparison.cells(findings))) for findings in all_findings]
    chart = cost_against_hours([*all_findings, *surveyed])
    return f"<h1>Which hardware</h1>{_table(comparison.HEADINGS, rows)}{chart}\n"


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A table of cells that are HTML already."""
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    body = ""
    for row in rows:
        cells = "".join(f"<td>{cell}</td>" for cell in row)
        body += f"<tr>{cells}</tr>\n"
    return f"<table><tr>{head}</tr>\n{body}</table>"


def _plan_row(cells: Sequence[Sequence[str]]) -> list[str]:
    """The cells of one plan. Except among the settings, a cell's first line is its main one."""
    row = []
    for heading, plain_lines in zip(report.HEADINGS, cells, strict=True):
        # A long list of rules may break after any comma.
        lines = [html.escape(line).replace(",", ",<wbr>") for line in plain_lines]
        if heading != "Plan":
            lines = [f"<b>{lines[0]}</b>", *(f"<small>{line}</small>" for line in lines[1:])]
        row.append("<br>".join(lines))
    return row


def _variable_row(variable: Variable, layout: Layout) -> list[str]:
    """The cells under `_VARIABLE_HEADINGS` for one variable, as it is stored."""
    split = {name: axes for name, axes in layout.storage_split(variable).items() if axes}
    ways = [layout.ways(axes) for axes in split.values()]
    shards = math.prod(ways)
    return [
        html.escape(variable.name),
        html.escape(str(variable.shape)),
        html.escape(str(LayoutRules(split)) or "whole"),
        # The first dimension that is split goes across, and all the others go down.
        charts.shard_grid(columns=math.prod(ways[:1]), rows=math.prod(ways[1:])),
        str(layout.mesh_shape.size // shards),
        report.size(variable.value.bytes / shards),
    ]
