import json
import os
import pathlib
import shlex
import subprocess
import sys

import pytest

from tests.helpers import metrics
from tests.processes import free_port

HERE = pathlib.Path(__file__).parent
LAUNCH = HERE.parents[1] / "launch"
POD = ["--name=pod", "--zone=z", "--type=v5p-16", "--spot", "--wheel=a b.whl", "--poll=0"]
AWKWARD = [
    "--gin.A={'a': \"it's\"}",
    "--gin.B=$(touch hacked) `id` *  \\n;&",
    "two\nlines",
    "",
    "é~",
]
ECHO = """
import json, os, pathlib, sys
pathlib.Path(os.environ["POD"], f"seen_{os.getpid()}").write_text(json.dumps(sys.argv[1:]))
if "--start_over" in sys.argv:
    pathlib.Path(os.environ["POD"], "preempt").touch()
    sys.exit(255)
sys.exit(3 if "--fail" in sys.argv else 0)
"""


@pytest.fixture
def launch(tmp_path):
    """Runs a script among the stand-ins. `program` is the Python code of `meshtrain`."""

    def run(script, *arguments, program=ECHO, options=None):
        port, stand_in = free_port(), tmp_path / "meshtrain"
        stand_in.write_text(f"#!{sys.executable}\n{program}")
        stand_in.chmod(0o755)
        (tmp_path / "a b.whl").touch()
        defaults = {
            "local": [f"--port={port}"],
            "ssh": ["--hosts=me@127.0.0.1,other", f"--port={port}"],
            "slurm": ["--nodes=2", "--gpus-per-node=1"],
            "tpu": ["persist", *POD],
        }
        path = os.pathsep.join([str(tmp_path), str(HERE / "stand_ins"), os.environ["PATH"]])
        environment = {"PATH": path, "POD": str(tmp_path), "HOME": str(tmp_path), "PORT": str(port)}
        command = [LAUNCH / f"{script}.sh", *defaults[script], *(options or []), "--", *arguments]
        return subprocess.run(
            command,
            cwd=tmp_path,
            env=os.environ | environment,
            text=True,
            capture_output=True,
            timeout=200,
        )

    return run


def seen(folder):
    return [json.loads(path.read_text()) for path in folder.glob("seen_*")]


scripts = pytest.mark.parametrize("script", ["local", "ssh", "slurm", "tpu"])


@scripts
def test_arguments_arrive_unharmed_and_a_failure_comes_back(launch, tmp_path, script):
    assert launch(script, *AWKWARD, "--fail").returncode == 3
    assert len(seen(tmp_path)) == 2
    for arguments in seen(tmp_path):
        assert arguments[arguments.index(AWKWARD[0]) :][: len(AWKWARD)] == AWKWARD
    assert not list(tmp_path.rglob("hacked"))


@scripts
def test_help_and_a_dry_run_start_nothing(launch, tmp_path, script):
    assert "Usage:" in launch(script, options=["--help"]).stdout
    dry = launch(script, "--gin.A=a b", options=["--dry-run"])
    assert dry.returncode == 0
    assert any("--gin.A=a b" in word for word in shlex.split(dry.stdout))
    assert "no option --gin_file" in launch(script, options=["--gin_file=x"]).stderr
    assert not seen(tmp_path)
    assert not (tmp_path / "calls").exists()


def test_a_preempted_pod_is_made_again_and_the_run_is_not_started_over(launch, tmp_path):
    assert launch("tpu", "--start_over", "--gin.A=1").returncode == 0
    calls = (tmp_path / "calls").read_text().split()
    assert [word for word in calls if word in ("create", "delete")] == [
        "create",
        "delete",
        "create",
    ]
    assert seen(tmp_path).count(["--multihost", "--gin.A=1"]) == 2


def test_shellcheck():
    files = [*LAUNCH.glob("*.sh"), *(HERE / "stand_ins").iterdir()]
    program = pathlib.Path(sys.executable).with_name("shellcheck")
    result = subprocess.run(
        [program, "-x", *files], cwd=LAUNCH.parent, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout


@pytest.mark.slow
@scripts
def test_two_real_hosts_train(launch, tmp_path, script):
    flags = ["--gin_file=configs/toy.gin", f"--model_dir={tmp_path}/my run", "--gin.TRAIN_STEPS=3"]
    result = launch(script, *flags, program="from meshtrain.cli.main import run\nrun()")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "on 2 hosts" in (tmp_path / "my run" / "log.txt").read_text()
    assert [row["step"] for row in metrics(tmp_path / "my run")] == [3]
