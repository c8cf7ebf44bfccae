"""Loss terms and summaries: weighted means that leave the graph as side outputs."""

from meshtrain.language.graph import Term
from meshtrain.language.operations.pointwise import cast, not_equal, where
from meshtrain.language.operations.reductions import reduce_sum
from meshtrain.language.operations.shaping import broadcast
from meshtrain.language.operations.sources import ones_like
from meshtrain.language.tensor import Tensor


def add_loss(name: str, values: Tensor, weights: Tensor | None = None) -> None:
    """Adds to the loss the weighted mean of `values` over the whole batch.

    Leave the batch dimension in `values`: that lets evaluation leave out the rows that pad it.
    Each call, and each pass of a loop, adds a mean of its own.
    """
    values.graph.block.losses.setdefault(name, []).append(_term(values, weights))


def summary(name: str, values: Tensor, weights: Tensor | None = None) -> None:
    """Logs the weighted mean of `values`, pooled over all calls that use this name."""
    values.graph.block.summaries.setdefault(name, []).append(_term(values, weights))


def _term(values: Tensor, weights: Tensor | None) -> Term:
    values = cast(values, "float32")
    weights = ones_like(values) if weights is None else cast(weights, "float32")
    counts = not_equal(weights, 0)
    # What weighs nothing counts for nothing, even if it is infinite.
    weighted = where(counts, values * weights, 0)
    rows = [dim for dim in weighted.shape if dim.name in values.graph.row_dimensions]
    parts = weighted, weights, cast(counts, "float32")
    return Term(*(reduce_sum(broadcast(x, weighted.shape), output_shape=rows) for x in parts))
