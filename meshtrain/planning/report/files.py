"""What a plan leaves for programs: `plan.json`, and `plan.gin` for the next run."""

import json
from collections.abc import Sequence
from typing import Any

from meshtrain.planning.report import text as report
from meshtrain.planning.search.plans import Plan


def plan_files(
    all_findings: Sequence[report.Findings],
    surveyed: Sequence[report.Findings],
    command: str,
) -> dict[str, str]:
    """The text of each, by its name. Each kind of hardware that was compared has a gin file too."""
    chosen = all_findings[0]
    best, tried = chosen.plans[0], [*all_findings, *surveyed]
    summary = {
        "hardware": chosen.hardware.name,
        "parameters": chosen.parameters,
        "batch_size": chosen.assumptions.batch_size,
        "lengths": chosen.assumptions.lengths,
        "steps": chosen.assumptions.steps,
        "error_range": chosen.evidence.errors,
        "evidence": chosen.evidence.note,
        "search_seconds": sum(findings.search_seconds for findings in tried),
        "command": command,
        "advice": chosen.advice,
        "plans": [_as_json(plan, findings) for findings in all_findings for plan in findings.plans]
        + [_as_json(findings.plans[0], findings) for findings in surveyed],
    }
    if chosen.assumptions.deadline_hours:
        summary["in_time"] = best.fits and chosen.is_in_time
    if not best.fits:
        summary["shortfall_bytes"] = chosen.shortfall_bytes
        summary["smallest_hardware"] = chosen.smallest_hardware
    files = {"plan.json": json.dumps(summary, indent=2) + "\n", "plan.gin": _as_gin(chosen)}
    for findings in all_findings if len(all_findings) > 1 else ():
        files[f"plan-{findings.hardware.name}.gin"] = _as_gin(findings)
    return files


def _as_gin(findings: report.Findings) -> str:
    best = findings.plans[0]
    comment = f"# For {findings.hardware.name!r}. It {report.verdict(best)}.\n"
    return comment + "".join(f"{name} = {x!r}\n" for name, x in report.settings(best).items())


def _as_json(plan: Plan, findings: report.Findings) -> dict[str, Any]:
    outlook = findings.outlook(plan)._asdict()
    estimates = {f"estimated_{name}": value for name, value in outlook.items() if value is not None}
    return {"hardware": findings.hardware.name, **plan.as_json(), **estimates}
