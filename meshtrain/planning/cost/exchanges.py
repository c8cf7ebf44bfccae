"""The communication that an operation may need, as XLA partitions it."""

import itertools
import operator
from collections.abc import Iterator, Sequence

from meshtrain.language import Shape
from meshtrain.language.graph import Operation
from meshtrain.language.operations.convolution import Convolution
from meshtrain.language.tensor import Tensor
from meshtrain.planning.cost.parts import Exchange, Extent, Place


def extent_of(x: Tensor) -> Extent:
    return Extent(frozenset(x.shape.names), x.variable is not None)


def span_of(operation: Operation) -> Extent:
    """The dimensions that its work ranges over."""
    tensors = operation.outputs if _is_move(operation) else (*operation.inputs, *operation.outputs)
    return Extent(frozenset(name for x in tensors for name in x.shape.names))


def as_it_is_read(x: Tensor, readers: Sequence[Operation]) -> Tensor:
    """If all that is done with `x` is to move it, XLA makes and keeps only the moved tensor."""
    return readers[0].outputs[0] if len(readers) == 1 and _is_move(readers[0]) else x


def forward_exchanges(
    operation: Operation, place: Place, readers: Sequence[Operation]
) -> Iterator[Exchange]:
    """`readers` use the operation's first output."""
    y = operation.outputs[0]
    if _is_move(operation):
        yield _move(operation.inputs[0], y, place)
    elif span_of(operation) != extent_of(y):
        scattered = extent_of(as_it_is_read(y, readers))
        yield Exchange("reduce", place, extent_of(y), span_of(operation), y.bytes, scattered)
    yield from _permutes(operation, place)


def backward_exchanges(
    operation: Operation, place: Place, readers: Sequence[Operation], merged: bool
) -> Iterator[Exchange]:
    """Those of the gradient of its first output.

    An accelerator's compiler has the sums of all the `readers` `merged` into one. A CPU's does not.
    """
    y = operation.outputs[0]
    if _is_move(operation):
        yield _move(y, operation.inputs[0], place)
    spans = [span_of(reader).dims for reader in readers if not _is_move(reader)]
    scattered = extent_of(operation.inputs[0] if _is_move(operation) else y)
    for span in [frozenset().union(*spans)] if merged else spans:
        if span - extent_of(y).dims:
            is_weight = operation.kind == "read"
            yield Exchange(
                "reduce", place, extent_of(y), Extent(span), y.bytes, scattered, (), is_weight
            )
    yield from _permutes(operation, place)


def _is_move(operation: Operation) -> bool:
    """Whether it only gives the same values another split: it renames, reshapes or reads them."""
    if operation.kind not in ("read", "reshape") or len(operation.inputs) != 1:
        return False
    return operation.inputs[0].shape.size == operation.outputs[0].shape.size


def _move(x: Tensor, y: Tensor, place: Place) -> Exchange:
    if set(x.shape) == set(y.shape):
        aligned = [(name, name) for name in x.shape.names]
    else:
        after = _offsets(y.shape)
        aligned = [
            (name, after[start]) for start, name in _offsets(x.shape).items() if start in after
        ]
    size, of_weights = min(x.bytes, y.bytes), bool(x.variable or y.variable)
    size = y.bytes if x.variable else size
    return Exchange(
        "move",
        place,
        extent_of(y),
        extent_of(x),
        size,
        aligned=tuple(aligned),
        of_weights=of_weights,
    )


def _offsets(shape: Shape) -> dict[int, str]:
    """In row-major order, two dimensions with as many entries outside them are split alike."""
    starts = itertools.accumulate(shape.sizes, operator.mul, initial=1)
    return dict(zip(starts, shape.names, strict=False))


def _permutes(operation: Operation, place: Place) -> Iterator[Exchange]:
    """A convolution's borders, and the shards that shift when a dimension changes its size."""
    if not operation.inputs:
        return
    x, y = operation.inputs[0], operation.outputs[0]
    if isinstance(convolution := operation.function, Convolution):
        wide = y if convolution.transposed else x
        spatial = wide.shape.dims[-len(convolution.windows) - 1 : -1]
        for dim, window in zip(spatial, convolution.windows, strict=True):
            border = max(window.width - window.stride, 0) * wide.bytes / dim.size
            face = Extent(extent_of(wide).dims - {dim.name})
            yield Exchange("permute", place, face, Extent(frozenset([dim.name])), border)
    elif operation.kind == "reshape" and not _is_move(operation):
        resized = frozenset(
            dim.name for dim in y.shape if dim.name in x.shape and dim not in x.shape
        )
        if resized:
            yield Exchange("permute", place, extent_of(y), Extent(resized), y.bytes)
