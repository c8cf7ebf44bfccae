"""How far an estimate of time can be trusted, for one chip and one kind of model.

`benchmarks/published_runs.py` prints the figures here.
"""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from meshtrain.language.operations.control import Loop
from meshtrain.language.operations.experts.slots import EXPERTS
from meshtrain.lowering.rules import lowering_rule
from meshtrain.planning.cost.workload import Workload
from meshtrain.planning.hardware.machines import Hardware
from meshtrain.planning.hardware.timings import Timing

# An error is the estimate over the real time, less 1.
# The least and the greatest on the published runs on XLA, each left out of the fit:
FITTED_ERRORS = (-0.16, 0.15)
# Those of nine in ten of the other trainers' runs, to which nothing was fitted:
UNFITTED_ERRORS = (-0.38, 0.38)
PUBLISHED_RUNS = {
    ("v5e", "dense"): 2,
    ("v6e", "dense"): 8,
    ("v6e", "experts"): 1,
    ("tpu7x", "dense"): 2,
    ("tpu7x", "experts"): 1,
    ("h100", "dense"): 4,
    ("h100", "8 bits"): 3,
    ("b200", "8 bits"): 1,
}

_SMALL_MODEL = 3e9  # Parameters. Below this, memory traffic and launches take much of a step.
_NOISE = 0.05  # Of a timing.


class Evidence(NamedTuple):
    """The correction to the kernels' times, the likely errors after it, and why."""

    slowdown: float = 1.0
    errors: tuple[float, float] | None = None
    note: str = ""

    def likely_range(self, estimate: float) -> tuple[float, float]:
        """What a time or a cost would really be."""
        too_low, too_high = self.errors or (0, 0)
        return estimate / (1 + too_high), estimate / (1 + too_low)


def kind_of(workload: Workload) -> str:
    """What sets a step apart from a large, dense Transformer's, as in "experts, 8 bits"."""
    variables, operations = workload.graph.all_variables, workload.graph.operations
    scans = [op for op in operations if isinstance(op, Loop) and op.body.stack is None]
    traits = {
        "small": sum(variable.shape.size for variable in variables) < _SMALL_MODEL,
        "no attention": not any(lowering_rule(op).attends for op in operations),
        "recurrent layers": not all(lowering_rule(op).is_chunked for op in scans),
        "experts": any(EXPERTS in variable.shape for variable in variables),
        "frozen weights": any(variable.is_frozen for variable in variables),
        "8 bits": any(op.matmul_dtype for op in operations),
        "sampling": workload.sampling is not None,
    }
    return ", ".join(name for name, applies in traits.items() if applies) or "dense"


def evidence_for(hardware: Hardware, kind: str, timings: Sequence[Timing]) -> Evidence:
    """The user's own timings if there are any, and else the published runs."""
    subject = f"this kind of model ({kind}) on {hardware.chip.name}"
    if alike := [timing for timing in timings if timing.kind == kind]:
        return _from_timings(hardware, subject, alike)
    # A small model's kernels say little of a large one's.
    timings = [x for x in timings if x.kind.startswith("small") == kind.startswith("small")]
    slowdown = statistics.median(x.slowdown for x in timings) if timings else 1.0
    if hardware.chip.platform == "cpu":
        return Evidence(slowdown)
    if runs := PUBLISHED_RUNS.get((hardware.chip.name, kind)):
        errors = FITTED_ERRORS
        note = f"Of {subject} there {'is 1 run' if runs == 1 else f'are {runs} runs'} on XLA among "
        note += (
            f"those published. The ranges allow for the errors on all such runs, {_text(errors)}."
        )
    else:
        errors = UNFITTED_ERRORS
        note = f"There is no published run on XLA of {subject}. The ranges are only a guess, from "
        note += f"the errors on other trainers' runs, {_text(errors)}. Tuning narrows them."
    if timings:
        note += f" By your timings of other models, kernels take {slowdown:.2f} times as long."
    return Evidence(slowdown, errors, note)


def _from_timings(hardware: Hardware, subject: str, timings: Sequence[Timing]) -> Evidence:
    slowdown = statistics.median(timing.slowdown for timing in timings)
    errors = [slowdown / timing.slowdown - 1 + x for timing in timings for x in (-_NOISE, _NOISE)]
    note = f"By your {len(timings)} timing(s) of {subject}, kernels take {slowdown:.2f} times their"
    note += " estimate, and all times here allow for that."
    if hardware.islands > 1 and all(timing.islands == 1 for timing in timings):
        errors += FITTED_ERRORS
        note += " The links between nodes or slices were not timed."
    return Evidence(slowdown, (min(errors), max(errors)), note)


def _text(errors: tuple[float, float]) -> str:
    return "{:+.0%} to {:+.0%}".format(*errors)
