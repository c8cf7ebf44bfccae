"""Runs a model over any number of examples on any mesh, by padding the last batch."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from meshtrain.data.files.formats import Example
from meshtrain.data.text import packing
from meshtrain.language import Dimension, Tensor, UserError, placeholder
from meshtrain.language.features import Feature, Features
from meshtrain.language.graph import ancestors
from meshtrain.lowering.kernels.accelerator_kernels import TPU_LANES
from meshtrain.models import Batch
from meshtrain.training import hosts
from meshtrain.training.run.run import Run
from meshtrain.training.run.setup import round_up
from meshtrain.training.step.train_step import Arrays

_IS_REAL = "row_is_real"
_LENGTH_MULTIPLE = 8


class Inference:
    """Compiled once, for rows just long enough for the longest of `examples`.

    `method(batch, is_real)` builds the outputs; `is_real` is false on the rows that are padding.
    """

    def __init__(
        self,
        run: Run,
        method: Callable[[Batch, Tensor], Any],
        examples: Sequence[Example],
        features: Features,
    ) -> None:
        self._run, self._examples = run, examples
        experiment, layouts = run.experiment, [part.layout for part in run.lowering.parts]
        size = experiment.eval_batch_size or -(-experiment.batch_size // run.microbatches)
        rows = run.lowering.graph.row_dimensions
        ways = math.lcm(*(layout.ways_of(name) for layout in layouts for name in rows))
        self._size = round_up(min(size, len(examples)), ways)
        self._features = self._fitted(features)
        graph, outputs = run.build(
            lambda batch: method(batch, placeholder(_IS_REAL, batch.dim, "bool")),
            self._features,
            self._size,
            training=False,
        )
        for variable in graph.all_variables:
            trained = run.lowering.graph.variables.get(variable.name)
            if trained is None or trained.shape != variable.shape:
                raise UserError(
                    f"the model uses the variable {variable.name} {variable.shape} "
                    f"({variable.value.operation.source}), which its training graph does not have"
                )
        lowering = run.lowering.with_graph(graph)
        # A file to predict from need not have the labels.
        used = {operation.name for operation in ancestors(jax.tree.leaves(outputs))}
        unused = {n for n, f in features.items() if isinstance(f, Feature) and n not in used}
        self._features = {n: f for n, f in self._features.items() if n not in unused}
        self._shardings = {
            name: lowering.sharding(x)
            for name, x in graph.placeholders.items()
            if name not in unused
        }
        self._function = lowering.jit(
            lowering.function(outputs), out_shardings=lowering.sharding_of_split({})
        )

    def batches(self, variables: Arrays) -> Iterator[Any]:
        """Each batch's outputs, on the host. The next batch runs while the caller has them."""
        running, seed = None, self._run.experiment.seed
        for start in range(0, len(self._examples), self._size):
            # Random values go by an example's place in the set, whatever the batch size.
            rows = np.arange(start, start + self._size, dtype=np.int32)
            started = self._function(variables, self._batch(start), 0, seed, rows)
            if running is not None:
                yield jax.device_get(running)
            running = started
        yield jax.device_get(running)

    def rows(self, variables: Arrays) -> Iterator[np.ndarray]:
        """Each example's part of an output that has the batch dimension first."""
        every = (row for batch in self.batches(variables) for row in batch)
        return itertools.islice(every, len(self._examples))

    def _batch(self, start: int) -> Arrays:
        end = min(start + self._size, len(self._examples))
        examples = [self._examples[index] for index in range(start, end)]
        is_real = np.arange(self._size) < len(examples)
        examples += examples[-1:] * (self._size - len(examples))
        rows = packing.make_rows(examples, self._features, self._run.corpus.token_ids)
        return hosts.place(rows | {_IS_REAL: is_real}, self._shardings)

    def _fitted(self, features: Features) -> Features:
        layouts, features = [part.layout for part in self._run.lowering.parts], dict(features)
        splits = [layout.ways_of(name) for layout in layouts for name in layout.rules]
        is_tiled = "splash" in self._run.lowering.attention_kernels
        for name, feature in packing.token_features(features).items():
            length = feature.length
            # Models derive other dimensions from a length, and a rule may split any of them.
            ways = math.lcm(*(n for n in splits if length.size % n == 0))
            multiple = TPU_LANES * ways if is_tiled else math.lcm(_LENGTH_MULTIPLE, ways)
            longest = max(packing.token_count(example, name, feature) for example in self._examples)
            size = min(length.size, round_up(max(longest, 1), multiple))
            features[name] = dataclasses.replace(feature, length=Dimension(length.name, size))
        return features
