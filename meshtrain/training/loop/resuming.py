"""What a checkpoint says of its run, and the state and the stream that go on from it."""

import logging
import math
from typing import Any

import jax
from etils import epath

from meshtrain.data.dataset import Stream
from meshtrain.data.identity import DataIdentity
from meshtrain.data.text.tokenizer_files import CHAT_TEMPLATE_FILE
from meshtrain.language.errors import UserError, abridge, differences
from meshtrain.paths import real_path
from meshtrain.training import hosts
from meshtrain.training.loop.prefetch import shard_readers
from meshtrain.training.loop.rate_jumps import schedule_records
from meshtrain.training.model.packed import restored_arrays
from meshtrain.training.run.run import Run
from meshtrain.training.step.interface import State
from meshtrain.training.step.update import GUARD_SLOTS, initial_guard_slots
from meshtrain.training.storage import saved_vocabulary
from meshtrain.training.storage.checkpoints import FORMAT_VERSION, Checkpoints, DamagedCheckpoint
from meshtrain.training.storage.checksums import file_checksums

_LEAST_SHARDS = 8

logger = logging.getLogger(__name__)


def check_renamed_checkpoints(run: Run) -> None:
    """A checkpoint is found by its step's number. Says so of any that has another name."""
    if run.starts_over or not (names := run.checkpoints.renamed()):
        return
    fact = f"{abridge(names)} in {run.folder.checkpoints} is not named by a step's number"
    if not run.checkpoints.steps:
        raise UserError(
            f"the checkpoint {fact}, so the run would begin again and replace its vocabulary and "
            "metrics. Give it its number back, or train with --start_over."
        )
    logger.warning("The checkpoint %s, so it is left as it is.", fact)


def check_folder_is_unchanged(run: Run) -> None:
    """Refuses if another trainer saved between the listing of the checkpoints and the lock."""
    if not run.starts_over and Checkpoints(run.folder.checkpoints).steps != run.checkpoints.steps:
        raise UserError(f"another process has just written to {run.folder.path}")


def check_keeps_its_first_weights(run: Run) -> None:
    """Refuses to start over from a checkpoint that starting over removes."""
    if run.starts_over and run.experiment.initial_checkpoint_path:
        source, folder = run.sources.initial_checkpoint.path, real_path(run.folder.path)
        if folder in (
            real_path(source.parent.parent),
            real_path(epath.Path(real_path(source)).parent.parent),
        ):
            raise UserError(
                f"--start_over would remove {source}, which INITIAL_CHECKPOINT_PATH names, before "
                "the new run has saved any weights. Give the new run another --model_dir."
            )


def warn_of_corrections(run: Run) -> None:
    """Says, at the first resume of an earlier release's run, what makes its batches differ."""
    if corrections := run.corpus.corrections():
        logger.warning(
            "This run began with an earlier release. From here on its batches are corrected: %s.",
            "; ".join(corrections),
        )


def run_metadata(run: Run) -> dict[str, Any]:
    """What a checkpoint must say of this run, once that is checked against the latest one."""
    start = run.checkpoints.latest_step
    saved = run.checkpoints[start].metadata if start else {}
    slots = {name: str(slot.shape) for name, slot in run.train_step.abstract_state.slots.items()}
    if start and (changes := differences(_of_optimizers(saved["slots"]), _of_optimizers(slots))):
        raise UserError(
            f"{run.folder.path} was trained with another optimizer:\n{changes}\n"
            "Go back to that one, or start a new run from here with INITIAL_CHECKPOINT_PATH."
        )
    if start and saved.get("frozen_dtype") != run.experiment.frozen_dtype:
        raise UserError(
            f"{run.folder.path} was trained with FROZEN_DTYPE = {saved.get('frozen_dtype')!r}. Go "
            "back to that, or start a new run from here with INITIAL_CHECKPOINT_PATH."
        )
    data = data_identity(run)
    vocabulary, history = file_checksums(vocabulary_files(run)), run.corpus.history
    hosts.agree("their data", data.described() | {"training data": str(data.content)} | vocabulary)
    return {
        "model": run.identity(saved.get("model")),
        "variables": run.variable_shapes,
        "packed": run.loaded.packed_dtypes,
        "frozen_dtype": run.experiment.frozen_dtype,
        "slots": slots,
        "data": data.model_dump(),
        "schedules": schedule_records(run.experiment.update),
        "vocabulary": vocabulary,
        "began": {
            "format": history.first_format or FORMAT_VERSION,
            "date": str(history.date),
            "with_adapters": run.starts_with_adapters,
        },
    }


def vocabulary_files(run: Run) -> dict[str, bytes]:
    """What the run's folder is to hold. A resume may add a file, and replaces none."""
    in_use = saved_vocabulary.vocabulary_files(run.corpus.encoder)
    in_folder = run.folder.read_vocabulary() if run.checkpoints.steps else {}
    if in_folder.get(CHAT_TEMPLATE_FILE) not in (None, in_use.get(CHAT_TEMPLATE_FILE)):
        raise UserError(
            f"{run.folder.path} was trained with another chat template, which its checkpoints are "
            "exported with. To change it, start a new run from here with INITIAL_CHECKPOINT_PATH."
        )
    return in_use | in_folder


def changes_in_data(run: Run) -> str:
    """How the data differs from the latest checkpoint's, other than by a correction of ours."""
    return run.corpus.changes(data_identity(run)) if run.corpus.history.identity else ""


def data_identity(run: Run) -> DataIdentity:
    return run.corpus.identity(run.data_batch_size, _data_shards(run))


def starting_state(run: Run) -> State:
    """The state of the latest checkpoint or, if there is none, of step 0."""
    if start := run.checkpoints.latest_step:
        logger.info("Resuming from step %d.", start)
        return _restored_state(run, start)
    return run.train_step.initial_state(run.initial_variables())


def _restored_state(run: Run, start: int) -> State:
    """The state after `start` steps. A loss scale or a window of spikes may be new."""
    checkpoint, abstract = run.checkpoints[start], run.train_step.abstract_state
    saved = {name: x for name, x in abstract.slots.items() if name in checkpoint.metadata["slots"]}
    slots = checkpoint.restore("optimizer", {"step": abstract.step, **saved})
    step = slots.pop("step")
    if int(step) != start:
        raise UserError(f"{checkpoint.path} holds step {int(step)}; give it that name back")
    new = {name: x.sharding for name, x in abstract.slots.items() if name not in saved}
    slots |= hosts.place(
        jax.device_get(initial_guard_slots(run.experiment.update, run.lowering.graph)), new
    )
    variables = restored_arrays(run.loaded, checkpoint, run.loaded.variables)
    return State(step, variables | run.frozen_variables(), slots)


def local_stream(run: Run) -> tuple[Stream, list[int]]:
    """The stream of this host's rows, at its saved place, and the shards that this host saves.

    Of the hosts that read a shard, the first saves its position.
    """
    start, shards, host = run.checkpoints.latest_step, _data_shards(run), jax.process_index()
    readers = [set(range(jax.process_count()))] * shards  # Every host samples from every prompt.
    if not run.loss.rollouts:
        readers = shard_readers(run.train_step.abstract_batch, shards)
    to_read = [shard for shard in range(shards) if host in readers[shard]]
    to_save = [shard for shard in to_read if host == min(readers[shard])]
    positions = _saved_positions(run, start, to_read) if start else None
    batches_read = math.ceil(start / run.loss.steps_per_batch)
    stream = run.corpus.stream(run.data_batch_size, shards, to_read, batches_read)
    if positions:
        stream.restore(positions)
    return stream, to_save


def _saved_positions(run: Run, start: int, shards: list[int]) -> dict[int, bytes] | None:
    """Where these shards stood, or None if the place is lost and `RESTART_DATA` allows that."""
    checkpoint, may_restart = run.checkpoints[start], run.experiment.restart_data
    if changes := changes_in_data(run):
        if not may_restart:
            raise UserError(
                f"the data has changed since step {start}, so the run has lost its place in it:\n"
                f"{changes}\nUndo the change, or keep the weights and read the data from its start "
                "with --gin.RESTART_DATA=True."
            )
        logger.warning("The data has changed, and is read from its start:\n%s", changes)
        return None
    try:
        # Only a task's shards differ in their positions, and their number cannot change.
        saved = {shard: shard % checkpoint.metadata["data"]["shards"] for shard in shards}
        found = checkpoint.restore_positions(set(saved.values()))
        positions = {shard: found[number] for shard, number in saved.items()}
    except DamagedCheckpoint:
        if not may_restart:
            raise
        positions = None
    if not all(hosts.gather(positions is not None)):
        logger.warning("The saved place in the data is damaged, so it is read from its start.")
        return None
    return positions


def _data_shards(run: Run) -> int:
    """`DATA_SHARDS`, or else the saved number, or else one that 8 hosts or these can share."""
    batch_size, usual = run.data_batch_size, math.lcm(_LEAST_SHARDS, jax.process_count())
    if start := run.checkpoints.latest_step:
        usual = run.checkpoints[start].metadata["data"]["shards"]
    shards = run.experiment.data.shards or math.gcd(batch_size, usual)
    if batch_size % shards:
        raise UserError(
            f"DATA_SHARDS = {shards} must divide the {batch_size} rows of data in a BATCH_SIZE"
        )
    return shards


def _of_optimizers(slots: dict[str, str]) -> dict[str, str]:
    return {name: shape for name, shape in slots.items() if name not in GUARD_SLOTS}
