"""Does without a kernel or a default compiler option that this machine refuses.

A compiler seldom says whose fault an error is. So the suspects are dropped in turn, those that the
error names first, until an attempt succeeds. Then each but the last gets another chance:

    refused                    attempt
    (nothing)                  fails, and names nobody
    our options                fails
    our options, cudnn         succeeds with the next kernel
    cudnn                      succeeds, so the options stay

Every host makes the same attempts, and acts on the first host's error among those that have one.
"""

import logging
import re
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from meshtrain.language.errors import UserError
from meshtrain.lowering import Lowering
from meshtrain.training import hosts
from meshtrain.training.device_errors import KernelFault, is_refusal, quoted

Names = frozenset[str]  # Of compiler options, and of kernels as in "ATTENTION_KERNEL=cudnn".
Result = TypeVar("Result")

logger = logging.getLogger(__name__)


class _Outcome(NamedTuple, Generic[Result]):
    lowering: Lowering
    result: Result | None
    error: Exception | None  # This host's own.
    fault: str | None  # The text of any host's error.


def stepping_down(
    lowering: Lowering, lower: Callable[[Names], Lowering], attempt: Callable[[Lowering], Result]
) -> tuple[Lowering, Result]:
    """The best lowering with which `attempt` succeeds on every host, and what it returned.

    Args:
        lower: Makes the same lowering again, without what is named.
    """
    first = outcome = _try(attempt, lowering)
    dropped: dict[Names, str] = {}  # With the fault that each was dropped for.
    while outcome.fault:
        suspects = _suspects(outcome.lowering, outcome.fault)
        if not suspects:
            raise _final_error(first)
        dropped[suspects[0]] = outcome.fault
        outcome = _try(attempt, lower(lowering.refused.union(*dropped)))

    for names in list(dropped)[:-1]:
        second_chance = _try(attempt, lower(outcome.lowering.refused - names))
        if not second_chance.fault:
            outcome = second_chance
            del dropped[names]
    for names, fault in dropped.items():
        logger.warning("Going on without %s, which failed: %s", ", ".join(sorted(names)), fault)
    before = {choice.binding for choice in lowering.kernel_choices.values()}
    for binding in sorted({x.binding for x in outcome.lowering.kernel_choices.values()} - before):
        logger.warning("The next best kernel is %s, which may be slower.", binding)
    return outcome.lowering, outcome.result  # type: ignore[return-value]


def _try(attempt: Callable[[Lowering], Result], lowering: Lowering) -> _Outcome[Result]:
    result = error = None
    try:
        result = attempt(lowering)
    except Exception as raised:
        if not is_refusal(raised):
            raise
        error = raised
    fault = next(filter(None, hosts.gather(error and (quoted(error) or repr(error)))), None)
    return _Outcome(lowering, result, error, fault)


def _suspects(lowering: Lowering, fault: str) -> list[Names]:
    """What the run could do without, the likeliest cause of `fault` first."""
    options = {name for part in lowering.parts for name in part.default_options}
    kernels = {
        choice.binding: choice.kernel
        for choice in lowering.kernel_choices.values()
        if choice.fallbacks and choice.kernel.platform
    }
    named = [name for name in sorted(options) + list(kernels) if re.search(rf"{name}\b", fault)]
    hinted = [name for name, x in kernels.items() if x.errors and re.search(x.errors, fault, re.I)]
    groups = [*([name] for name in named + hinted), options, *([name] for name in kernels)]
    return [frozenset(names) for names in groups if names]


def _final_error(first: _Outcome[Result]) -> Exception:
    """Nothing helped, so the fault is in what the user chose. The first error is the true one."""
    if isinstance(first.error, KernelFault):
        return UserError(f"{first.error}. Leave the kernel as 'auto'.")
    return first.error or UserError(f"another host cannot compile the step: {first.fault}")
