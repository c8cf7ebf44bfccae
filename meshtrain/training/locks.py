"""Keeps two trainers out of one folder, with a lock that needs no clean-up after a kill."""

import contextlib
import fcntl
import itertools
import threading
import time
import uuid
from collections.abc import Callable, Iterator

from etils import epath

from meshtrain.language.errors import TrainingFailed, UserError

LEASE_SECONDS = 10.0


def _in_use(path: epath.Path) -> UserError:
    return UserError(
        f"another process is writing to {path.parent}. Stop it, or choose another --model_dir."
    )


@contextlib.contextmanager
def file_lock(path: epath.Path) -> Iterator[Callable[[], None]]:
    """The kernel's lock, which ends with the process and so cannot be lost before."""
    with open(path, "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise _in_use(path) from error
        yield lambda: None


@contextlib.contextmanager
def lease(path: epath.Path) -> Iterator[Callable[[], None]]:
    """For a bucket, which has no locks: a file that its holder keeps changing.

    Gives a function that raises if another process has taken the lease over.
    """
    name, done = uuid.uuid4().hex, threading.Event()

    def read() -> str:
        return path.read_text() if path.exists() else ""

    def check() -> None:
        if not read().startswith(name):
            raise TrainingFailed(f"another process has taken {path.parent} over")

    def renew() -> None:
        for beat in itertools.count():
            with contextlib.suppress(OSError):  # The next renewal may get through.
                if done.wait(LEASE_SECONDS) or not read().startswith(name):
                    return
                path.write_text(f"{name} {beat}")

    if before := read():
        time.sleep(3 * LEASE_SECONDS)
        if read() not in (before, ""):
            raise _in_use(path)
    path.write_text(name)
    time.sleep(LEASE_SECONDS / 5)  # Of two that start together, the later write wins.
    if read() != name:
        raise _in_use(path)
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield check
    finally:
        done.set()
        renewer.join()
        if read().startswith(name):
            path.unlink()
