"""What a lower precision would do for a job. It changes results, so the planner only tells."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from meshtrain.language import UserError
from meshtrain.planning.report.text import duration, size
from meshtrain.planning.search.planner import BUDGET
from meshtrain.planning.search.plans import Plan

if TYPE_CHECKING:
    from meshtrain.training.run.solving import Solver

_WORTH_TELLING = 0.85  # Of the step's time.


def advice_on_precision(solver: "Solver", best: Plan) -> list[str]:
    """The first setting with which a job that does not fit would, or one that is much faster."""
    experiment, chip = solver.setup.experiment, solver.planner.hardware.chip
    if not best.fits:
        for changes in _ways_to_shrink(solver):
            with contextlib.suppress(UserError):  # There may be nothing to pack.
                plan = solver.with_settings(**changes).search(BUDGET // 8, count=1).plans[0]
                if plan.fits:
                    return [
                        f"With {_named(changes)} it would fit, in about {size(plan.peak_bytes)}."
                    ]
        return []
    dtype = next((x for x in ("float8", "int8") if chip.flops_in(x) > chip.flops), None)
    if experiment.matmul_dtype or not dtype:
        return []
    with contextlib.suppress(UserError):  # The model may have no large product.
        plan = solver.with_settings(matmul_dtype=dtype).planner.estimate(best.choices)
        if plan.estimated_step_seconds < _WORTH_TELLING * best.estimated_step_seconds:
            step = duration(plan.estimated_step_seconds)
            return [
                f"With MATMUL_DTYPE={dtype} a step would take about {step}. It changes results."
            ]
    return []


def _ways_to_shrink(solver: "Solver") -> Iterator[dict[str, Any]]:
    """From the most precise to the least."""
    experiment = solver.setup.experiment
    if not any(variable.is_frozen for variable in solver.workload.graph.all_variables):
        return
    if experiment.lora_rank and solver.setup.dtype.slice == "float32":
        yield {"slice_dtype": "bfloat16"}
    if not experiment.frozen_dtype:
        yield {"frozen_dtype": "int8"}
    if experiment.frozen_dtype != "nf4":
        yield {"frozen_dtype": "nf4"}


def _named(changes: dict[str, Any]) -> str:
    return " and ".join(f"{name.upper()}={value}" for name, value in changes.items())
