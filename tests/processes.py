"""Runs the command in processes of its own, as one host or as several on loopback."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time

# tensorboardX imports torch if it can, which takes as long as the rest of a host's start.
WITHOUT_TORCH = """
import runpy, sys
sys.modules["torch"] = None
import tensorboardX
del sys.modules["torch"]
runpy.run_module("meshtrain", run_name="__main__", alter_sys=True)
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Host:
    def __init__(self, arguments, **options):
        self._output = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-c", WITHOUT_TORCH, *arguments],
            stdout=self._output,
            stderr=subprocess.STDOUT,
            **options,
        )

    @property
    def output(self):
        return os.pread(self._output.fileno(), 2**24, 0).decode()

    def wait_for(self, condition, seconds=200):
        """Returns once the output has this text or this function is true, or the process ends."""
        holds = condition if callable(condition) else lambda: condition in self.output
        deadline = time.monotonic() + seconds
        while not holds() and self.process.poll() is None:
            assert time.monotonic() < deadline, self.output
            time.sleep(0.002)

    def ends_with(self, status, text="", seconds=300):
        assert self.process.wait(seconds) == status, self.output
        assert text in self.output, self.output


@contextlib.contextmanager
def hosts(count, *arguments, own=lambda index: [], started=None, **settings):
    """Starts `count` hosts, or the first `started` of them. `own` gives each one's own flags."""
    flags = [*arguments, *(f"--gin.{name}={value}" for name, value in settings.items())]
    cluster = [f"--coordinator_address=127.0.0.1:{free_port()}", f"--process_count={count}"]
    every = [
        Host([*flags, *own(i), *([*cluster, f"--process_index={i}"] if count > 1 else [])])
        for i in range(started or count)
    ]
    try:
        yield every
    finally:
        for host in every:
            host.process.kill()
            host.process.wait()


def finish(count, *arguments, **settings):
    """Runs the hosts to a good end, and returns what each wrote."""
    with hosts(count, *arguments, **settings) as every:
        for host in every:
            host.ends_with(0)
        return [host.output for host in every]
