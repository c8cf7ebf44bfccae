"""From a graph's loss terms and summaries to the numbers that are trained on and logged."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from meshtrain import language as mt
from meshtrain.language import Graph, Tensor, UserError
from meshtrain.language.graph import BATCH

_RESERVED = {"step", "split", "task", "loss", "examples", "learning_rate"}


class Terms(NamedTuple):
    """Terms summed over rows: first tensors, then arrays that add up across batches."""

    losses: Mapping[str, Sequence[Any]]
    summaries: Mapping[str, Sequence[Any]]


def terms_of(graph: Graph, is_real: Tensor | None = None) -> Terms:
    """The graph's terms, leaving out the rows that only pad the batch."""
    if not graph.losses:
        raise UserError("the model's loss method must call add_loss")
    if clashes := graph.summaries.keys() & (_RESERVED | graph.losses.keys()):
        raise UserError(f"a summary cannot be named {min(clashes)!r}, which is logged already")

    def summed(x: Tensor) -> Tensor:
        for rows in graph.row_dimensions.intersection(x.shape.names):
            if is_real is not None:
                x = mt.where(mt.rename_dimension(is_real, BATCH, rows), x, 0)
            x = mt.reduce_sum(x, rows)
        return x

    return jax.tree.map(summed, Terms(graph.losses, graph.summaries))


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
