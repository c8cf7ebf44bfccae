"""Several hosts that act as one: they agree before they start, and end together.

All of it goes through `jax.distributed`'s store of keys and values, which needs no device. With
one host, each function does the obvious thing.
"""

import atexit
import contextlib
import itertools
import json
import os
import signal
import sys
import threading
import time
import uuid
from collections.abc import Mapping
from typing import Any, NoReturn

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from meshtrain.data.store.hosts import Hosts
from meshtrain.language.errors import UserError, differences
from meshtrain.training.device_errors import LOST_HOST
from meshtrain.training.gpu_shares import share_gpus, visible_gpus
from meshtrain.training.signals import on_sigterm

_FAILURES = "meshtrain/failures/"
_GPUS = "meshtrain/gpus/"
_POLL_SECONDS = 0.5
_JOIN_SECONDS, _SILENCE_SECONDS = 1800, 120  # Hosts boot and install at their own pace.
NFS_CACHE_SECONDS = 65.0  # A client remembers for up to a minute that a folder is missing.
# A host may be slow to read its data. One that has died is found by its heartbeat, not by this.
_PATIENCE_SECONDS = 24 * 3600
_rounds = itertools.count()


def join(address: str | None, count: int | None, index: int | None, timeout: int | None) -> None:
    """Joins the other hosts, and takes this one's share of its node's GPUs.

    With no address, JAX finds the others on TPU VMs and Slurm.

    Args:
        timeout: Seconds to wait for a host that has not joined, or has gone silent.
    """
    to_join, of_silence = timeout or _JOIN_SECONDS, timeout or _SILENCE_SECONDS
    reason = f"not every host had joined {address or 'the cluster'} after {to_join} s"
    # Left to itself, XLA aborts at its own deadline, with a stack trace for a reason.
    deadline = threading.Timer(to_join, _exit, [f"{reason} (--host_timeout)", 1])
    deadline.start()
    # That service would take SIGTERM over, and swallow one that comes before the first step.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            address,
            count,
            index,
            cluster_detection_method="deactivate" if address else None,
            coordinator_bind_address=address if _is_loopback(address) else None,
            initialization_timeout=to_join + 10,
            heartbeat_timeout_seconds=of_silence,
            shutdown_timeout_seconds=of_silence,
        )
    except ValueError as error:
        raise UserError(
            f"--multihost found no cluster ({error}). Give --coordinator_address, "
            "--process_count and --process_index instead."
        ) from error
    finally:
        deadline.cancel()
    _watch_for_failures()
    on_sigterm(lambda: abandon("stopped on SIGTERM, with nothing to save", 128 + signal.SIGTERM))
    _take_gpus(int(os.environ.get("SLURM_PROCID", 0)) if index is None else index)


def _take_gpus(rank: int) -> None:
    """Tells JAX which GPUs are this process's. `gather` would start the backend too soon."""
    is_on_cpus = jax.config.values["jax_platforms"] == "cpu"
    gpus = [] if is_on_cpus or os.environ.get("JAX_LOCAL_DEVICE_IDS") else visible_gpus()
    # The rank only orders the shares. Other launchers, such as mpirun, give all the same one here.
    store, own_key = _store(), f"{_GPUS}{rank:06}-{uuid.uuid4().hex}"
    store.key_value_set(own_key, json.dumps(gpus))
    store.wait_at_barrier(_GPUS, 1000 * _PATIENCE_SECONDS)
    visible = {key: json.loads(text) for key, text in sorted(store.key_value_dir_get(_GPUS))}
    shares = dict(zip(visible, share_gpus(list(visible.values())), strict=True))
    if shares[own_key]:
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, shares[own_key])))


def is_first() -> bool:
    """Whether this is the host that writes logs and results."""
    return jax.process_index() == 0


def gather(value: Any, patience_seconds: int = _PATIENCE_SECONDS) -> list[Any]:
    """Waits for every host, and returns the JSON value that each one gave.

    None is not sent, so hosts that meet at every step with nothing to say leave nothing behind.
    """
    if jax.process_count() == 1:
        return [value]
    folder, store = f"meshtrain/{next(_rounds)}/", _store()
    if value is not None:
        store.key_value_set(f"{folder}{jax.process_index()}", json.dumps(value))
    store.wait_at_barrier("meshtrain", 1000 * patience_seconds)
    given = {int(key.rpartition("/")[2]): text for key, text in store.key_value_dir_get(folder)}
    return [json.loads(given.get(host, "null")) for host in range(jax.process_count())]


def wait() -> None:
    """Returns once every host has called it."""
    gather(None)


def for_data() -> Hosts:
    """All the hosts, as the data's code sees them."""
    return Hosts(jax.process_index(), jax.process_count(), wait)


def agree(what: str, facts: Mapping[str, Any]) -> None:
    """Refuses, on every host, if the hosts' facts differ. `what` names them in the message."""
    first, *others = gather(facts)
    for index, other in enumerate(others, 1):
        if changes := differences(first, other, ("on host 0", f"on host {index}")):
            raise UserError(f"the hosts differ in {what}:\n{changes}")


def check_shared(folder: epath.Path, what: str = "run folder", flag: str = "--model_dir") -> None:
    """Every host writes its own part of a checkpoint or an export, so all must see one folder."""
    if jax.process_count() == 1:
        return
    name = f"{uuid.uuid4().hex}.probe"
    if is_first():
        (folder / name).write_text("")
    probe, deadline = folder / gather(name)[0], time.monotonic() + NFS_CACHE_SECONDS
    while not probe.exists() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    seen = gather(probe.exists())
    if is_first():
        (folder / name).unlink()
    if not all(seen):
        raise UserError(
            f"host {seen.index(False)} does not see the {what} of host 0. Give every host "
            f"one {flag}, in a bucket or on a shared file system."
        )


def place(arrays: Mapping[str, np.ndarray], shardings: Mapping[str, Any]) -> dict[str, jax.Array]:
    """Puts on this host's devices their parts of arrays that every host has whole."""
    return {
        name: jax.make_array_from_callback(arrays[name].shape, sharding, arrays[name].__getitem__)
        for name, sharding in shardings.items()
    }


def is_about_a_lost_host(error: BaseException) -> bool:
    """Whether XLA raised this because another host has died or cannot be reached."""
    # Outside `jit`, JAX reports a failed collective as a ValueError that starts with XLA's status.
    has_status = type(error) is ValueError and str(error).partition(": ")[0].isupper()
    is_from_xla = has_status or isinstance(error, jax.errors.JaxRuntimeError)
    return is_from_xla and jax.process_count() > 1 and bool(LOST_HOST.search(str(error)))


def abandon(reason: str, status: int) -> NoReturn:
    """Ends this process and, with the same reason, those of the other hosts."""
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # The first host may be the one lost.
        _store().key_value_set(f"{_FAILURES}{uuid.uuid4().hex}", json.dumps([reason, status]))
    _exit(reason, status, linger=4 * _POLL_SECONDS)


def _watch_for_failures() -> None:
    """Starts a thread that ends this process once another host has called `abandon`."""
    store, is_over = _store(), threading.Event()

    def watch() -> None:
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            while not is_over.wait(_POLL_SECONDS):
                if failures := store.key_value_dir_get(_FAILURES):
                    reason, status = json.loads(failures[0][1])
                    _exit(reason, status, linger=4 * _POLL_SECONDS)

    watcher = threading.Thread(target=watch, name="failure-watcher", daemon=True)
    watcher.start()

    @atexit.register
    def stop() -> None:
        # A thread that comes back from XLA while Python shuts down aborts the process.
        is_over.set()
        watcher.join()


_exiting = threading.Lock()


def _exit(reason: str, status: int, linger: float = 0) -> NoReturn:
    """Prints the reason and ends the process. An ordinary exit would wait for the other hosts."""
    with _exiting:
        print(f"meshtrain: {reason}", file=sys.stderr, flush=True)
        # The first host holds the store, from which the others have yet to read the reason.
        time.sleep(linger)
        os._exit(status)


def _store() -> Any:
    return ocp.multihost.get_jax_distributed_client()


def _is_loopback(address: str | None) -> bool:
    return (address or "").startswith(("127.", "localhost:", "[::1]"))
