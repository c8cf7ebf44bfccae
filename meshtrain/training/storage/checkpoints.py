"""Finds a run's Orbax checkpoints, and reads them with their checksums verified.

checkpoints/<step>/variables/          the weights
                   optimizer/          the optimizer state and the step
                   data/shard_<i>.npz  each data shard's position
                   metadata/metadata   JSON: the model, the scores, the checksums
frozen/1/                              a checkpoint of the frozen weights, which no other holds
"""

import contextlib
import functools
import glob
import io
import json
import logging
import math
import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath
from etils.epath.gpath import PosixGPath

from meshtrain import upgrades
from meshtrain.language.errors import UserError, abridge
from meshtrain.paths import copy_files, files_in, is_bucket_error, is_in_bucket
from meshtrain.training.step.interface import Arrays
from meshtrain.training.storage.checksums import array_checksums, json_checksum
from meshtrain.training.storage.orbax_patches import patch_orbax

FORMAT_VERSION = 3
FROZEN_FOLDER, FROZEN_STEP = "frozen", 1

# How much of a device's memory is read at once. A CPU's arrays are copied, so it reads less.
_GROUP_BYTES, _CPU_GROUP_BYTES = 2**30, 2**26
_STEP_NAME = re.compile(r"[1-9][0-9]*")
# Orbax finishes a checkpoint on a disk by renaming it, and one in a bucket by adding a file.
_UNFINISHED_SUFFIX, _COMMIT_FILE = ".orbax-checkpoint-tmp", "commit_success.txt"
_NO_ACCESS = re.compile("PERMISSION_DENIED|UNAUTHENTICATED|UNAVAILABLE|ABORTED|Permission denied")

logger = logging.getLogger(__name__)


class DamagedCheckpoint(UserError):
    """A file of a checkpoint is missing, cut short or changed."""


class RemovedCheckpoint(UserError):
    """A checkpoint went away after it was listed, as when a running trainer prunes it."""


class Checkpoint:
    """One checkpoint's folder. `earlier_step` is what to go back to, should this one be damaged."""

    def __init__(self, path: epath.Path, earlier_step: int | None = None) -> None:
        self.path, self._earlier_step = path, earlier_step

    def exists(self) -> bool:
        """Whether the folder holds a finished checkpoint, whatever its name."""
        return (self.path / "metadata" / "metadata").exists() and _is_finished(self.path)

    @functools.cached_property
    def metadata(self) -> dict[str, Any]:
        with self._reading():
            metadata = dict(json.loads((self.path / "metadata" / "metadata").read_bytes()))
            version, checksum = metadata["format_version"], metadata.pop("checksum", None)
            if version > FORMAT_VERSION:
                raise UserError(
                    f"{self.path} has format version {version}, and this meshtrain reads up to "
                    f"{FORMAT_VERSION}; upgrade it"
                )
            if (version > 1 or checksum is not None) and checksum != json_checksum(metadata):
                raise ValueError("its metadata does not match its checksum")
            return upgrades.checkpoint_metadata(metadata, lambda: self.saved_at)

    @property
    def saved_at(self) -> float:
        """Seconds since the epoch, as Orbax recorded them."""
        with self._reading():
            record = json.loads((self.path / "_CHECKPOINT_METADATA").read_bytes())
            return float(record["init_timestamp_nsecs"]) / 1e9

    def restore(self, item: str, abstract: Mapping[str, jax.ShapeDtypeStruct]) -> Arrays:
        """Reads the named arrays of "variables" or "optimizer", each part onto its own device."""
        frozen = self.frozen_names if item == "variables" else set()
        elsewhere = {name: x for name, x in abstract.items() if name in frozen}
        own = {name: x for name, x in abstract.items() if name not in frozen}
        restored = self._restore_own(item, own)
        return restored | self._frozen()._restore_own(item, elsewhere) if elsewhere else restored

    @property
    def frozen_names(self) -> set[str]:
        """The variables that it leaves to the run's `frozen` folder."""
        return set(self.metadata["frozen"]) - set(self.metadata["arrays"].get("variables", ()))

    def _frozen(self) -> "Checkpoint":
        """The run's one copy of the weights that never change."""
        frozen = Checkpoint(self.path.parent.parent / FROZEN_FOLDER / str(FROZEN_STEP))
        if not frozen.exists() or frozen.metadata["arrays"]["variables"] != self.metadata["frozen"]:
            raise UserError(
                f"{self.path} holds only the weights that are trained, and {frozen.path} is "
                "gone or has other weights. Put the run's own back."
            )
        return frozen

    def _restore_own(self, item: str, abstract: Mapping[str, jax.ShapeDtypeStruct]) -> Arrays:
        patch_orbax()
        handler = ocp.PyTreeCheckpointHandler()
        restored: Arrays = {}
        records = self.metadata["arrays"].get(item, {})
        # A checksum is of an array in the type that it had then.
        as_saved = {
            name: _on_device(x).update(dtype=records[name]["dtype"] if records else x.dtype)
            for name, x in abstract.items()
        }
        with self._reading():
            for group in _in_groups(as_saved):
                shardings = ocp.checkpoint_utils.construct_restore_args(group)
                args = ocp.args.PyTreeRestore(group, shardings, partial_restore=True)
                arrays = handler.restore(for_orbax(self.path / item), args=args)
                if records:
                    _verify(arrays, records)
                arrays = {name: _usable(x, abstract[name]) for name, x in arrays.items()}
                restored |= jax.block_until_ready(arrays)
        return restored

    def restore_positions(self, shards: Iterable[int]) -> dict[int, bytes]:
        advice = " With --gin.RESTART_DATA=True the weights go on, and the data starts again."
        with self._reading(advice):
            saved = {x: _read_npz(position_file(self.path / "data", x)) for x in shards}
            return {shard: upgrades.data_position(x, self.metadata) for shard, x in saved.items()}

    def copy_to(self, path: epath.Path) -> None:
        """The copy counts as unfinished until all of it is there."""
        partial = path if is_in_bucket(path) else epath.Path(f"{path}{_UNFINISHED_SUFFIX}")
        names = [name for name in files_in(self.path) if name != _COMMIT_FILE]
        copy_files(self.path, partial, names)
        (partial / _COMMIT_FILE).write_text("Copied.")
        if partial != path:
            partial.rename(path)

    def remove(self) -> None:
        """Marks it unfinished first, so that neither a reader nor a kill finds half of it."""
        if is_in_bucket(self.path):
            (self.path / _COMMIT_FILE).unlink(missing_ok=True)
            _remove_tree(self.path)
        else:
            _remove_tree(self.path.rename(f"{self.path}{_UNFINISHED_SUFFIX}-removed"))

    @contextlib.contextmanager
    def _reading(self, advice: str = "") -> Iterator[None]:
        try:
            yield
        except (UserError, jax.errors.JaxRuntimeError):
            raise
        except Exception as error:  # Orbax wraps what TensorStore raises in a bare Exception.
            if is_bucket_error(error) and not isinstance(error, FileNotFoundError):
                raise
            cause = storage_cause(error)
            if _NO_ACCESS.search(cause):
                raise UserError(f"cannot read the checkpoint {self.path}: {cause}") from error
            if not _is_finished(self.path):
                raise RemovedCheckpoint(
                    f"the checkpoint {self.path} was removed or renamed as it was about to be "
                    "read. A running trainer keeps only the latest few (KEEP_CHECKPOINTS)."
                ) from error
            if self._earlier_step:
                advice += (
                    f" Move it out of {self.path.parent} to go on from step {self._earlier_step}."
                )
            raise DamagedCheckpoint(
                f"the checkpoint {self.path} is damaged or cannot be read: {cause}\n"
                f"Nothing was changed.{advice}"
            ) from error


class Checkpoints:
    """The finished checkpoints of a folder, as they were when this was made."""

    def __init__(self, path: epath.Path) -> None:
        self.path = path
        self._names = names_in(path)
        numbered = [name for name in self._names if _STEP_NAME.fullmatch(name)]
        self.steps = sorted(int(name) for name in numbered if _is_finished(path / name))
        self._opened: dict[int, Checkpoint] = {}

    @property
    def latest_step(self) -> int:
        """The step that a run goes on from: 0 if there is no checkpoint."""
        return max(self.steps, default=0)

    def __getitem__(self, step: int) -> Checkpoint:
        earlier = max((other for other in self.steps if other < step), default=None)
        return self._opened.setdefault(step, Checkpoint(self.path / str(step), earlier))

    def renamed(self) -> list[str]:
        """The names of the checkpoints here that are not a step's number, and so are not used."""
        others = [name for name in self._names if not _STEP_NAME.fullmatch(name)]
        return [name for name in others if Checkpoint(self.path / name).exists()]

    def remove_unfinished(self) -> None:
        """Removes what a kill left of a save or of a removal."""
        for name in self._names:
            number = name.partition(_UNFINISHED_SUFFIX)[0]
            if _STEP_NAME.fullmatch(number) and not _is_finished(self.path / name):
                _remove_tree(self.path / name)

    def remove_all(self) -> None:
        self.remove_unfinished()
        for step in self.steps:
            self[step].remove()


def names_in(folder: epath.Path) -> list[str]:
    """A folder's entries, or none if there is no such folder.

    `is_dir` and `glob` would not do: one is false for a bucket that refuses us, and the other reads
    the folder's own name as a pattern.
    """
    try:
        return sorted({entry.name for entry in folder.iterdir() if entry != folder})
    except (FileNotFoundError, NotADirectoryError):
        return []
    except PermissionError as error:
        raise UserError(f"cannot list {folder}: {error.strerror}") from error


def position_file(folder: epath.Path, shard: int) -> epath.Path:
    return folder / f"shard_{shard}.npz"


def for_orbax(path: epath.Path) -> epath.Path:
    """The same path, safe for Orbax, which finds a checkpoint's parts with `glob`."""
    return _LiteralPath(path)


class _LiteralPath(PosixGPath):
    def glob(self, pattern: str) -> Iterator[Any]:
        return epath.Path(glob.escape(str(self))).glob(pattern)


def storage_cause(error: BaseException) -> str:
    """The reason for a failed read or write, in a line."""
    while error.__cause__:
        error = error.__cause__
    # TensorStore's text is a page long, with the operating system's reason near its end.
    system = re.search(r": ([^:\[]*) \[os_error_code", str(error))
    return system[1] if system else str(error).partition(" [source locations")[0][:400]


def _remove_tree(path: epath.Path) -> None:
    """Removes an unfinished checkpoint, or only a link to one. A failure just wastes room."""
    try:
        if os.path.islink(path):
            path.unlink()
        else:
            path.rmtree(missing_ok=True)
    except Exception as error:  # gcsfs's have no common base.
        logger.warning("%s is not needed, and could not be removed: %s", path, error)


def _is_finished(path: epath.Path) -> bool:
    if is_in_bucket(path):
        return (path / _COMMIT_FILE).exists()
    return path.is_dir() and _UNFINISHED_SUFFIX not in path.name


def _in_groups(abstract: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """The arrays, a few at a time."""
    group, size = {}, 0
    for name, x in abstract.items():
        group[name] = x
        size += math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize
        if size >= (_CPU_GROUP_BYTES if _is_on_a_cpu(x) else _GROUP_BYTES):
            yield group
            group, size = {}, 0
    if group:
        yield group


def _on_device(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """An offloaded array is read to its devices too, since they check it."""
    return x.update(sharding=x.sharding.with_memory_kind("device"))


def _usable(restored: jax.Array, wanted: jax.ShapeDtypeStruct) -> jax.Array:
    """The array in the type and the kind of memory wanted, where a step can reuse it.

    On a CPU it only borrows the reader's memory, so there it is copied.
    """
    cast = restored.astype(wanted.dtype, copy=_is_on_a_cpu(restored))
    return jax.device_put(cast, wanted.sharding)


def _is_on_a_cpu(x: Any) -> bool:
    return all(device.platform == "cpu" for device in x.sharding.addressable_devices)


def _verify(arrays: Arrays, records: Mapping[str, Any]) -> None:
    found = array_checksums(arrays)
    if changed := [name for name in found if found[name] != records[name]["checksum"]]:
        raise ValueError(f"the checksum of {abridge(changed)} is not the one that was saved")


def _read_npz(path: epath.Path) -> bytes:
    """The file's bytes, once the checksums that every zip file holds are verified."""
    content = path.read_bytes()
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(content)) as archive:
        if archive.testzip() is None:
            return content
    raise ValueError(f"the data position {path.name} is cut short or changed")
