"""From a graph's loss terms and summaries to the numbers that are trained on and logged."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
from pydantic import PositiveFloat

from meshtrain import language as mt
from meshtrain.language import Graph, Tensor, UserError
from meshtrain.language.graph import BATCH, Term

_RESERVED = {"step", "split", "task", "loss", "examples", "learning_rate"}


# What a training loss is divided by. A number is a fixed denominator.
Reduction = Literal["weighted_mean", "nonzero_mean", "batch_mean", "sum"] | PositiveFloat


class Ratio(NamedTuple):
    total: Any
    weight: Any


class Terms(NamedTuple):
    """Terms summed over rows: first tensors, then arrays that add up across batches."""

    losses: Mapping[str, Sequence[Ratio]]
    summaries: Mapping[str, Sequence[Ratio]]


def terms_of(
    graph: Graph,
    is_real: Tensor | None = None,
    reduction: Reduction = "weighted_mean",
    microbatches: int = 1,
) -> Terms:
    """The graph's terms, leaving out the rows that only pad the batch.

    `reduction` applies to the losses that have rows. One that has none, such as a penalty on the
    weights, is always its own mean.
    """
    if not graph.losses:
        raise UserError("the model's loss method must call add_loss")
    if clashes := graph.summaries.keys() & (_RESERVED | graph.losses.keys()):
        raise UserError(f"a summary cannot be named {min(clashes)!r}, which is logged already")

    def ratio(term: Term, reduction: Reduction) -> Ratio:
        rows = next((dim for dim in term.total.shape if dim.name in graph.row_dimensions), None)
        if rows is None:
            return Ratio(term.total, term.weight)
        parts = term.total, _row_weights(term, reduction, rows.size * microbatches)
        if is_real is not None:
            real = mt.rename_dimension(is_real, BATCH, rows)
            parts = mt.where(real, parts[0], 0), mt.where(real, parts[1], 0)
        return Ratio(*(mt.reduce_sum(x, rows) for x in parts))

    return Terms(
        {name: [ratio(t, reduction) for t in calls] for name, calls in graph.losses.items()},
        {name: [ratio(t, "weighted_mean") for t in ts] for name, ts in graph.summaries.items()},
    )


def _row_weights(term: Term, reduction: Reduction, batch_size: int) -> Tensor:
    """Each row's part of the denominator."""
    if reduction in ("weighted_mean", "nonzero_mean"):
        return term.weight if reduction == "weighted_mean" else term.nonzero
    denominator = {"sum": 1, "batch_mean": batch_size}.get(str(reduction)) or float(reduction)
    return mt.ones_like(term.weight) * (denominator / batch_size)


def mean(total: Any, weight: Any) -> Any:
    """A term's value, added over the passes of its loops. With no weight it is zero."""
    return (total / (weight + (weight == 0))).sum()


def scalars(terms: Terms) -> dict[str, Any]:
    """`loss`, its parts if it has several, and each summary."""
    parts = {name: sum(mean(*term) for term in calls) for name, calls in terms.losses.items()}
    summaries = {
        name: mean(sum(t.total.sum() for t in calls), sum(t.weight.sum() for t in calls))
        for name, calls in terms.summaries.items()
    }
    return {"loss": sum(parts.values())} | (parts if len(parts) > 1 else {}) | summaries


def divisors(terms: Terms) -> dict[str, list[Any]]:
    return {name: [term.weight for term in calls] for name, calls in terms.losses.items()}


def total_loss(terms: Terms, weights: Any = None) -> Any:
    """What is differentiated. A microbatch is given the `weights` of the whole batch."""
    weights = jax.lax.stop_gradient(weights or divisors(terms))
    shares = jax.tree.map(lambda weight, term: mean(term.total, weight), weights, terms.losses)
    return sum(jax.tree.leaves(shares))
