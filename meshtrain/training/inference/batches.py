"""Runs a model over any number of examples on any mesh, by padding the last batch."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from meshtrain.data.rows import packing
from meshtrain.data.rows.packing import Rows
from meshtrain.data.text.documents import Example
from meshtrain.language import Dimension, Graph, Tensor, UserError, placeholder
from meshtrain.language.features import Feature, Features, token_features
from meshtrain.language.graph import Variable, ancestors
from meshtrain.language.shapes import round_up
from meshtrain.lowering import Lowering
from meshtrain.models import Batch
from meshtrain.training import hosts
from meshtrain.training.model.loaded import LoadedModel
from meshtrain.training.step.interface import Arrays

_IS_REAL = "row_is_real"
_LENGTH_MULTIPLE = 8


class Inference:
    """A function of the model over a list of examples, compiled once.

    Rows are just long enough for the longest example, and hold one example each.

    Args:
        name: Of the function. The model keeps it compiled under that name, for each size of batch.
        build_outputs: Builds the outputs from a batch and `is_real`, a boolean for each row that is
            false where the row only pads the last batch.
        added: Further features, which `batches` is given a way to make.
        activation_dtype: In place of the model's.
    """

    def __init__(
        self,
        model: LoadedModel,
        name: str,
        build_outputs: Callable[[Batch, Tensor], Any],
        examples: Sequence[Example],
        features: Features,
        added: Features | None = None,
        activation_dtype: str | None = None,
    ) -> None:
        self._model, self._examples, self._build_outputs = model, examples, build_outputs
        self._added, self._activation_dtype = added or {}, activation_dtype
        self._batch_size = _batch_size(model, len(examples))
        self._wanted = features if added else _shortened(model.lowering, features, examples)
        self._key = name, self._batch_size, repr(self._wanted)
        _, self._features, self._shardings = self._program()

    def batches(
        self, variables: Arrays, prepare: Callable[[Rows], Rows] = lambda rows: {}
    ) -> Iterator[Any]:
        """Each batch's outputs, on the host. The next batch runs while the caller has them.

        Args:
            prepare: Gives arrays to add to a batch, or to replace in it.
        """
        previous, (function, _, _) = None, self._program()
        for start in range(0, len(self._examples), self._batch_size):
            rows, is_real = self._batch(start)
            batch = hosts.place(rows | prepare(rows) | {_IS_REAL: is_real}, self._shardings)
            # Random values go by an example's place in the list, whatever the batch size.
            places = np.arange(start, start + self._batch_size, dtype=np.int32)
            running = function(variables, batch, 0, self._model.seed, places)
            if previous is not None:
                yield jax.device_get(previous)
            previous = running
        yield jax.device_get(previous)

    def rows(self, variables: Arrays) -> Iterator[np.ndarray]:
        """Each example's part of an output that has the batch dimension first."""
        with_padding = (row for batch in self.batches(variables) for row in batch)
        return itertools.islice(with_padding, len(self._examples))

    def _batch(self, start: int) -> tuple[Rows, np.ndarray]:
        """The batch that begins at this example, padded with copies of the last one."""
        end = min(start + self._batch_size, len(self._examples))
        examples = [self._examples[index] for index in range(start, end)]
        is_real = np.arange(self._batch_size) < len(examples)
        padding = [examples[-1]] * (self._batch_size - len(examples))
        token_ids = self._model.encoder.token_ids
        return packing.make_rows(examples + padding, self._features, token_ids), is_real

    def _program(self) -> tuple[Callable[..., Any], Features, dict[str, Any]]:
        """It is looked up at each use, since a model whose kernels change drops them all."""
        if self._key not in self._model.compiled:
            self._model.compiled[self._key] = self._compile()
        return self._model.compiled[self._key]

    def _compile(self) -> tuple[Callable[..., Any], Features, dict[str, Any]]:
        """The jitted function, the examples' features that it needs, and its inputs' shardings."""
        model, definition = self._model, self._model.definition
        graph, outputs = definition.computing_in(
            self._activation_dtype or definition.dtype.activation
        ).build(
            lambda batch: self._build_outputs(batch, placeholder(_IS_REAL, batch.dim, "bool")),
            {**self._wanted, **self._added},
            self._batch_size,
            training=False,
        )
        _check_variables_are_trained(graph, model.lowering.graph.variables | model.variables)
        lowering = model.lowering.with_graph(graph)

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


def _batch_size(model: LoadedModel, example_count: int) -> int:
    """The model's, rounded up so that every mesh can split it."""
    lowering, wanted = model.lowering, model.batch_size
    splits = [
        x.layout.ways_of(name) for x in lowering.parts for name in lowering.graph.row_dimensions
    ]
    return round_up(min(wanted, example_count), math.lcm(*splits))


def _shortened(lowering: Lowering, features: Features, examples: Sequence[Example]) -> Features:
    """The features, each length cut to the least that holds the examples and suits the layout."""
    shortened = dict(features)
    for name, feature in token_features(features).items():
        longest = max(packing.token_count(example, name, feature) for example in examples)
        length = Dimension(feature.length.name, shortest_length(lowering, feature.length, longest))
        shortened[name] = dataclasses.replace(feature, length=length)
    return shortened


def shortest_length(lowering: Lowering, length: Dimension, tokens: int) -> int:
    """The least size, up to that of `length`, that holds so many tokens and suits the layout."""
    layouts = [part.layout for part in lowering.parts]
    splits = [layout.ways_of(name) for layout in layouts for name in layout.rules]
    # Models derive other dimensions from a length, and a rule may split any of them.
    ways = math.lcm(*(split for split in splits if length.size % split == 0))
    multiple = math.lcm(_LENGTH_MULTIPLE, lowering.length_multiple * ways)
    return min(length.size, round_up(max(tokens, 1), multiple))


def _check_variables_are_trained(graph: Graph, known: Mapping[str, Variable]) -> None:
    for variable in graph.all_variables:
        trained = known.get(variable.name)
        if trained is None or trained.shape != variable.shape:
            raise UserError(
                f"the model uses the variable {variable.name} {variable.shape} "
                f"({variable.value.operation.source}), which its training graph does not have"
            )
