"""Writes checkpoints in the background, and prunes the old ones."""

import concurrent.futures
import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath

from meshtrain.lowering.offload import is_on_host
from meshtrain.paths import is_in_bucket
from meshtrain.training import hosts
from meshtrain.training.failures import CannotSave
from meshtrain.training.step.interface import Arrays, State
from meshtrain.training.storage.checkpoints import (
    FORMAT_VERSION,
    Checkpoint,
    Checkpoints,
    for_orbax,
    position_file,
    storage_cause,
)
from meshtrain.training.storage.checksums import array_checksums, json_checksum
from meshtrain.training.storage.orbax_patches import SAVE_SECONDS, patch_orbax
from meshtrain.training.storage.retention import Retention, Save, Scores, saves_in

# Replicas share the writing of a large array. For a small one, compiling the slices costs more.
_LEAST_SLICE_BYTES = 2**22

logger = logging.getLogger(__name__)


class PlaceInData(NamedTuple):
    """How far a run has read."""

    positions: Mapping[int, bytes]  # Of the shards that this host saves.
    progress: Mapping[str, Any]  # Its counts, which are the same on every host.


class Saver:
    """Every host makes one, and calls it alike. An old checkpoint goes once a new one is whole.

    Args:
        master_dtypes: The variables to save, each with its type in the checkpoint.
        metadata: What every checkpoint says of the run.
        before_commit: Runs in the background on the first host, just before a checkpoint counts.
    """

    def __init__(
        self,
        path: epath.Path,
        retention: Retention,
        master_dtypes: Mapping[str, Any],
        metadata: Mapping[str, Any],
        before_commit: Callable[[], None] | None = None,
    ) -> None:
        self._path, self._retention = path, retention
        self._master_dtypes, self._metadata = master_dtypes, metadata
        self._saves: list[Save] = []
        if hosts.is_first():
            path.mkdir(parents=True, exist_ok=True)
            existing = Checkpoints(path)
            existing.remove_unfinished()
            self._saves = saves_in(existing)
        hosts.wait()
        patch_orbax()
        options = ocp.options.AsyncOptions(SAVE_SECONDS, post_finalization_callback=before_commit)
        modes = ocp.options.AtomicityMode  # A bucket cannot rename a folder.
        atomicity = ocp.options.AtomicityOptions(
            modes.COMMIT_FILE if is_in_bucket(path) else modes.AUTO
        )
        self._checkpointer = ocp.AsyncCheckpointer(
            _handler(atomicity), async_options=options, atomicity_options=atomicity
        )
        self._background = concurrent.futures.ThreadPoolExecutor(1, "pruning")
        self._pending: concurrent.futures.Future[None] | None = None

    def prepare(self, state: State) -> None:
        """Compiles the checksums now, so that the first save does not stall for them."""
        for arrays in self._items(state).values():
            array_checksums(arrays)

    def save(
        self,
        step: int,
        state: State,
        place: PlaceInData,
        scores: Scores,
        is_interim: bool = False,
    ) -> None:
        """Starts a save, and returns once the state is copied to the host."""
        self.wait()
        items = self._items(state)
        metadata = {
            "frozen": {},
            "packed": {},
            **self._metadata,
            "format_version": FORMAT_VERSION,
            "progress": place.progress,
            "scores": scores,
            "is_interim": is_interim,
            "arrays": {item: _array_records(arrays) for item, arrays in items.items()},
        }
        casts = {name: ocp.SaveArgs(dtype=dtype) for name, dtype in self._master_dtypes.items()}
        args = ocp.args.Composite(
            variables=ocp.args.PyTreeSave(items["variables"], casts),
            optimizer=ocp.args.PyTreeSave(jax.tree.map(_detached, items["optimizer"])),
            data=_Positions(place.positions),
            metadata=ocp.args.JsonSave(metadata | {"checksum": json_checksum(metadata)}),
        )
        save = Save(step, time.time(), scores, is_interim)
        with _writing(step):
            self._checkpointer.save(for_orbax(self._path / str(step)), args=args)
        self._pending = self._background.submit(self._finish, save)

    def check(self) -> None:
        """Raises if the last save has failed."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        """Waits for the last save, and raises if it failed."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def close(self) -> None:
        self.wait()
        self._background.shutdown()
        self._checkpointer.close()

    def _finish(self, save: Save) -> None:
        with _writing(save.step):
            self._checkpointer.wait_until_finished()
        if hosts.is_first():
            self._prune([*self._saves, save])

    def _prune(self, saves: list[Save]) -> None:
        kept = self._retention.kept_steps(saves)
        self._saves = [save for save in saves if save.step in kept]
        for step in (save.step for save in saves if save.step not in kept):
            try:
                Checkpoint(self._path / str(step)).remove()
            except FileNotFoundError:
                pass  # The user has moved it away.
            except Exception as error:  # No reason to stop a run.
                logger.warning("The checkpoint of step %d could not be removed: %s", step, error)

    def _items(self, state: State) -> dict[str, Arrays]:
        variables = {
            name: _rounded(state.variables[name], dtype)
            for name, dtype in self._master_dtypes.items()
        }
        return {"variables": variables, "optimizer": {"step": state.step, **state.slots}}


def _rounded(array: jax.Array, master_dtype: Any) -> jax.Array:
    """Does any cast that rounds, so that the checksum is of the values which are written.

    A cast that only widens is left to Orbax, on the host, where there is more room.
    """
    is_exact = jnp.promote_types(array.dtype, master_dtype) == master_dtype
    return array if is_exact else array.astype(master_dtype)


def _detached(array: jax.Array) -> jax.Array:
    """Copies an offloaded array. Orbax would write from its memory, which the next step reuses."""
    return jax.device_put(array, array.sharding, may_alias=False) if is_on_host(array) else array


def _array_records(arrays: Arrays) -> dict[str, dict[str, Any]]:
    return {
        name: {"dtype": str(arrays[name].dtype), "checksum": checksum}
        for name, checksum in array_checksums(arrays).items()
    }


@contextlib.contextmanager
def _writing(step: int) -> Iterator[None]:
    try:
        yield
    except (CannotSave, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:  # Orbax wraps what TensorStore raises in a bare Exception.
        raise CannotSave(
            f"cannot save step {step}: {storage_cause(error)}\nThe earlier checkpoints are whole."
        ) from error


def _handler(atomicity: ocp.options.AtomicityOptions) -> ocp.CompositeCheckpointHandler:
    arrays = ocp.type_handlers.ArrayHandler(min_slice_bytes_for_replica_parallel=_LEAST_SLICE_BYTES)
    types = ocp.type_handlers.create_type_handler_registry((jax.Array, arrays))
    registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
    for item in ("variables", "optimizer"):
        handler = ocp.PyTreeCheckpointHandler(type_handler_registry=types)
        registry.add(item, ocp.args.PyTreeSave, handler)
    registry.add("data", _Positions, _PositionHandler())
    registry.add("metadata", ocp.args.JsonSave, ocp.JsonCheckpointHandler())
    options = ocp.CompositeOptions(atomicity_options=atomicity)
    return ocp.CompositeCheckpointHandler(composite_options=options, handler_registry=registry)


class _PositionHandler(ocp.CheckpointHandler):
    """Keeps each data shard's position in a file of its own, which any host can write."""

    def save(self, directory: epath.Path, args: "_Positions") -> None:
        for shard, state in args.states.items():
            position_file(directory, shard).write_bytes(state)

    def restore(self, directory: epath.Path, args: "_Positions") -> dict[int, bytes]:
        return {shard: position_file(directory, shard).read_bytes() for shard in args.states}


@ocp.args.register_with_handler(_PositionHandler, for_save=True, for_restore=True)
@dataclasses.dataclass
class _Positions(ocp.args.CheckpointArgs):
    states: Mapping[int, bytes]
