"""Keeps two trainers out of one folder, with locks that need no clean-up after a kill."""

import contextlib
import errno
import fcntl
import itertools
import os
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterator

import fsspec
from etils import epath

from meshtrain.language.errors import UserError
from meshtrain.paths.buckets import is_in_bucket
from meshtrain.training.failures import CannotSave
from meshtrain.training.storage.checkpoints import names_in

LOCK_FILE = "lock"
LEASE_SECONDS = 10.0

_LEASE_NAME = re.compile(r"lease-(\d+)")
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # As on some Lustre and NFS mounts.

Check = Callable[[], None]


@contextlib.contextmanager
def folder_lock(folder: epath.Path) -> Iterator[Check]:
    """Takes the sole right to write to a folder. Gives a function that raises if that is lost."""
    with contextlib.ExitStack() as stack:
        try:
            check = stack.enter_context((_lease if is_in_bucket(folder) else _kernel_lock)(folder))
        except OSError as error:
            if error.errno not in _NO_FLOCK:
                raise
            check = stack.enter_context(_lease(folder))
        yield check


@contextlib.contextmanager
def _kernel_lock(folder: epath.Path) -> Iterator[Check]:
    """Locks the folder itself and a file in it. Both locks end with the process.

    The folder's lock holds whatever is moved or deleted inside. The file's is the one that other
    machines see, on a network file system.
    """
    with contextlib.ExitStack() as stack:
        for path, flags in ((folder, os.O_RDONLY), (folder / LOCK_FILE, os.O_RDWR | os.O_CREAT)):
            descriptor = os.open(path, flags, 0o666)
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise _in_use(folder) from error
        stack.callback((folder / LOCK_FILE).unlink, missing_ok=True)
        yield lambda: None


@contextlib.contextmanager
def _lease(folder: epath.Path) -> Iterator[Check]:
    """Where there are no locks: numbered files, of which the highest is the lease.

    Its holder keeps changing it. Once that has stopped, another may create the next number.
    Creating a file is atomic, so of several that try, just one takes over.
    """
    holder, released = uuid.uuid4().hex, threading.Event()

    def latest() -> tuple[int, str]:
        found = filter(None, map(_LEASE_NAME.fullmatch, names_in(folder)))
        number = max((int(match[1]) for match in found), default=0)
        try:
            # One request, since an open file in a bucket fails if a renewal replaces it.
            system, name = fsspec.url_to_fs(str(folder / f"lease-{number}"))
            return number, system.cat_file(name).decode() if number else ""
        except FileNotFoundError:
            return 0, ""

    def check() -> None:
        if latest()[0] > number:
            raise CannotSave(f"another process has taken {folder} over.")

    def renew() -> None:
        for beat in itertools.count():
            if released.wait(LEASE_SECONDS):
                return
            with contextlib.suppress(Exception):  # The next renewal may get through.
                path.write_text(f"{holder} {beat}")

    if (before := latest())[0]:
        time.sleep(3 * LEASE_SECONDS)
        if (after := latest())[0] and after != before:
            raise _in_use(folder)
        before = after
    number = before[0] + 1
    path = folder / f"lease-{number}"
    system, name = fsspec.url_to_fs(str(path))
    # The file may be ours even so, from a request that was repeated.
    with contextlib.suppress(FileExistsError), system.open(name, "xb") as file:
        file.write(holder.encode())
    if latest() != (number, holder):
        raise _in_use(folder)
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield check
    finally:
        released.set()
        renewer.join()
        with contextlib.suppress(Exception):  # A lease that is left behind goes stale.
            check()
            for earlier in range(1, number + 1):
                (folder / f"lease-{earlier}").unlink(missing_ok=True)


def _in_use(folder: epath.Path) -> UserError:
    return UserError(
        f"another process is writing to {folder}. Stop it, or choose another --model_dir."
    )
