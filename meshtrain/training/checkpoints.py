"""A run's Orbax checkpoints: variables, optimizer state, data position and metadata."""

import contextlib
import dataclasses
import io
import json
import math
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import gin
import jax
import orbax.checkpoint as ocp
from etils import epath
from pydantic import PositiveFloat, PositiveInt

from meshtrain.language.errors import TrainingFailed, UserError
from meshtrain.training.step import Arrays, State

FORMAT_VERSION = 1

_READ_AHEAD_BYTES = 2**26  # More would show as a second copy of the state.
# Replicas share the writing of a large array. For a small one, compiling the slices costs more.
_LEAST_SLICE = 2**22

Scores = Mapping[str, float]


@gin.register
@dataclasses.dataclass(frozen=True)
class Retention:
    """Which checkpoints stay: the latest few, one every few hours, and the best.

    With no `best_metric`, the best is the least loss among the steps both evaluated and saved.
    Naming one also saves each evaluated step that improves on it.
    """

    latest: PositiveInt = 10
    every_hours: PositiveFloat | None = 2.0
    best_metric: str | None = None
    best_mode: Literal["min", "max"] | None = None  # By default, min for a loss or a perplexity.

    def merit(self, scores: Scores) -> float:
        name = self.best_metric or "loss"
        mode = self.best_mode or ("min" if re.search("loss|perplexity|entropy", name) else "max")
        value = scores.get(name, math.nan)
        return -math.inf if math.isnan(value) else value if mode == "max" else -value

    def policy(self) -> Any:
        managers = ocp.checkpoint_managers
        best = managers.BestN(get_metric_fn=self.merit, n=1, keep_checkpoints_without_metrics=False)
        timed = [managers.EveryNSeconds(round(3600 * self.every_hours))] if self.every_hours else []
        return managers.AnyPreservationPolicy([managers.LatestN(self.latest), best, *timed])


class Checkpoints:
    """Reads the finished checkpoints in a folder."""

    def __init__(self, path: epath.Path) -> None:
        self.path = path
        self.steps = sorted(ocp.utils.checkpoint_steps(path)) if path.is_dir() else []

    def choose(self, wanted: int | str | None, retention: Retention) -> list[int]:
        """The steps that `CHECKPOINT_STEP` stands for."""
        if not self.steps:
            raise UserError(
                f"{self.path.parent} has no checkpoint. Train, or name a run with --model_dir."
            )
        if wanted == "best":
            merit, step = self.best(retention)
            if merit == -math.inf:
                raise UserError(
                    f"CHECKPOINT_STEP = 'best', but no checkpoint in {self.path} was evaluated "
                    f"for {retention.best_metric or 'loss'} as it was trained"
                )
            return [step]
        if isinstance(wanted, int) and wanted not in self.steps:
            raise UserError(f"CHECKPOINT_STEP = {wanted}, but {self.path} has steps {self.steps}")
        return [wanted] if isinstance(wanted, int) else self.steps if wanted else self.steps[-1:]

    def best(self, retention: Retention) -> tuple[float, int]:
        merits = [(-math.inf, 0)]
        for step in self.steps:
            with contextlib.suppress(UserError):  # A kill may have cut its removal short.
                merits.append((retention.merit(self.metadata(step)["scores"]), step))
        return max(merits)

    def metadata(self, step: int) -> dict[str, Any]:
        with self._reading(step) as folder:
            metadata = json.loads((folder / "metadata" / "metadata").read_text())
        if metadata["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{self.path} has format version {metadata['format_version']}, and this meshtrain "
                f"reads up to {FORMAT_VERSION}; upgrade it"
            )
        return dict(metadata)

    def restore_variables(self, step: int, abstract: Mapping[str, Any]) -> Arrays:
        """Reads only the variables named, each part straight onto its device."""
        return self._restore(step, "variables", abstract)

    def restore_state(self, step: int, abstract: State) -> State:
        slots = self._restore(step, "optimizer", {"step": abstract.step, **abstract.slots})
        return State(slots.pop("step"), self.restore_variables(step, abstract.variables), slots)

    def restore_positions(self, step: int, shards: Iterable[int]) -> dict[int, bytes]:
        with self._reading(step) as folder:
            states = {i: _position_file(folder / "data", i).read_bytes() for i in shards}
            if not all(zipfile.is_zipfile(io.BytesIO(state)) for state in states.values()):
                raise ValueError("a data position is cut short")
        return states

    def _restore(self, step: int, item: str, abstract: Mapping[str, Any]) -> Arrays:
        handler = ocp.PyTreeCheckpointHandler()
        restored: Arrays = {}
        with self._reading(step) as folder:
            for group in _groups(abstract):
                places = ocp.checkpoint_utils.construct_restore_args(group)
                args = ocp.args.PyTreeRestore(group, places, partial_restore=True)
                arrays = handler.restore(folder / item, args=args)
                # On a CPU they borrow the reader's memory, which a step could not reuse.
                restored |= jax.block_until_ready({k: x.copy() for k, x in arrays.items()})
        return restored

    @contextlib.contextmanager
    def _reading(self, step: int) -> Iterator[epath.Path]:
        folder = self.path / str(step)
        try:
            yield folder
        except jax.errors.JaxRuntimeError:
            raise
        except Exception as error:  # Orbax wraps what TensorStore raises in a bare Exception.
            earlier = [other for other in self.steps if other < step]
            fix = (
                f" Move it out of {self.path} to go on from step {earlier[-1]}." if earlier else ""
            )
            raise UserError(
                f"the checkpoint {folder} is damaged or cannot be read: {_cause(error)}\n"
                f"Nothing was changed.{fix}"
            ) from error


def _groups(abstract: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """The arrays, a few at a time."""
    group, size = {}, 0
    for name, x in abstract.items():
        group[name] = x
        size += math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize
        if size >= _READ_AHEAD_BYTES:
            yield group
            group, size = {}, 0
    yield from [group] if group else []


def _cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    # TensorStore's text is a page long, with the operating system's reason near its end.
    system = re.search(r": ([^:\[]*) \[os_error_code", str(error))
    return system[1] if system else str(error).partition(" [source locations")[0][:400]


def _position_file(folder: epath.Path, shard: int) -> epath.Path:
    return folder / f"shard_{shard}.npz"


class _PositionHandler(ocp.CheckpointHandler):
    """Keeps each data shard's position in a file of its own, which any host can write."""

    def save(self, directory: epath.Path, args: "_Positions") -> None:
        for shard, state in args.states.items():
            _position_file(directory, shard).write_bytes(state)

    def restore(self, directory: epath.Path, args: "_Positions") -> dict[int, bytes]:
        return {shard: _position_file(directory, shard).read_bytes() for shard in args.states}


@ocp.args.register_with_handler(_PositionHandler, for_save=True, for_restore=True)
@dataclasses.dataclass
class _Positions(ocp.args.CheckpointArgs):
    states: Mapping[int, bytes]


class Saver:
    """Writes checkpoints in the background. An old one goes only once a new one is whole."""

    def __init__(
        self,
        path: epath.Path,
        retention: Retention,
        master_dtypes: Mapping[str, Any],
        metadata: Mapping[str, Any],
    ) -> None:
        options = ocp.CheckpointManagerOptions(
            preservation_policy=retention.policy(), cleanup_tmp_directories=True
        )
        arrays = ocp.type_handlers.ArrayHandler(min_slice_bytes_for_replica_parallel=_LEAST_SLICE)
        types = ocp.type_handlers.create_type_handler_registry((jax.Array, arrays))
        handlers = {
            item: ocp.PyTreeCheckpointHandler(type_handler_registry=types)
            for item in ("variables", "optimizer")
        }
        handlers |= {"data": _PositionHandler(), "metadata": ocp.JsonCheckpointHandler()}
        self._manager = ocp.CheckpointManager(path, options=options, item_handlers=handlers)
        self._casts = {name: ocp.SaveArgs(dtype=dtype) for name, dtype in master_dtypes.items()}
        self._metadata = {"format_version": FORMAT_VERSION, **metadata}
        self._step = 0

    def save(self, step: int, state: State, positions: Mapping[int, bytes], scores: Scores) -> None:
        """Returns once the state is copied to the host."""
        self.wait()
        items = ocp.args.Composite(
            variables=ocp.args.PyTreeSave(state.variables, self._casts),
            optimizer=ocp.args.PyTreeSave({"step": state.step, **state.slots}),
            data=_Positions(positions),
            metadata=ocp.args.JsonSave(self._metadata | {"scores": scores}),
        )
        self._step = step
        with self._writing():
            self._manager.save(step, args=items, metrics=scores, force=True)

    def check(self) -> None:
        """Raises if the last save has failed."""
        if not self._manager.is_saving_in_progress():
            self.wait()

    def wait(self) -> None:
        with self._writing():
            self._manager.wait_until_finished()

    def close(self) -> None:
        with self._writing():
            self._manager.close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except jax.errors.JaxRuntimeError:
            raise
        except Exception as error:
            raise TrainingFailed(
                f"cannot save step {self._step}: {_cause(error)}\nThe earlier checkpoints are "
                "whole. Once there is room to write, the same command goes on from the latest."
            ) from error
