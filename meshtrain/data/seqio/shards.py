"""A task's stream: turns its examples into batches, and can be saved and resumed exactly.

An *example* is one record of the data, such as a line of text. A *row* is one fixed-length entry of
a batch. Tokenising and packing may put several short examples in one row, or spread a long one over
several rows, so it is not known beforehand how many examples a batch will take.

The data is split into *shards*. Each shard has its own reader, which goes round its part of the
data without end, and each gives the same number of rows to every batch. A host runs only the shards
whose rows its devices need. The number of shards is fixed for a run, so the batches are the same
on any number of hosts. Two hosts that need the same rows both run the shard, and one saves it. The
checkpoint records the number of shards and the seed, and a resume checks them.

A reader gives a *chunk* of examples at a time (a hundred or so). The shard converts
the whole chunk to rows and shuffles them. They *wait* in the shard until batches take them.
If the rows are long, the shard *holds* the examples of several chunks until they fill a number of
rows. It then holds on to those of the emptiest row, for the next ones to fill up.

    reader --chunk of examples--> convert, shuffle --rows--> waiting --rows_per_shard--> batch

Take a batch of 4 rows from 2 shards, and follow shard 0, which gives rows 0 and 1 of each batch:

    batch   reads               gives   left waiting
    1       chunk 0 -> a b c    a b     c
    2       chunk 1 -> d e f g  c d     e f g
    3       nothing             e f     g

The training loop *reads ahead*. Say that it has read all three batches but trained only on the
first when it saves a checkpoint. A reader cannot go back, so the loop hands batches 2 and 3 to
`state` as `unused`, and the shard's *position* holds their rows:

    reader's state   just after chunk 1
    chunks read      2
    chunks to skip   0
    rows             c d e f g     (the unused rows, then the waiting ones)
    held examples    any

Saving changes nothing in the running stream, whose next batch is 4. A stream that is restored
from this position starts with c d e f g waiting, so it gives batches 2 and 3 again and then reads
chunk 2. The random numbers for a chunk depend only on the seed, the shard's number and the chunk's
number, so no generator has to be saved.

*Chunks to skip* is 0 unless the reader has failed, or cannot give its state. The position then
holds the last state that the reader did give, and the number of chunks read since. A restored shard
reads that many chunks and drops them: their rows were trained on, or are in the position. That
state is from the previous checkpoint, or is the start of the data, so this reading can be long.
"""

import io
import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from meshtrain.data.rows import packing
from meshtrain.data.rows.packing import Rows, join_rows, row_count, select_rows
from meshtrain.data.seqio.tasks import TaskReader, as_record
from meshtrain.data.text.documents import Example
from meshtrain.data.text.encoding import Encoder
from meshtrain.language.errors import UserError
from meshtrain.language.features import row_arrays

# After this many chunks in succession that give no examples, the data is taken to have none.
_MAX_EMPTY_CHUNKS = 100
_ROWS_PACKED_AT_ONCE = 16

logger = logging.getLogger(__name__)


class Shard:
    """Turns one reader's chunks into rows, and holds the rows that no batch has taken yet.

    Args:
        seed: The run's seed.
        index: This shard's number among all the shards of the run.
        fills_rows: Whether to hold examples until they fill their rows.
    """

    def __init__(
        self, reader: TaskReader, encoder: Encoder, seed: int, index: int, fills_rows: bool
    ) -> None:
        self._reader = reader
        self._encoder = encoder
        self._fills_rows = fills_rows and encoder.packs
        self._seed = seed
        self._index = index
        self._chunks_read = 0
        self._waiting: Rows = {}
        self._held: list[Example] = []
        self._tokens_held = self._tokens(self._held)
        self._failure: Exception | None = None
        # The last state that the reader gave, and when. An empty one means the start of the data.
        self._reader_state = b""
        self._chunks_at_reader_state = 0

    def fill(self, count: int) -> None:
        """Reads chunks until at least `count` rows are waiting.

        After one failure, every call raises that error again. The reader may have moved past the
        chunk that failed, so reading on would skip data.
        """
        if self._failure:
            raise self._failure
        try:
            while row_count(self._waiting) < count:
                self._waiting = join_rows([self._waiting, self._rows_of_next_chunk()])
        except Exception as error:
            self._failure = error
            raise

    def take(self, count: int) -> Rows:
        """Removes and returns the `count` rows that have waited longest."""
        self.fill(count)
        taken = select_rows(self._waiting, slice(count))
        self._waiting = select_rows(self._waiting, slice(count, None))
        return taken

    def state(self, unused: Sequence[Rows]) -> bytes:
        """The position before the `unused` rows, which were taken but not trained on, as an npz."""
        self._update_reader_state()
        arrays: dict[str, Any] = {
            "_reader": np.frombuffer(self._reader_state, np.uint8),
            "_chunks": self._chunks_read,
            "_chunks_to_skip": self._chunks_read - self._chunks_at_reader_state,
            "_held": np.frombuffer(_to_json(self._held), np.uint8),
        }
        arrays |= join_rows([*unused, self._waiting])
        file = io.BytesIO()
        np.savez(file, **arrays)
        return file.getvalue()

    def restore(self, state: bytes) -> None:
        """Moves a new shard to the position that `state` gave."""
        arrays = dict(np.load(io.BytesIO(state)))
        self._reader_state = arrays.pop("_reader").tobytes()
        self._chunks_read = int(arrays.pop("_chunks"))
        chunks_to_skip = int(arrays.pop("_chunks_to_skip"))
        self._chunks_at_reader_state = self._chunks_read - chunks_to_skip
        self._held = json.loads(arrays.pop("_held").tobytes())
        self._tokens_held = self._tokens(self._held)
        count = row_count(arrays)  # All that is left is rows. Marks that they lack are all unset.
        self._waiting = arrays and {
            name: arrays.get(name, np.zeros((count, *shape.sizes), dtype))
            for name, (shape, dtype) in row_arrays(self._encoder.features).items()
        }

        if self._reader_state:
            self._reader.restore(self._reader_state)
        for _ in range(chunks_to_skip):
            self._reader.read()

    def _update_reader_state(self) -> None:
        """Asks the reader for its state. The earlier state is kept if there is none to trust."""
        if self._failure:
            return
        try:
            self._reader_state = self._reader.state()
        except UserError as error:
            logger.warning("A resume will read some of the data again to find its place: %s", error)
            return
        self._chunks_at_reader_state = self._chunks_read

    def _rows_of_next_chunk(self) -> Rows:
        """The shuffled rows of the next chunk that gives any examples. They may all be held."""
        for _ in range(_MAX_EMPTY_CHUNKS):
            rng = np.random.default_rng([self._seed, self._index, self._chunks_read])
            examples = next_examples(self._reader, self._encoder, rng)
            rows = self._rows(examples) if examples else None
            self._chunks_read += 1
            if rows is not None:
                # Shuffled, since packing sorts rows by length and keeps a long text's together.
                return select_rows(rows, rng.permutation(row_count(rows)))
        raise UserError("the training data gives no examples; its texts are empty or too short")

    def _rows(self, examples: list[Example]) -> Rows:
        """Adds examples to those held. Once there are enough, packs all but a row's worth."""
        encoder, features = self._encoder, self._encoder.features
        if not self._fills_rows:
            return packing.make_rows(examples, features, encoder.token_ids, encoder.packs)
        packing.check_has_features(examples, features)
        capacity = packing.row_capacity(features)
        tokens = self._tokens_held + self._tokens(examples)
        if (tokens < _ROWS_PACKED_AT_ONCE * capacity).all():
            self._held += examples
            self._tokens_held = tokens
            return {}
        groups = packing.packed_groups([*self._held, *examples], features)
        emptiest, *others = sorted(groups, key=lambda group: (self._tokens(group) / capacity).max())
        rows = packing.rows_of_groups(others, features, self._encoder.token_ids)
        self._held, self._tokens_held = emptiest, self._tokens(emptiest)
        return rows

    def _tokens(self, examples: Sequence[Example]) -> np.ndarray:
        """The places that the examples take in rows: [token features]."""
        return packing.lengths_in_a_row(examples, self._encoder.features).sum(axis=0)


def next_examples(reader: TaskReader, encoder: Encoder, rng: np.random.Generator) -> list[Example]:
    """The reader's next chunk, tokenised."""
    return encoder.encode([as_record(x, encoder.token_features) for x in reader.read()], rng)


def _to_json(examples: Sequence[Example]) -> bytes:
    return json.dumps(examples, default=lambda array: array.tolist()).encode()


class TaskStream:
    """This host's shards, read together. It is the `Stream` of a task.

    Row `r` of every batch comes from shard `r // rows_per_shard`. The loop joins the shards' rows
    and puts them on the devices.

    Args:
        shards: The shards that this host reads, by their numbers.
    """

    def __init__(self, shards: Mapping[int, Shard], rows_per_shard: int) -> None:
        self._shards = shards
        self.rows_per_shard = rows_per_shard

    def read(self) -> dict[int, Rows]:
        """Each shard's rows of the next batch."""
        # All are filled before any is taken from, so that a failure leaves them at the same batch.
        for shard in self._shards.values():
            shard.fill(self.rows_per_shard)
        return {index: shard.take(self.rows_per_shard) for index, shard in self._shards.items()}

    def state(self, unused: Sequence[Mapping[int, Rows]] = ()) -> dict[int, bytes]:
        """Each shard's position before the `unused` batches: the latest read, oldest first."""
        return {
            index: shard.state([batch[index] for batch in unused])
            for index, shard in self._shards.items()
        }

    def restore(self, states: Mapping[int, bytes]) -> None:
        """Moves each shard of a new stream to its saved position, which any host may have saved."""
        for index, shard in self._shards.items():
            shard.restore(states[index])

    def rows_read_by(self, last_step: int) -> list[int]:
        return []
