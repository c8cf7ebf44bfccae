"""The log-likelihood of each example's targets."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from meshtrain.data.rows import packing
from meshtrain.data.text.documents import Example
from meshtrain.language import Dimension
from meshtrain.language.features import Features, token_features
from meshtrain.models import Model
from meshtrain.models.text.generative import GenerativeModel
from meshtrain.training.generation.programs import bucket
from meshtrain.training.inference.batches import Inference
from meshtrain.training.inference.progress import with_progress
from meshtrain.training.model.loaded import LoadedModel
from meshtrain.training.step.interface import Arrays

_PACKED_LENGTH = 256  # Short examples share rows of this length. Longer ones cost more attention.


def is_own_method(model: Model, name: str) -> bool:
    """Whether a model has this method from elsewhere than `GenerativeModel`."""
    is_generative = isinstance(model, GenerativeModel)
    return not is_generative or getattr(type(model), name) is not getattr(GenerativeModel, name)


class Scorer:
    """Scores one list of examples, as often as asked. A `GenerativeModel`'s are packed.

    Args:
        features: In place of the model's, for rows of other lengths.
    """

    def __init__(
        self, loaded: LoadedModel, examples: Sequence[Example], features: Features | None = None
    ) -> None:
        model, self._count = loaded.definition.model, len(examples)
        features = features or model.features()
        self._groups: list[list[int]] = []
        if is_own_method(model, "score"):
            self._inference = Inference(
                loaded, "score", lambda batch, _: model.score(batch), examples, features
            )
            return

        assert isinstance(model, GenerativeModel)
        lengths = packing.lengths_in_a_row(examples, features)  # [examples, features]
        features = _for_packing(loaded, features, lengths)
        # Rows that are longer than the run's own come in smaller batches.
        growth = packing.row_capacity(features).sum() / packing.row_capacity(model.features()).sum()
        row_of = packing.first_fit_rows(lengths, packing.row_capacity(features))
        self._groups = [[] for _ in range(row_of.max() + 1)]
        for index, row in enumerate(row_of):
            self._groups[row].append(index)
        targets = np.bincount(row_of, [np.size(example["targets"]) for example in examples])
        most = loaded.shortest_length(
            token_features(features)["targets"].length, bucket(targets.max())
        )
        self._inference = Inference(
            loaded,
            f"score {most}",
            lambda batch, _: model.token_scores(batch, most)._replace(entropy=None),  # type: ignore[arg-type]
            examples,
            features,
            groups=self._groups,
            batch_size=math.ceil(loaded.batch_size / max(growth, 1)),
        )

    def __call__(self, variables: Arrays) -> Iterator[dict[str, Any]]:
        """Each example's `score`, and if packed also its `tokens` and `is_greedy`."""
        rows = with_progress(
            self._inference.rows(variables), self._inference.row_count, "rows scored"
        )
        if not self._groups:
            yield from ({"score": float(score)} for score in rows)
            return
        sums = np.zeros((self._count, 3))
        for group, (log_probs, is_greedy, _, segments) in zip(self._groups, rows, strict=True):
            for column, values in enumerate([log_probs, None, ~is_greedy]):
                sums[group, column] = np.bincount(segments, values, len(group) + 1)[1:]
        for score, tokens, misses in sums.tolist():
            yield {"score": score, "tokens": int(tokens), "is_greedy": not misses}


def _for_packing(model: LoadedModel, features: Features, lengths: np.ndarray) -> Features:
    """The features, with rows that hold the longest example, or several short ones."""
    wanted = np.maximum(lengths.max(0), np.minimum(lengths.sum(0), _PACKED_LENGTH))
    return {
        name: dataclasses.replace(
            x, length=Dimension(x.length.name, model.shortest_length(x.length, bucket(size)))
        )
        for (name, x), size in zip(token_features(features).items(), wanted, strict=True)
    }
