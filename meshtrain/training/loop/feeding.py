"""Gives each step its batch: read ahead, prepared by the method, and perhaps used again."""

import io

import numpy as np

from meshtrain.data.rows.packing import Rows
from meshtrain.training import hosts
from meshtrain.training.loop import resuming
from meshtrain.training.loop.prefetch import Prefetcher
from meshtrain.training.run.run import Run
from meshtrain.training.step.interface import Arrays


class Feed:
    """A method may train several steps on one batch of samples. Those came from earlier weights.

    So a checkpoint between two such steps holds the batch, as the position of one more shard.
    """

    def __init__(self, run: Run) -> None:
        self._run, self._steps_per_batch = run, run.loss.steps_per_batch
        self.stream, self._shards_to_save = resuming.local_stream(run)
        on_devices = {} if run.loss.rollouts else run.train_step.abstract_batch
        self.prefetcher = Prefetcher(self.stream, on_devices)
        self._extra_shard = resuming.data_identity(run).shards
        self._held = self._saved_batch()

    def take(self, variables: Arrays, step: int, is_logged: bool) -> Arrays:
        """The batch that follows so many steps."""
        batch = self._held
        if not batch:
            # If the method fails, the rows are still the next ones for the save that follows.
            batch = self._run.prepared(self.prefetcher.peek(), variables, step, is_logged)
            self.prefetcher.advance()
        self._held = batch if (step + 1) % self._steps_per_batch else {}
        return self._run.placed(batch)

    @property
    def holds_a_batch(self) -> bool:
        return bool(self._held)

    def positions(self) -> dict[int, bytes]:
        """What this host saves, by shard."""
        positions = self.prefetcher.positions()
        to_save = {shard: positions[shard] for shard in self._shards_to_save}
        if self._held and hosts.is_first():
            np.savez(file := io.BytesIO(), allow_pickle=False, **self._held)
            to_save[self._extra_shard] = file.getvalue()
        return to_save

    def _saved_batch(self) -> Rows:
        """That of the latest checkpoint, unless the step now takes other arrays."""
        run, start = self._run, self._run.checkpoints.latest_step
        saved = run.checkpoints[start].metadata if start % self._steps_per_batch else None
        if not (saved and saved["progress"].get("holds_a_batch")):
            return {}
        (content,) = run.checkpoints[start].restore_positions([saved["data"]["shards"]]).values()
        batch = dict(np.load(io.BytesIO(content)))
        shapes = {name: x.shape for name, x in run.train_step.abstract_batch.items()}
        return batch if {name: x.shape for name, x in batch.items()} == shapes else {}
