"""How far a run has come in tokens and in epochs, and how many steps so many of either take."""

import collections
import fractions
import logging
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from meshtrain.language.errors import UserError
from meshtrain.language.features import word_features
from meshtrain.training.run.setup import Setup
from meshtrain.training.step.interface import Arrays
from meshtrain.training.storage.journal import Row

_SAMPLED_ROWS = 256  # To tell how full a task's rows are.
_COUNTS_LEFT_ON_DEVICES = 8  # More than the steps under way, so that reading one never waits.

logger = logging.getLogger(__name__)

_count_nonzero = jax.jit(jnp.count_nonzero)


class Mark(NamedTuple):
    """A point in a run."""

    step: int = 0
    tokens: int = 0
    rows: int = 0  # Of the present data.


class Progress:
    """Counts the tokens of the whole batch, on every host alike. It goes on from the checkpoint.

    Args:
        data_has_changed: Whether the data is another than the checkpoint's.

    Attributes:
        data_start: Where the data, its weights or the batch size last changed.
    """

    def __init__(self, setup: Setup, data_has_changed: bool) -> None:
        corpus, checkpoints, features = setup.corpus, setup.checkpoints, setup.loss.given_features
        self._experiment, self._corpus = setup.experiment, corpus
        self._batch_size, self._steps_per_batch = setup.data_batch_size, setup.loss.steps_per_batch
        # A token's segment id is not 0, and a padding's is.
        names = [name for name in word_features(features) if name in features]
        self._segment_arrays = [f"{name}_segments" for name in names]
        self._rows_in_an_epoch = sum(size.rows for size in corpus.dataset.sizes())
        self._uncounted: collections.deque[list[jax.Array]] = collections.deque()
        self._tokens, self.data_start = 0, Mark()
        if start := checkpoints.latest_step:
            self._go_on_from(start, checkpoints[start].metadata)
        if data_has_changed:
            self.data_start = Mark(start, self._tokens)

    def add(self, batch: Arrays) -> None:
        """Counts a step's batch, without waiting for the devices."""
        self._uncounted.append([_count_nonzero(batch[name]) for name in self._segment_arrays])
        self._count_all_but(_COUNTS_LEFT_ON_DEVICES)

    @property
    def tokens(self) -> int:
        """All that the run has trained on, padding apart."""
        self._count_all_but(0)
        return self._tokens

    def row(self, step: int) -> Row:
        """`tokens` and `epoch` after the latest step, as far as the data has them."""
        row: Row = {"tokens": self.tokens} if self._segment_arrays else {}
        if self._rows_in_an_epoch:
            row["epoch"] = self.rows_read(step) / self._rows_in_an_epoch
        return row

    def rows_read(self, step: int) -> int:
        """The rows of this data that the run has taken by a step."""
        return self.data_start.rows + self._batches_by(step) * self._batch_size

    def _batches_by(self, step: int) -> int:
        return math.ceil((step - self.data_start.step) / self._steps_per_batch)

    def record(self) -> dict[str, Any]:
        """What a checkpoint keeps."""
        return {"tokens": self.tokens, "data_start": list(self.data_start)}

    def steps_to_train(self) -> int:
        """The step by which the run has had `TRAIN_EPOCHS` or `TRAIN_TOKENS`.

        It does not depend on where the run was resumed, so neither does the learning rate.
        """
        experiment = self._experiment
        if experiment.train_tokens:
            return self._step_of_tokens(math.ceil(experiment.train_tokens))
        assert experiment.train_epochs
        rows = self._rows_of_epochs(experiment.train_epochs) - self.data_start.rows
        batches = max(math.ceil(rows / self._batch_size), 0)
        return self.data_start.step + batches * self._steps_per_batch

    def _rows_of_epochs(self, epochs: float) -> fractions.Fraction:
        if not self._rows_in_an_epoch:
            raise UserError(
                "TRAIN_EPOCHS needs the number of rows that the data fills, which is known for "
                "TRAIN_FILE and for a task of arrays, but not for this task. "
                "Set TRAIN_TOKENS or TRAIN_STEPS instead."
            )
        return fractions.Fraction(str(epochs)) * self._rows_in_an_epoch  # 1.1 * 10 is not 11.0.

    def _step_of_tokens(self, wanted: int) -> int:
        if not self._segment_arrays:
            raise UserError(
                "TRAIN_TOKENS has no meaning for a model that reads no tokens; "
                "set TRAIN_EPOCHS or TRAIN_STEPS instead"
            )
        step, left = self.data_start.step, fractions.Fraction(wanted - self.data_start.tokens)
        for change in (x for x in self._corpus.data.weight_changes if x > self.data_start.step):
            until_then = (change - step) * self._experiment.batch_size * self._tokens_per_row(step)
            if until_then >= left:
                break
            step, left = change, left - until_then
        steps = left / (self._experiment.batch_size * self._tokens_per_row(step))
        return step + max(math.ceil(steps), 0)

    def _tokens_per_row(self, step: int = 0) -> fractions.Fraction:
        """The mean. It is exact for files, and that of the first rows for a task."""
        corpus = self._corpus
        if sizes := corpus.dataset.sizes(step):
            parts = (fractions.Fraction(x.row_share) * x.tokens / x.rows for x in sizes)
            return sum(parts, start=fractions.Fraction())
        rows = corpus.stream(_SAMPLED_ROWS, shards=1).read()[0]
        tokens = sum(int(np.count_nonzero(rows[name])) for name in self._segment_arrays)
        return fractions.Fraction(tokens, _SAMPLED_ROWS)

    def _go_on_from(self, start: int, saved: Mapping[str, Any]) -> None:
        self._tokens = saved["progress"]["tokens"] or 0
        self.data_start = Mark(*saved["progress"]["data_start"])
        if saved["progress"]["tokens"] is None and self._segment_arrays:
            self._tokens = round(start * saved["data"]["batch_size"] * self._tokens_per_row())
            logger.info("The count of tokens up to step %d is an estimate.", start)
        before = self._corpus.history.identity
        assert before
        sources = self._corpus.dataset.content().sources
        if (before.batch_size, before.content.sources) != (self._batch_size, sources):
            rows = self.data_start.rows + self._batches_by(start) * before.batch_size
            self.data_start = Mark(start, self._tokens, rows)

    def _count_all_but(self, latest: int) -> None:
        while len(self._uncounted) > latest:
            self._tokens += sum(map(int, self._uncounted.popleft()))
