"""Runs a model over any number of examples on any mesh, by padding the last batch."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from meshtrain.data.rows import packing
from meshtrain.data.rows.packing import Rows
from meshtrain.data.text.documents import Example
from meshtrain.language import Dimension, Tensor, placeholder
from meshtrain.language.features import Feature, Features, token_features
from meshtrain.language.graph import ancestors
from meshtrain.language.shapes import round_up
from meshtrain.models import Batch
from meshtrain.training import hosts
from meshtrain.training.model.loaded import LoadedModel
from meshtrain.training.step.interface import Arrays

_IS_REAL = "row_is_real"


class Inference:
    """A function of the model over a list of examples, compiled once.

    By default each row holds one example, and is just long enough for the longest.

    Args:
        name: Of the function. The model keeps it compiled under that name, for each size of batch.
        build_outputs: Builds the outputs from a batch and `is_real`, a boolean for each row that is
            false where the row only pads the last batch.
        added: Further features, which `batches` is given a way to make.
        groups: The indices of the examples in each row. With these, `features` are not shortened.
        batch_size: In place of the model's.
        group_size: So many adjacent rows are always in one batch.
    """

    def __init__(
        self,
        model: LoadedModel,
        name: str,
        build_outputs: Callable[[Batch, Tensor], Any],
        examples: Sequence[Example],
        features: Features,
        added: Features | None = None,
        groups: Sequence[Sequence[int]] | None = None,
        batch_size: int | None = None,
        group_size: int = 1,
    ) -> None:
        self._model, self._examples, self._build_outputs = model, examples, build_outputs
        self._added, self._groups = added or {}, groups
        self.row_count = len(groups or examples)
        rows = min(batch_size or model.batch_size, self.row_count)
        self._batch_size = round_up(rows, math.lcm(model.row_multiple, group_size))
        self._wanted = features if added or groups else _shortened(model, features, examples)
        self._key = name, self._batch_size, repr(self._wanted)
        _, self._features, self._shardings = self._program()

    def batches(
        self, variables: Arrays, prepare: Callable[[Rows, np.ndarray], Rows] = lambda *_: {}
    ) -> Iterator[Any]:
        """Each batch's outputs, on the host. The next batch runs while the caller has them.

        Args:
            prepare: From a batch and its rows' numbers, to arrays to add to it or to replace.
        """
        previous, (function, _, _) = None, self._program()
        for start in range(0, self.row_count, self._batch_size):
            rows, is_real = self._batch(start)
            # Random values go by an example's place in the list, whatever the batch size.
            places = np.arange(start, start + self._batch_size, dtype=np.int32)
            batch = hosts.place(rows | prepare(rows, places) | {_IS_REAL: is_real}, self._shardings)
            running = function(variables, batch, 0, self._model.seed, places)
            if previous is not None:
                yield jax.device_get(previous)
            previous = running
        yield jax.device_get(previous)

    def rows(self, variables: Arrays) -> Iterator[Any]:
        """Each row's part of the outputs, which have the batch dimension first."""
        with_padding = (
            jax.tree.map(operator.itemgetter(row), batch)
            for batch in self.batches(variables)
            for row in range(self._batch_size)
        )
        return itertools.islice(with_padding, self.row_count)

    def _batch(self, start: int) -> tuple[Rows, np.ndarray]:
        """The batch that begins at this row, padded with copies of the last one."""
        numbers = np.arange(start, start + self._batch_size)
        groups = [
            [self._examples[index] for index in (self._groups[row] if self._groups else [row])]
            for row in np.minimum(numbers, self.row_count - 1).tolist()
        ]
        rows = packing.rows_of_groups(groups, self._features, self._model.encoder.token_ids)
        return rows, numbers < self.row_count

    def _program(self) -> tuple[Callable[..., Any], Features, dict[str, Any]]:
        """It is looked up at each use, since a model whose kernels change drops them all."""
        return self._model.compiled_once(self._key, self._compile)

    def _compile(self) -> tuple[Callable[..., Any], Features, dict[str, Any]]:
        """The jitted function, the examples' features that it needs, and its inputs' shardings."""
        graph, outputs = self._model.definition.build(
            lambda batch: self._build_outputs(batch, placeholder(_IS_REAL, batch.dim, "bool")),
            {**self._wanted, **self._added},
            self._batch_size,
            training=False,
        )
        lowering = self._model.lowered(graph)

        # A file to predict from need not have the labels.
        used = {operation.name for operation in ancestors(jax.tree.leaves(outputs))}
        arrays = {name for name, x in self._wanted.items() if isinstance(x, Feature)}
        unused = set() if self._added else arrays - used
        return (
            lowering.jit(lowering.function(outputs), out_shardings=lowering.sharding_of_split({})),
            {name: feature for name, feature in self._wanted.items() if name not in unused},
            {
                name: lowering.sharding(x)
                for name, x in graph.placeholders.items()
                if name not in unused
            },
        )


def _shortened(model: LoadedModel, features: Features, examples: Sequence[Example]) -> Features:
    """The features, each length cut to the least that holds the examples and suits the layout."""
    shortened = dict(features)
    for name, feature in token_features(features).items():
        longest = max(packing.token_count(example, name, feature) for example in examples)
        length = Dimension(feature.length.name, model.shortest_length(feature.length, longest))
        shortened[name] = dataclasses.replace(feature, length=length)
    return shortened
