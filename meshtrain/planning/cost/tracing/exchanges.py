"""The collectives that an operation may need, as XLA partitions it.

Nothing here knows the layout. An `Exchange` names dimensions, and is free unless they are split.

    The operation                               Its exchange    If split, that is
    sums over a dimension                       reduce          an all-reduce or a reduce-scatter
    reads a variable, renames or reshapes       move            an all-gather or an all-to-all
    looks up rows of a stored table             move            an all-to-all
    needs halos or swaps, or resizes            permute         a collective-permute
"""

from collections.abc import Iterator, Sequence

from meshtrain.language import Shape
from meshtrain.language.graph import Operation, Tensor
from meshtrain.language.operations.control import Loop
from meshtrain.lowering.kernels.heavy import Footprint
from meshtrain.planning.cost.parts import Exchange, Extent, LoopNest, extent_of
from meshtrain.planning.cost.tracing.rules import cost_rule


def span_of(operation: Operation) -> Extent:
    """The dimensions that its work ranges over. For a product, that includes those it sums over."""
    tensors = operation.outputs if _is_move(operation) else (*operation.inputs, *operation.outputs)
    return Extent(frozenset(name for x in tensors for name in x.shape.names))


def as_it_is_read(x: Tensor, readers: Sequence[Operation]) -> Tensor:
    """The tensor that XLA makes for `x`: if its only reader moves it, the moved one."""
    if len(readers) == 1 and _is_move(readers[0]):
        return readers[0].outputs[0]
    return x


def forward_exchanges(
    operation: Operation, nest: LoopNest, readers: Sequence[Operation]
) -> Iterator[Exchange]:
    """The move or the sum that makes the operation's first output, which `readers` use."""
    y = operation.outputs[0]
    if _is_move(operation):
        move = _move(operation.inputs[0], y, nest)
        is_rounded_first = move.of_weights and all(reader.matmul_dtype for reader in readers)
        yield move._replace(bytes=y.shape.size) if is_rounded_first else move
    elif span_of(operation) != extent_of(y):
        scattered = extent_of(as_it_is_read(y, readers))
        yield Exchange("reduce", nest, extent_of(y), span_of(operation), y.bytes, scattered)
    if _is_stored_lookup(operation):
        yield from _lookup_moves(operation, nest)


def backward_exchanges(
    operation: Operation, nest: LoopNest, readers: Sequence[Operation], merges_sums: bool
) -> Iterator[Exchange]:
    """The move and the sums that the gradient of the operation's first output needs.

    Each reader adds a term to that gradient, summed over the reader's other dimensions. For a
    weight those include the batch, which gives the all-reduce of data parallelism.

    Args:
        merges_sums: The compiler adds the terms first, and so has one collective for them all.
    """
    y = operation.outputs[0]
    scattered = extent_of(y)
    if _is_move(operation):
        yield _move(y, operation.inputs[0], nest)
        scattered = extent_of(operation.inputs[0])
    if _is_stored_lookup(operation):
        yield from _lookup_moves(operation, nest)
        # The ids of the devices that share out the table are all at hand. Others' must be summed.
        table, ids = operation.inputs
        yield Exchange(
            "reduce", nest, extent_of(table), extent_of(ids), table.bytes, of_weights=True
        )

    spans = [span_of(reader).dims for reader in readers if not _is_move(reader)]
    if merges_sums:
        spans = [frozenset().union(*spans)]
    for span in spans:
        if span - extent_of(y).dims:
            yield Exchange(
                "reduce",
                nest,
                extent_of(y),
                Extent(span),
                y.bytes,
                scattered,
                of_weights=cost_rule(operation).reads_variable,
            )


def neighbour_exchanges(
    operation: Operation, nest: LoopNest, footprint: Footprint
) -> Iterator[Exchange]:
    """Halos, swaps, and the shards that shift when a dimension is resized. Each pass has them."""
    for x, dim in footprint.swaps:
        yield Exchange("permute", nest, extent_of(x), Extent(frozenset([dim.name])), x.bytes / 2)

    for x, dim, width in footprint.halos:
        along = frozenset([dim.name])
        face = Extent(extent_of(x).dims - along)
        yield Exchange("permute", nest, face, Extent(along), width * x.bytes / dim.size)

    if cost_rule(operation).rearranges and operation.inputs and not _is_move(operation):
        x, y = operation.inputs[0], operation.outputs[0]
        resized = frozenset(
            dim.name for dim in y.shape if dim.name in x.shape and dim not in x.shape
        )
        if resized:
            yield Exchange("permute", nest, extent_of(y), Extent(resized), y.bytes)


def pipeline_exchanges(loop: Loop, body_nest: LoopNest) -> Iterator[Exchange]:
    """If a `repeat` is split into stages, each passes its state to the next at every tick."""
    stages = Extent(frozenset([loop.dim.name]))
    each_tick = body_nest._replace(passes=body_nest.passes / loop.dim.size)
    for x in loop.inputs[: loop.carried]:
        yield Exchange("permute", each_tick, extent_of(x), stages, x.bytes)


def _is_stored_lookup(operation: Operation) -> bool:
    return cost_rule(operation).looks_up and operation.inputs[0].variable is not None


def _lookup_moves(lookup: Operation, nest: LoopNest) -> Iterator[Exchange]:
    """Slices of rows become whole rows, and a table that is stored by rows is gathered."""
    table, (rows,) = lookup.inputs[0], lookup.outputs
    aligned = tuple((name, name) for name in table.shape.names)
    within_a_row = Extent(extent_of(table).dims & extent_of(rows).dims, stored=True)
    across_rows = Extent(extent_of(table).dims - within_a_row.dims, stored=True)
    gathered = Extent(extent_of(table).dims)
    yield Exchange("move", nest, extent_of(rows), within_a_row, rows.bytes, aligned=aligned)
    yield Exchange("move", nest, gathered, across_rows, table.bytes, aligned=aligned)


def _is_move(operation: Operation) -> bool:
    """Whether it only gives the same values another split: it renames, reshapes or reads them."""
    rule = cost_rule(operation)
    if not (rule.reads_variable or rule.rearranges) or len(operation.inputs) != 1:
        return False
    return operation.inputs[0].shape.size == operation.outputs[0].shape.size


def _move(source: Tensor, destination: Tensor, nest: LoopNest) -> Exchange:
    # A variable is cast before it moves.
    size = destination.bytes if source.variable else min(source.bytes, destination.bytes)
    return Exchange(
        "move",
        nest,
        extent_of(destination),
        extent_of(source),
        size,
        aligned=_aligned_names(source.shape, destination.shape),
        of_weights=bool(source.variable or destination.variable),
    )


def _aligned_names(before: Shape, after: Shape) -> tuple[tuple[str, str], ...]:
    """Pairs the dimensions that a mesh axis would split into the same data.

    In row-major order, those are the ones with equally many entries outside them. From
    `[batch=8, d_model=64]` to `[batch=8, heads=4, d_kv=16]`, `d_model` pairs with `heads`.
    """
    if set(before) == set(after):
        return tuple((name, name) for name in before.names)
    names_before, names_after = _names_by_outer_size(before), _names_by_outer_size(after)
    return tuple(
        (name, names_after[outer]) for outer, name in names_before.items() if outer in names_after
    )


def _names_by_outer_size(shape: Shape) -> dict[int, str]:
    names, outer_size = {}, 1
    for dim in shape:
        names[outer_size] = dim.name
        outer_size *= dim.size
    return names
