"""Runs a model over any number of examples on any mesh, by padding the last batch."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from meshtrain.data.files.formats import Example
from meshtrain.data.rows import packing
from meshtrain.language import Dimension, Graph, Tensor, UserError, placeholder
from meshtrain.language.features import Feature, Features
from meshtrain.language.graph import ancestors
from meshtrain.models import Batch
from meshtrain.training import hosts
from meshtrain.training.run.run import Run
from meshtrain.training.run.setup import round_up
from meshtrain.training.step.interface import Arrays

_IS_REAL = "row_is_real"
_LENGTH_MULTIPLE = 8


class Inference:
    """A function of the model over a list of examples, compiled once.

    Rows are just long enough for the longest example, and hold one example each.

    Args:
        name: Of the function. The run keeps it compiled under that name, for each size of batch.
        build_outputs: Builds the outputs from a batch and `is_real`, a boolean for each row that is
            false where the row only pads the last batch.
        activation_dtype: In place of the run's.
    """

    def __init__(
        self,
        run: Run,
        name: str,
        build_outputs: Callable[[Batch, Tensor], Any],
        examples: Sequence[Example],
        features: Features,
        activation_dtype: str | None = None,
    ) -> None:
        self._activation_dtype = activation_dtype
        self._run, self._examples = run, examples
        self._batch_size = _batch_size(run, len(examples))
        self._build_outputs = build_outputs
        self._wanted = _with_shortest_lengths(run, features, examples)
        self._key = name, self._batch_size, repr(self._wanted)
        _, self._features, self._shardings = self._program()

    def _program(self) -> tuple[Callable[..., Any], Features, dict[str, Any]]:
        """It is looked up at each use, since a run that changes its kernels drops them all."""
        run = self._run
        if self._key not in run.compiled:
            program = _compiled(
                run, self._build_outputs, self._wanted, self._batch_size, self._activation_dtype
            )
            run.compiled[self._key] = program
        return run.compiled[self._key]

    def batches(self, variables: Arrays) -> Iterator[Any]:
        """Each batch's outputs, on the host. The next batch runs while the caller has them."""
        previous, seed = None, self._run.experiment.seed
        function, _, _ = self._program()
        for start in range(0, len(self._examples), self._batch_size):
            # Random values go by an example's place in the list, whatever the batch size.
            rows = np.arange(start, start + self._batch_size, dtype=np.int32)
            running = function(variables, self._batch(start), 0, seed, rows)
            if previous is not None:
                yield jax.device_get(previous)
            previous = running
        yield jax.device_get(previous)

    def rows(self, variables: Arrays) -> Iterator[np.ndarray]:
        """Each example's part of an output that has the batch dimension first."""
        with_padding = (row for batch in self.batches(variables) for row in batch)
        return itertools.islice(with_padding, len(self._examples))

    def _batch(self, start: int) -> Arrays:
        """The batch that begins at this example, padded with copies of the last one."""
        end = min(start + self._batch_size, len(self._examples))
        examples = [self._examples[index] for index in range(start, end)]
        is_real = np.arange(self._batch_size) < len(examples)
        padding = [examples[-1]] * (self._batch_size - len(examples))
        rows = packing.make_rows(examples + padding, self._features, self._run.corpus.token_ids)
        return hosts.place(rows | {_IS_REAL: is_real}, self._shardings)


def _compiled(
    run: Run,
    build_outputs: Callable[[Batch, Tensor], Any],
    features: Features,
    batch_size: int,
    activation_dtype: str | None,
) -> tuple[Callable[..., Any], Features, dict[str, Any]]:
    """The jitted function, the features that it reads, and the sharding of each of their arrays."""
    graph, outputs = run.build(
        lambda batch: build_outputs(batch, placeholder(_IS_REAL, batch.dim, "bool")),
        features,
        batch_size,
        training=False,
        activation_dtype=activation_dtype,
    )
    _check_variables_are_trained(graph, run.lowering.graph)
    lowering = run.lowering.with_graph(graph)

    # A file to predict from need not have the labels.
    used = {operation.name for operation in ancestors(jax.tree.leaves(outputs))}
    unused = {name for name, feature in features.items() if isinstance(feature, Feature)} - used
    placeholders = {name: x for name, x in graph.placeholders.items() if name not in unused}
    return (
        lowering.jit(lowering.function(outputs), out_shardings=lowering.sharding_of_split({})),
        {name: feature for name, feature in features.items() if name not in unused},
        {name: lowering.sharding(x) for name, x in placeholders.items()},
    )


def _batch_size(run: Run, example_count: int) -> int:
    """`EVAL_BATCH_SIZE` or one microbatch, rounded up so that every mesh can split it."""
    experiment = run.experiment
    wanted = experiment.eval_batch_size or math.ceil(experiment.batch_size / run.microbatches)
    splits = [
        part.layout.ways_of(name)
        for part in run.lowering.parts
        for name in run.lowering.graph.row_dimensions
    ]
    return round_up(min(wanted, example_count), math.lcm(*splits))


def _with_shortest_lengths(run: Run, features: Features, examples: Sequence[Example]) -> Features:
    """The features, each length cut to the least that holds the examples and suits the layout."""
    shortened = dict(features)
    for name, feature in packing.token_features(features).items():
        longest = max(packing.token_count(example, name, feature) for example in examples)
        length = Dimension(feature.length.name, shortest_length(run, feature.length, longest))
        shortened[name] = dataclasses.replace(feature, length=length)
    return shortened


def shortest_length(run: Run, length: Dimension, tokens: int) -> int:
    """The least size, up to that of `length`, that holds so many tokens and suits the layout."""
    layouts = [part.layout for part in run.lowering.parts]
    splits = [layout.ways_of(name) for layout in layouts for name in layout.rules]
    # Models derive other dimensions from a length, and a rule may split any of them.
    ways = math.lcm(*(split for split in splits if length.size % split == 0))
    multiple = math.lcm(_LENGTH_MULTIPLE, run.lowering.length_multiple * ways)
    return min(length.size, round_up(max(tokens, 1), multiple))


def _check_variables_are_trained(graph: Graph, training_graph: Graph) -> None:
    for variable in graph.all_variables:
        trained = training_graph.variables.get(variable.name)
        if trained is None or trained.shape != variable.shape:
            raise UserError(
                f"the model uses the variable {variable.name} {variable.shape} "
                f"({variable.value.operation.source}), which its training graph does not have"
            )
