"""What a checkpoint says of its run, and the stream that goes on from it."""

import logging
import math
import zlib
from typing import Any

import jax

from meshtrain.data.stream import Stream
from meshtrain.language.errors import UserError, differences
from meshtrain.training import hosts
from meshtrain.training.prefetch import shard_readers
from meshtrain.training.run import Run

_LEAST_SHARDS = 8

logger = logging.getLogger(__name__)


def run_metadata(run: Run, start: int) -> dict[str, Any]:
    """What a checkpoint must say of this run, once that is checked against the latest one."""
    experiment = run.experiment
    saved = run.checkpoints.metadata(start) if start else {}
    slots = {name: str(slot.shape) for name, slot in run.train_step.abstract_state.slots.items()}
    if start and (changes := differences(saved["slots"], slots)):
        raise UserError(
            f"{run.folder.path} was trained with another optimizer:\n{changes}\n"
            "Go back to that one, or start a new run from here with INITIAL_CHECKPOINT_PATH."
        )
    default = (
        saved["data"]["DATA_SHARDS"] if start else math.lcm(_LEAST_SHARDS, jax.process_count())
    )
    shards = experiment.data.shards or math.gcd(experiment.batch_size, default)
    if experiment.batch_size % shards:
        raise UserError(f"DATA_SHARDS = {shards} must divide BATCH_SIZE = {experiment.batch_size}")
    data = {"BATCH_SIZE": experiment.batch_size, "DATA_SHARDS": shards} | run.corpus.identity()
    tokenizer = run.corpus.vocabulary.files() if run.corpus.token_ids else {}
    hosts.agree("their data", data | {name: zlib.crc32(x) for name, x in tokenizer.items()})
    model = run.identity(saved.get("model"))
    return {"model": model, "variables": run.variable_shapes, "slots": slots, "data": data}


def own_stream(run: Run, start: int, identity: dict[str, Any]) -> tuple[Stream, list[int]]:
    """The shards that this host's rows need, and those whose positions it is to save."""
    changes = start and differences(run.checkpoints.metadata(start)["data"], identity)
    if changes and not run.experiment.restart_data:
        raise UserError(
            f"the data has changed since step {start}, so the run has lost its place in it:\n"
            f"{changes}\nUndo the change, or keep the weights and read the data from its start "
            "with --gin.RESTART_DATA=True."
        )
    shards, host = identity["DATA_SHARDS"], jax.process_index()
    readers = shard_readers(run.train_step.abstract_batch, shards)
    wanted = [shard for shard in range(shards) if host in readers[shard]]
    stream = run.corpus.stream(identity["BATCH_SIZE"], shards, wanted)
    if changes:
        logger.warning("The data has changed, and is read from its start:\n%s", changes)
    elif start:
        stream.restore(run.checkpoints.restore_positions(start, wanted))
    return stream, [shard for shard in wanted if host == min(readers[shard])]
