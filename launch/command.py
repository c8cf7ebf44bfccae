"""The `meshtrain-launch` command, which runs the scripts beside this file."""

import argparse
import os
import pathlib
import signal
import sys

_SCRIPTS = ("local", "sky", "slurm", "ssh", "tpu")


def run() -> None:
    parser = argparse.ArgumentParser(
        "meshtrain-launch",
        usage="meshtrain-launch SCRIPT [OPTIONS] [-- MESHTRAIN_FLAGS...]",
        description="Runs meshtrain on several hosts. Each script has its own --help.",
    )
    parser.add_argument("script", choices=_SCRIPTS)
    script = pathlib.Path(__file__).with_name(f"{parser.parse_args(sys.argv[1:2]).script}.sh")
    # The scripts must find this installation, even if its environment is not activated.
    os.environ["MESHTRAIN_PYTHON"] = sys.executable
    commands = os.path.dirname(os.path.abspath(sys.argv[0]))
    os.environ["PATH"] = os.pathsep.join([commands, *os.get_exec_path()])
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and bash would inherit that.
    os.execvp("bash", ["bash", str(script), *sys.argv[2:]])
