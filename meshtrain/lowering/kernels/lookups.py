"""Looks up rows of an embedding table where it is stored, so that the table never moves.

Under FSDP a device stores a slice of every row. It looks up the ids of all the devices in that
slice, and an all-to-all gives each device whole rows for its own ids:

    table    [vocab, d_model / n]
    slices   [batch, length, d_model / n]
    rows     [batch / n, length, d_model]

The gradient goes back the same way, and is summed into the device's own slice. An all-gather of the
table, and the sum of its whole gradient, would each move the vocabulary and not the tokens.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from meshtrain.language.graph import Operation
from meshtrain.lowering.kernels.heavy import Footprint, Target
from meshtrain.lowering.sharding.sharder import Sharder


class StoredLookup:
    """The `HeavyOperation` of `look_up`."""

    choice = None
    length_multiple = 1

    def __init__(self, operation: Operation, target: Target) -> None:
        self._operation, self._layout = operation, target.layout

    def footprint(self) -> Footprint:
        return Footprint()

    def lower(self, sharder: Sharder) -> Callable[..., Any]:
        operation, layout = self._operation, self._layout
        (table, ids), (rows,), look_up = operation.inputs, operation.outputs, operation.function
        assert look_up
        # Rows that are stored on other devices do have to be gathered.
        table_split = dict(layout.tensor_split(table)) | layout.split(table.shape - rows.shape)
        along_rows = {name: axes for name, axes in table_split.items() if name in rows.shape}
        taken = [axis for axes in along_rows.values() for axis in axes]
        wanted = layout.split(rows.shape)

        def before_moving(left: Sequence[str]) -> dict[str, tuple[str, ...]]:
            """The split of the result, while these of the table's axes still split its rows."""
            moved = {name: tuple(x for x in axes if x not in left) for name, axes in wanted.items()}
            staying = {name: [x for x in axes if x in left] for name, axes in along_rows.items()}
            return moved | {name: tuple(axes) for name, axes in staying.items()}

        # XLA replicates an array to move axes to two dimensions at once, so they move in turn.
        owners = [next((name for name in wanted if x in wanted[name]), None) for x in taken]
        turns = [n for n in range(len(taken) - 1, 0, -1) if owners[n] != owners[n - 1]]
        splits = [before_moving(taken[:n]) for n in (len(taken), *turns)]
        ids_split = {name: splits[0][name] for name in ids.shape.names}

        def function(table: jax.Array, ids: jax.Array) -> jax.Array:
            slices = look_up(sharder.split(table, table_split), sharder.split(ids, ids_split))
            return functools.reduce(sharder.split, splits, slices)

        return function
