"""From a graph's loss terms and summaries to the numbers that are trained on and logged.

Each call of `add_loss` or `summary` is a weighted mean. It is carried as a `Ratio` of two sums, and
divided only at the end. So microbatches and evaluation batches pool exactly:

    batch 1     total 6, weight 3
    batch 2     total 1, weight 1        pooled mean 7 / 4, where the mean of means is 3 / 2
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
from pydantic import PositiveFloat

from meshtrain import language as mt
from meshtrain.language import Graph, Tensor, UserError
from meshtrain.language.graph import BATCH, Term
from meshtrain.language.side_outputs import STEERS

# A row of the metrics has these already.
_RESERVED_NAMES = {"step", "split", "task", "loss", "examples", "learning_rate"}

HAS_A_LOSS = "has a loss"  # Among a step's metrics. It is not logged.

# What a training loss is divided by. A number is a fixed denominator.
Reduction = Literal["weighted_mean", "nonzero_mean", "batch_mean", "sum"] | PositiveFloat


class Ratio(NamedTuple):
    """A mean that is not divided yet. Both parts have an axis for each loop around the term."""

    total: Any
    weight: Any


class Terms(NamedTuple):
    """By name, a `Ratio` for each call. They hold the graph's tensors, or their arrays."""

    losses: Mapping[str, Sequence[Ratio]]
    summaries: Mapping[str, Sequence[Ratio]]


def terms_of(
    graph: Graph,
    is_real: Tensor | None = None,
    reduction: Reduction = "weighted_mean",
    microbatches: int = 1,
) -> Terms:
    """The graph's terms, summed over the rows of the batch.

    Args:
        is_real: False on the rows that only pad the batch, which are left out.
        reduction: It applies to the losses that have rows. One that has none, such as a penalty on
            the weights, is always its own mean.
    """
    if not graph.losses:
        raise UserError("the model's loss method must call add_loss")
    if clashes := graph.summaries.keys() & (_RESERVED_NAMES | graph.losses.keys()):
        raise UserError(f"a summary cannot be named {min(clashes)!r}, which is logged already")

    def summed_over_rows(term: Term, reduction: Reduction) -> Ratio:
        rows = next((dim for dim in term.total.shape if dim.name in graph.row_dimensions), None)
        if rows is None:
            return Ratio(term.total, term.weight)
        total, weight = term.total, _row_weights(term, reduction, rows.size * microbatches)
        if is_real is not None:
            real = mt.rename_dimension(is_real, BATCH, rows)
            total, weight = mt.where(real, total, 0), mt.where(real, weight, 0)
        return Ratio(mt.reduce_sum(total, rows), mt.reduce_sum(weight, rows))

    def ratios(terms: Mapping[str, Sequence[Term]], reduction: Reduction) -> dict[str, list[Ratio]]:
        return {
            name: [summed_over_rows(term, reduction) for term in calls]
            for name, calls in terms.items()
        }

    return Terms(ratios(graph.losses, reduction), ratios(graph.summaries, "weighted_mean"))


def _row_weights(term: Term, reduction: Reduction, batch_size: int) -> Tensor:
    """Each row's part of the denominator."""
    if reduction == "weighted_mean":
        return term.weight
    if reduction == "nonzero_mean":
        return term.nonzero
    if reduction == "batch_mean":
        denominator = float(batch_size)
    else:
        denominator = 1.0 if reduction == "sum" else reduction
    return mt.ones_like(term.weight) * (denominator / batch_size)


def mean(total: Any, weight: Any) -> Any:
    """A term's value, added over the passes of its loops. With no weight it is zero."""
    # Adding 1 to a weight of zero avoids 0 / 0, and works for NumPy's arrays and JAX's alike.
    return (total / (weight + (weight == 0))).sum()


def scalars(terms: Terms) -> dict[str, Any]:
    """The numbers to log: `loss`, its parts if it has several, and each summary.

    The calls of one loss add up. The calls of one summary are pooled into one mean.
    """
    losses = {name: sum(mean(*term) for term in calls) for name, calls in terms.losses.items()}
    summaries = {}
    for name, calls in terms.summaries.items():
        if name.startswith(STEERS):
            continue
        total = sum(term.total.sum() for term in calls)
        summaries[name] = mean(total, sum(term.weight.sum() for term in calls))
    logged = {"loss": sum(losses.values())}
    if len(losses) > 1:
        logged |= losses
    return logged | summaries


def steered(graph: Graph, variables: Mapping[str, Any], terms: Terms) -> dict[str, Any]:
    """The next value of each variable that the model has called `steer` on."""
    return {
        name: variable.steering(variables[name], terms.summaries[STEERS + name][0].total)
        for name, variable in graph.variables.items()
        if variable.steering and STEERS + name in terms.summaries
    }


def has_a_loss(terms: Terms) -> Any:
    """Whether any term has weight. If none has, as with no token to predict, 0 is not a loss."""
    return sum((weight != 0).sum() for weight in jax.tree.leaves(divisors(terms))) > 0


def divisors(terms: Terms) -> dict[str, list[Any]]:
    """What each loss term is divided by."""
    return {name: [term.weight for term in calls] for name, calls in terms.losses.items()}


def total_loss(terms: Terms, weights: Any = None) -> Any:
    """The number that is differentiated. A microbatch is given the `weights` of the whole batch."""
    weights = jax.lax.stop_gradient(weights or divisors(terms))
    means = jax.tree.map(lambda weight, term: mean(term.total, weight), weights, terms.losses)
    return sum(jax.tree.leaves(means))
