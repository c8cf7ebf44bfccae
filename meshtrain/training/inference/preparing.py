"""A method's work on the host before a step or an evaluation: its samples, and its `prepare`."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jax.experimental import multihost_utils

from meshtrain.data.rows.packing import Rows, packed_groups, rows_of_groups
from meshtrain.data.text.documents import DOCUMENT, Example, Pair, Query
from meshtrain.language import Tensor, UserError
from meshtrain.language.errors import suggest
from meshtrain.language.features import row_arrays
from meshtrain.methods import Completion
from meshtrain.methods.rollouts import PROMPT
from meshtrain.models import Batch
from meshtrain.training import hosts
from meshtrain.training.generation.cache_check import check_cached_decoding
from meshtrain.training.generation.engine import Engine
from meshtrain.training.generation.samples import Request
from meshtrain.training.inference.batches import Inference
from meshtrain.training.model.loaded import LoadedModel
from meshtrain.training.model.loss import TrainingLoss
from meshtrain.training.step.interface import Arrays


@dataclasses.dataclass
class Preparation:
    """The `HostBatch` of one batch.

    Attributes:
        arrays: The data's: on the devices, or whole on every host.
        size: The rows of the batch that is made.
        microbatches: Samples fill the rows of the first, then those of the next.
        first_example: In an evaluation, the place of the batch in its set.
    """

    model: LoadedModel
    loss: TrainingLoss
    arrays: Mapping[str, Any]
    variables: Arrays
    step: int
    size: int
    microbatches: int = 1
    is_logged: bool = False
    first_example: int | None = None
    completions: Sequence[Completion] = ()
    _sample_of_token: np.ndarray = dataclasses.field(init=False)

    def batch(self) -> dict[str, Any]:
        """The arrays that the loss reads."""
        if self.loss.rollouts:
            self.arrays = self._sampled()
        return {**self.arrays, **self._checked(self.loss.method.prepare(self.loss.model, self))}

    def __getitem__(self, name: str) -> np.ndarray:
        array = self.arrays[name]
        if isinstance(array, np.ndarray) or array.is_fully_addressable:
            return np.asarray(array)
        return multihost_utils.process_allgather(array, tiled=True)

    def by_token(self, values: np.ndarray) -> np.ndarray:
        return values[self._sample_of_token]

    def evaluate(self, name: str, function: Callable[[Batch], Tensor]) -> np.ndarray:
        features = self.loss.given_features
        rows = {x: self[x] for x in row_arrays(features)}
        places = np.arange(self.size)
        inference = Inference(
            self.model, name, lambda x, _: function(x), [{}] * len(places), {}, added=features
        )

        def some_rows(_: Rows, numbers: np.ndarray) -> Rows:
            return {x: array.take(numbers, 0, mode="clip") for x, array in rows.items()}

        return np.concatenate(list(inference.batches(self.variables, some_rows)))[places]

    def on_first_host(self, function: Callable[[], Any]) -> Any:
        outcome, failure = None, None
        if hosts.is_first():
            try:
                outcome = {"value": json.dumps(function(), default=lambda x: x.tolist())}
            except Exception as error:  # The others wait, whatever it is.
                outcome, failure = {"fault": str(error) or repr(error)}, error
        outcome = hosts.gather(outcome)[0]
        if "fault" in outcome:
            raise failure or UserError(outcome["fault"])
        return json.loads(outcome["value"])

    def _sampled(self) -> Rows:
        """The samples' rows. Every evaluation draws the same noise, and no step draws that."""
        model, rollouts, vocabulary = self.model, self.loss.rollouts, self.model.encoder.tokenizer
        assert rollouts
        decoding, is_real = rollouts.decoding, self[f"{PROMPT}_segments"] > 0
        prompts = [ids[real].tolist() for ids, real in zip(self[PROMPT], is_real, strict=True)]
        documents = self.arrays.get(DOCUMENT)
        if documents is None:  # Synthetic data has only ids.
            documents = [Query(Pair(vocabulary.decode(ids)), {}, "a prompt") for ids in prompts]
        requests = [
            Request({"targets": x}, decoding.new_tokens, decoding.stop_strings) for x in prompts
        ]
        check_cached_decoding(model, self.variables)
        engine = Engine(model, decoding, slots=self.size)
        call = self.step + 1 if self.first_example is None else 0
        groups = engine.generate(self.variables, requests, call, self.first_example or 0)
        samples = [sample for group in groups for sample in group]

        self.completions = [
            Completion(documents[x.place], x.tokens, engine.stops.text_of(x), x.has_stopped)
            for x in samples
        ]
        return self._packed([{"inputs": prompts[x.place], "targets": x.tokens} for x in samples])

    def _packed(self, examples: Sequence[Example]) -> Rows:
        features = self.loss.given_features
        groups = packed_groups([x | {"number": i} for i, x in enumerate(examples)], features)
        filled = rows_of_groups(groups, features, self.model.encoder.token_ids)
        # A microbatch takes every n-th row.
        places = np.arange(self.size).reshape(-1, self.microbatches).T.ravel()[: len(groups)]
        rows = {name: np.zeros((self.size, *x.shape[1:]), x.dtype) for name, x in filled.items()}
        for name, array in filled.items():
            rows[name][places] = array
        self._sample_of_token = np.zeros_like(rows["targets"])
        for place, group in zip(places, groups, strict=True):
            numbers = np.array([0, *(example["number"] for example in group)])
            self._sample_of_token[place] = numbers[rows["targets_segments"][place]]
        return rows

    def _checked(self, made: Mapping[str, np.ndarray]) -> Rows:
        """What `prepare` has returned, once that is seen to fit the graph."""
        name, wanted = f"{type(self.loss.method).__name__}.prepare", row_arrays(self.loss.features)
        if missing := row_arrays(self.loss.added_features).keys() - made.keys():
            raise UserError(f"{name} must return {min(missing)}, which is among its added_features")
        arrays = {}
        for feature, array in made.items():
            if feature not in wanted:
                raise UserError(
                    f"{name} returns {feature}, which is no feature. {suggest(feature, wanted)}"
                )
            shape, dtype = wanted[feature]
            given = self.arrays.get(feature)
            sizes = (self.size, *shape.sizes) if given is None else given.shape
            if np.shape(array) != sizes:
                raise UserError(f"{name} returns {feature} as {np.shape(array)}, and not {sizes}")
            arrays[feature] = np.asarray(array, dtype)
        return arrays
