"""Side outputs: the loss terms, summaries and assignments that a graph collects."""

from collections.abc import Callable
from typing import Any

from meshtrain.language.errors import UserError
from meshtrain.language.graph import Tensor, Term, current_graph
from meshtrain.language.operations.pointwise import cast, not_equal, where
from meshtrain.language.operations.reductions import reduce_sum
from meshtrain.language.operations.shaping import broadcast, transpose
from meshtrain.language.operations.sources import ones_like
from meshtrain.language.variables import variable_of

STEERS = "steers "  # Before a variable's name, it names a summary that is for `steer` alone.


def add_loss(name: str, values: Tensor, weights: Tensor | None = None) -> None:
    """Adds to the loss the weighted mean of `values` over the whole batch.

    Leave the batch dimension in `values`: that lets evaluation leave out the rows that pad it.
    Each call, and each pass of a loop, adds a mean of its own.

    Args:
        name: The name under which this term is logged.
        weights: Broadcast against `values`, and by default all 1. Give padding a weight of 0.
    """
    values.graph.block.losses.setdefault(name, []).append(_term(values, weights))


def summary(name: str, values: Tensor, weights: Tensor | None = None) -> None:
    """Logs the weighted mean of `values`, pooled over all calls that use this name.

    It takes the arguments of `add_loss`, and has no effect on training.
    """
    values.graph.block.summaries.setdefault(name, []).append(_term(values, weights))


def assign(variable: Tensor, value: Tensor) -> None:
    """Gives a variable a new value at the end of the step. The last assignment wins.

    `variable` must come from `get_variable(..., trainable=False)`. Reads within the step still
    give the old value.
    """
    target = variable_of(variable)
    if target is None or target.trainable:
        raise UserError(f"assign needs a variable made with trainable=False, not {variable}")
    current_graph(value).block.assignments[target.name] = transpose(value, variable.shape)


def steer(variable: Tensor, statistic: Tensor, rule: Callable[[Any, Any], Any]) -> None:
    """Gives a variable the value `rule(value, total)` at the end of the step.

    `total` is the sum of `statistic` over the whole batch. So, unlike what `assign` writes, the
    result does not depend on the microbatches.

    Args:
        variable: From `get_variable(..., trainable=False)`.
        statistic: Has the batch dimension, and then the variable's.
        rule: A JAX function. Its arguments may have a stack's dimensions in front.
    """
    target = variable_of(variable)
    assert target is not None
    target.steering, ones = rule, ones_like(statistic)
    statistic.graph.block.summaries[STEERS + target.name] = [Term(statistic, ones, ones)]


def _term(values: Tensor, weights: Tensor | None) -> Term:
    """The sums of a weighted mean, in float32, for each row of the batch."""
    values = cast(values, "float32")
    weights = ones_like(values) if weights is None else cast(weights, "float32")
    is_counted = not_equal(weights, 0)
    # A value with a weight of 0 is left out, even if it is infinite.
    weighted = where(is_counted, values * weights, 0)
    counts = cast(is_counted, "float32")
    row_dims = [dim for dim in weighted.shape if dim.name in values.graph.row_dimensions]

    def row_sums(x: Tensor) -> Tensor:
        return reduce_sum(broadcast(x, weighted.shape), output_shape=row_dims)

    return Term(total=row_sums(weighted), weight=row_sums(weights), nonzero=row_sums(counts))
