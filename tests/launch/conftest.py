import json
import os
import pathlib
import subprocess
import sys
import time

import pytest

from tests.processes import free_port

HERE = pathlib.Path(__file__).parent
POD = ["--name=pod", "--zone=z", "--type=v5p-16", "--spot", "--wheel=a b.whl", "--poll=0"]
# Records how it was called, and then acts on flags of its own.
ECHO = """
import json, os, pathlib, sys, time
pod = pathlib.Path(os.environ["POD"])
secrets = {name: value for name, value in os.environ.items() if name.startswith("SECRET_")}
call = {"flags": sys.argv[1:], "secrets": secrets, "files": os.listdir()}
(pod / f"writing_{os.getpid()}").write_text(json.dumps(call))
(pod / f"writing_{os.getpid()}").rename(pod / f"seen_{os.getpid()}")
print("a line of the log", flush=True)
deadline = time.time() + 60
while "--wait" in sys.argv and not (pod / "go").exists() and time.time() < deadline:
    time.sleep(0.02)
if "--start_over" in sys.argv:
    (pod / "newest").write_text("2")
    (pod / "preempt").touch()
    sys.exit(1)
if "--save_thrice" in sys.argv and os.environ["SLURM_PROCID"] == "0":
    (pod / "step").write_text(str(min(len(list(pod.glob("seen_*"))) + 1, 6) // 2))
sys.exit(3 if "--fail" in sys.argv else 0)
"""
# A worker's Python, for `run_folder.py`.
WORKERS_PYTHON = """#!/bin/sh
if [ "$3" = step ]; then cat "$POD/step" 2>/dev/null || echo 0; else cat "$5" >>"$POD/kept"; fi
"""


class Launcher:
    """Runs the scripts among the stand-ins, whose state is in `folder`."""

    def __init__(self, folder):
        self.folder, self.port, self.started = folder, free_port(), []
        self.set_program(ECHO)
        (folder / "a b.whl").touch()
        (folder / "python").write_text(WORKERS_PYTHON)
        (folder / "python").chmod(0o755)
        path = os.pathsep.join([str(folder), str(HERE / "stand_ins"), os.environ["PATH"]])
        ours = {"PATH": path, "POD": folder, "HOME": folder, "PORT": self.port}
        ours |= {"XDG_STATE_HOME": folder / "state", "MESHTRAIN_PYTHON": "python3"}
        ours["REAL_PYTHON"] = sys.executable
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("SLURM", "SRUN"))}
        self.environment = inherited | {name: str(value) for name, value in ours.items()}

    def set_program(self, code):
        """Makes this Python code the `meshtrain` command."""
        (self.folder / "meshtrain").write_text(f"#!{sys.executable}\n{code}")
        (self.folder / "meshtrain").chmod(0o755)

    def start(self, script, *flags, options=(), action="persist"):
        defaults = {
            "local": [f"--port={self.port}"],
            "ssh": ["--hosts=me@127.0.0.1,other", f"--port={self.port}"],
            "slurm": ["--nodes=2", "--gpus-per-node=1"],
            "sky": ["--name=job", "--gpus=H100:8", "--nodes=2", "--wheel=a b.whl"],
            "tpu": [action, *POD],
        }
        program = HERE.parents[1] / "launch" / f"{script}.sh"
        process = subprocess.Popen(
            [program, *defaults[script], *options, "--", *flags],
            cwd=self.folder,
            env=self.environment,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self.started.append(process)
        return process

    def finish(self, process, status=0):
        """Returns what the script wrote."""
        output, _ = process.communicate(timeout=200)
        assert process.returncode == status, output
        return output

    def __call__(self, *arguments, status=0, **options):
        return self.finish(self.start(*arguments, **options), status)

    def seen(self, part="flags"):
        return [json.loads(path.read_text())[part] for path in self.folder.glob("seen_*")]

    def lines(self, name):
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []

    def wait_for(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)


@pytest.fixture
def launch(tmp_path):
    launcher = Launcher(tmp_path)
    yield launcher
    (tmp_path / "go").touch()
    for process in launcher.started:
        process.kill()
        process.wait()
