"""Times candidates for a training step on the devices at hand, and keeps the fastest.

The search is greedy, in three stages. Each changes one thing of the fastest candidate so far:

    plans       the planner's best few, and the user's own
    kernels     each other kernel that can do the model's attention, or its experts' products
    recipes     each set of compiler options in `lowering/recipes.py`

Every candidate starts from the same weights and reads the same batches. So its first steps must
give the first candidate's loss and gradient norm, or it is rejected however fast it is.
"""

import dataclasses
import itertools
import logging
import math
import statistics
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from meshtrain.data.rows.packing import Rows
from meshtrain.language import UserError
from meshtrain.lowering.kernels.attention import ATTENTION_KERNELS
from meshtrain.lowering.kernels.experts.kernels import EXPERT_KERNELS
from meshtrain.lowering.recipes import recipes
from meshtrain.planning.hardware.compiler import compile_step
from meshtrain.planning.report.text import duration, size
from meshtrain.planning.search.plans import Plan
from meshtrain.training import hosts
from meshtrain.training.device_errors import is_out_of_memory, is_refusal, quoted
from meshtrain.training.run.experiment import Parallelism
from meshtrain.training.run.run import Run
from meshtrain.training.run.solving import Solver
from meshtrain.training.step.interface import Arrays

_COMPARED_STEPS, _ROUNDS = 2, 3
_ROUND_SECONDS, _MOST_STEPS_A_ROUND = 0.4, 50
# The share of the time by which each stage ends. What one leaves unused goes to the next.
_PLANS_END, _KERNELS_END = 0.5, 0.75
# How far rounding may move a loss and a gradient norm, by the bytes of an activation.
_TOLERANCES = {4: {"loss": 1e-3, "gradient_norm": 1e-2}, 2: {"loss": 1e-2, "gradient_norm": 5e-2}}

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class Candidate:
    """A plan with some further settings, and what became of it.

    Attributes:
        changes: Fields of `Parallelism`, beside those of the plan.
        fault: Why it was rejected, if it was.
    """

    name: str
    plan: Plan
    changes: dict[str, Any] = dataclasses.field(default_factory=dict)
    kernels: list[str] = dataclasses.field(default_factory=list)
    peak_bytes: int | None = None
    metrics: list[dict[str, float]] = dataclasses.field(default_factory=list)
    step_seconds: float | None = None
    fault: str = ""

    def changed(self, what: str, **changes: Any) -> "Candidate":
        return Candidate(f"{self.name} + {what}", self.plan, self.changes | changes)


class Tuner:
    """One search, within so many seconds. Every host makes the same one.

    Attributes:
        tried: Every candidate that was timed or rejected, in order.
        skipped: The names of those for which there was no time.
    """

    def __init__(
        self, solver: Solver, parallelism: Parallelism, devices: Sequence[Any], seconds: float
    ) -> None:
        self._solver, self._users, self._devices = solver, parallelism, devices
        self._started, self._seconds = time.monotonic(), seconds
        self._longest_try = 0.0
        self._batches: list[Rows] = []
        self._best_run: Run | None = None
        self.tried: list[Candidate] = []
        self.skipped: list[str] = []

    @property
    def ranked(self) -> list[Candidate]:
        """Those that were timed and gave the right loss, the fastest first."""
        sound = [candidate for candidate in self.tried if not candidate.fault]
        return sorted(sound, key=lambda candidate: candidate.step_seconds or math.inf)

    def search(self, plans: Iterable[Candidate]) -> None:
        self._try_each(plans, _PLANS_END)
        if self.ranked:
            self._try_each(self._with_other_kernels(), _KERNELS_END)
            self._try_each(self._with_recipes(), 1)

    def _with_other_kernels(self) -> Iterator[Candidate]:
        """A kernel that the user has named stays."""
        for field, table in (("attention", ATTENTION_KERNELS), ("expert_kernel", EXPERT_KERNELS)):
            assert self._best_run
            choices = self._best_run.lowering.kernel_choices.values()
            able = [
                [kernel.name for kernel in (choice.kernel, *choice.fallbacks)]
                for choice in choices
                if choice.setting == table.setting and getattr(self._users, field) == "auto"
            ]
            best = self.ranked[0]
            for name in able[0] if able else ():
                if all(name in names for names in able) and any(name != x[0] for x in able):
                    yield best.changed(name, **{field: name})

    def _with_recipes(self) -> Iterator[Candidate]:
        """Each goes on top of any that has won. The user's own settings stay."""
        assert self._best_run
        offloads = self.ranked[0].plan.offload != "none"
        for name, options, arguments in recipes(self._best_run.lowering, offloads):
            if any(getattr(self._users, x) != getattr(Parallelism, x) for x in arguments):
                continue
            best = self.ranked[0]
            merged = {**best.changes.get("compiler_options", {}), **options}
            if merged:
                arguments = arguments | {
                    "compiler_options": {**merged, **self._users.compiler_options}
                }
            yield best.changed(name, **arguments)

    def _try_each(self, candidates: Iterable[Candidate], share_of_time: float) -> None:
        """Until one works, each is tried. After that, only if it should end in time."""
        for candidate in candidates:
            started = time.monotonic()
            ends_at = started + self._longest_try - self._started
            if self.ranked and hosts.gather(ends_at > share_of_time * self._seconds)[0]:
                self.skipped.append(candidate.name)
                continue
            self._try(candidate)
            self._longest_try = max(self._longest_try, time.monotonic() - started)
            outcome = candidate.fault or f"{duration(candidate.step_seconds or 0)} a step"
            logger.info("%s: %s", candidate.name, outcome)

    def _try(self, candidate: Candidate) -> None:
        self.tried.append(candidate)
        try:
            run = self._solver.run(candidate.plan, self._devices, **candidate.changes)
            self._measure(candidate, run)
        except Exception as error:
            is_its_own = (
                isinstance(error, UserError) or is_out_of_memory(error) or is_refusal(error)
            )
            # Once it has compiled, other hosts may be waiting inside the step.
            if not is_its_own or (candidate.peak_bytes and jax.process_count() > 1):
                raise
            candidate.fault = quoted(error).partition("\n")[0]
            return
        candidate.fault = candidate.fault or self._mismatch(candidate, run)
        if self.ranked and self.ranked[0] is candidate:
            self._best_run = run

    def _measure(self, candidate: Candidate, run: Run) -> None:
        if not run.experiment.train_steps:  # Any schedule fits in so many steps.
            run.set_train_steps(2**30)
        candidate.peak_bytes, step = run.compile_step(lambda step: compile_step(step.lower()))
        candidate.kernels = sorted({x.kernel.name for x in run.lowering.kernel_choices.values()})
        if step is None or candidate.peak_bytes > self._solver.planner.hardware.memory_bytes:
            candidate.fault = f"it needs {size(candidate.peak_bytes)} a device, and does not fit"
            return

        state = run.train_step.initial_state(run.lowering.initialize(run.experiment.seed))
        batches = itertools.cycle([run.placed(x) for x in self._rows(run, state.variables)])

        def take_steps(count: int) -> tuple[float, Any]:
            """The slowest host's mean seconds, and the last step's metrics."""
            nonlocal state
            started = time.perf_counter()
            for _ in range(count):
                state, metrics = step(state, next(batches))
            jax.block_until_ready(state)
            return max(hosts.gather((time.perf_counter() - started) / count)), metrics

        for _ in range(_COMPARED_STEPS):
            seconds, metrics = take_steps(1)
            candidate.metrics.append({name: float(metrics[name]) for name in _TOLERANCES[4]})
        count = min(math.ceil(_ROUND_SECONDS / seconds), _MOST_STEPS_A_ROUND)
        candidate.step_seconds = statistics.median(take_steps(count)[0] for _ in range(_ROUNDS))

    def _rows(self, run: Run, variables: Arrays) -> list[Rows]:
        """Some batches of the run's own data, since attention's time depends on the documents."""
        if not self._batches:
            stream = run.corpus.stream(run.data_batch_size, shards=1)
            rows = (stream.read()[0] for _ in range(_COMPARED_STEPS))
            self._batches = [run.prepared(x, variables, 0) for x in rows]
        return self._batches

    def _mismatch(self, candidate: Candidate, run: Run) -> str:
        first = next(other for other in self.tried if not other.fault)
        tolerances = _TOLERANCES[run.dtype.activation.itemsize]
        # In float16 the first gradients may overflow, until the loss scale has fallen.
        may_overflow = {"gradient_norm"} if run.dtype.activation == jnp.float16 else set()
        for metrics, first_metrics in zip(candidate.metrics, first.metrics, strict=True):
            for name, tolerance in tolerances.items():
                found, expected, label = metrics[name], first_metrics[name], name.replace("_", " ")
                if name in may_overflow and not math.isfinite(found + expected):
                    continue
                if not math.isfinite(found):
                    return f"its {label} is {found}"
                if not math.isclose(found, expected, rel_tol=tolerance):
                    return f"its {label} is {found:.5g}, and not {expected:.5g} as for {first.name}"
        return ""
