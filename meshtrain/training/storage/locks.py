"""Keeps two trainers out of one folder, with locks that need no clean-up after a kill."""

import contextlib
import fcntl
import itertools
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator

from etils import epath

from meshtrain.language.errors import UserError
from meshtrain.paths.buckets import is_in_bucket
from meshtrain.training.failures import CannotSave

LOCK_FILE = "lock"
LEASE_SECONDS = 10.0

Check = Callable[[], None]


def folder_lock(folder: epath.Path) -> contextlib.AbstractContextManager[Check]:
    """Takes the sole right to write to a folder. Gives a function that raises if that is lost."""
    return _lease(folder / LOCK_FILE) if is_in_bucket(folder) else _kernel_lock(folder)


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
def _lease(path: epath.Path) -> Iterator[Check]:
    """For a bucket, which has no locks: a file that its holder keeps changing."""
    holder, released = uuid.uuid4().hex, threading.Event()

    def read() -> str:
        try:
            return path.read_text()
        except FileNotFoundError:
            return ""

    def is_taken_over() -> bool:
        text = read()
        return bool(text) and not text.startswith(holder)

    def check() -> None:
        if is_taken_over():
            raise CannotSave(f"another process has taken {path.parent} over.")

    def renew() -> None:
        for beat in itertools.count():
            with contextlib.suppress(Exception):  # The next renewal may get through.
                if released.wait(LEASE_SECONDS) or is_taken_over():
                    return
                path.write_text(f"{holder} {beat}")

    if before := read():
        time.sleep(3 * LEASE_SECONDS)
        if read() not in (before, ""):
            raise _in_use(path.parent)
    path.write_text(holder)
    time.sleep(LEASE_SECONDS / 5)  # Of two that start together, the later write wins.
    if read() != holder:
        raise _in_use(path.parent)
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield check
    finally:
        released.set()
        renewer.join()
        with contextlib.suppress(Exception):  # A lease that is left behind goes stale.
            if not is_taken_over():
                path.unlink()


def _in_use(folder: epath.Path) -> UserError:
    return UserError(
        f"another process is writing to {folder}. Stop it, or choose another --model_dir."
    )
