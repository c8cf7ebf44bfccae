"""A run's Orbax checkpoints: variables, optimizer state, data position and metadata."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import orbax.checkpoint as ocp
from etils import epath

from meshtrain.language.errors import UserError
from meshtrain.training.step import Arrays, State

FORMAT_VERSION = 1


class _PositionHandler(ocp.CheckpointHandler):
    """Keeps each data shard's position in a file of its own, which any host can write."""

    def save(self, directory: epath.Path, args: "_SavePositions") -> None:
        for shard, state in args.states.items():
            (directory / f"shard_{shard}.npz").write_bytes(state)

    def restore(self, directory: epath.Path, args: "_RestorePositions") -> dict[int, bytes]:
        return {shard: (directory / f"shard_{shard}.npz").read_bytes() for shard in args.shards}


@ocp.args.register_with_handler(_PositionHandler, for_save=True)
@dataclasses.dataclass
class _SavePositions(ocp.args.CheckpointArgs):
    states: Mapping[int, bytes]


@ocp.args.register_with_handler(_PositionHandler, for_restore=True)
@dataclasses.dataclass
class _RestorePositions(ocp.args.CheckpointArgs):
    shards: Sequence[int]


class Checkpoints:
    """Writes nothing until `save` is called."""

    def __init__(self, path: epath.Path) -> None:
        self.path = path
        self.steps = sorted(self._reader.all_steps()) if path.is_dir() else []
        self._writer: ocp.CheckpointManager | None = None

    def choose(self, step: int | None) -> int:
        """`step`, or else the latest."""
        if not self.steps:
            raise UserError(
                f"{self.path.parent} has no checkpoint. Train, or name a run with --model_dir."
            )
        if step is not None and step not in self.steps:
            raise UserError(f"CHECKPOINT_STEP = {step}, but {self.path} has steps {self.steps}")
        return self.steps[-1] if step is None else step

    def metadata(self, step: int) -> dict[str, Any]:
        metadata = self._restore(step, "metadata", ocp.args.JsonRestore())
        if metadata["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{self.path} has format version {metadata['format_version']}, and this meshtrain "
                f"reads up to {FORMAT_VERSION}; upgrade it"
            )
        return dict(metadata)

    def restore_variables(self, step: int, abstract: Mapping[str, Any]) -> Arrays:
        """Reads only the variables named, each part straight onto its device."""
        restore_args = ocp.checkpoint_utils.construct_restore_args(abstract)
        args = ocp.args.PyTreeRestore(abstract, restore_args, partial_restore=True)
        return self._restore(step, "variables", args)

    def restore_state(self, step: int, abstract: State) -> State:
        wanted = {"step": abstract.step, **abstract.slots}
        slots = self._restore(step, "optimizer", ocp.args.StandardRestore(wanted))
        return State(slots.pop("step"), self.restore_variables(step, abstract.variables), slots)

    def restore_positions(self, step: int, shards: Sequence[int]) -> dict[int, bytes]:
        return self._restore(step, "data", _RestorePositions(shards))

    def save(
        self,
        step: int,
        state: State,
        master_dtypes: Mapping[str, Any],
        positions: Mapping[int, bytes],
        metadata: Mapping[str, Any],
    ) -> None:
        """Returns once the state is copied to the host. The writing goes on in the background."""
        if self._writer is None:
            options = ocp.CheckpointManagerOptions(max_to_keep=10, cleanup_tmp_directories=True)
            self._writer = ocp.CheckpointManager(self.path, options=options)
        casts = {name: ocp.SaveArgs(dtype=dtype) for name, dtype in master_dtypes.items()}
        items = ocp.args.Composite(
            variables=ocp.args.PyTreeSave(state.variables, casts),
            optimizer=ocp.args.StandardSave({"step": state.step, **state.slots}),
            data=_SavePositions(positions),
            metadata=ocp.args.JsonSave({"format_version": FORMAT_VERSION, **metadata}),
        )
        self._writer.save(step, args=items, force=True)

    def close(self) -> None:
        """Waits for the last save to end."""
        if self._writer:
            self._writer.close()

    @functools.cached_property
    def _reader(self) -> ocp.CheckpointManager:
        options = ocp.CheckpointManagerOptions(read_only=True, create=False)
        return ocp.CheckpointManager(self.path, options=options)

    def _restore(self, step: int, item: str, args: Any) -> Any:
        return self._reader.restore(step, args=ocp.args.Composite(**{item: args}))[item]
