import pathlib
import shlex
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.helpers import metrics

HERE = pathlib.Path(__file__).parent
ROOT = HERE.parents[1]
RUN = "--model_dir=/shared/run"
AWKWARD = [
    "--gin.A={'a': \"it's\"}",
    "--gin.B=$(touch hacked) `id` *  \\n;&",
    "two\nlines",
    "",
    "é~",
]

scripts = pytest.mark.parametrize("script", ["local", "ssh", "slurm", "tpu"])


@scripts
def test_arguments_arrive_unharmed_and_a_failure_comes_back(launch, tmp_path, script):
    launch(script, *AWKWARD, RUN, "--fail", status=3)
    assert len(launch.seen()) == 2
    for arguments in launch.seen():
        assert arguments[arguments.index(AWKWARD[0]) :][: len(AWKWARD)] == AWKWARD
    assert not list(tmp_path.rglob("hacked"))


@scripts
def test_help_and_a_dry_run_start_nothing(launch, tmp_path, script):
    assert "Usage:" in launch(script, options=["--help"])
    dry = launch(script, "--gin.A=a b", RUN, options=["--dry-run"])
    assert any("--gin.A=a b" in word for word in shlex.split(dry))
    assert "no option --gin_file" in launch(script, options=["--gin_file=x"], status=2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a b.whl", "meshtrain", "python"]


@pytest.mark.parametrize("script", ["ssh", "tpu"])
def test_variables_arrive_and_their_values_are_written_nowhere(launch, tmp_path, script):
    secrets = {
        "SECRET_A": "hf_hush",
        "SECRET_B": "hush " + " ".join(AWKWARD) + "\n",
        "SECRET_C": "",
    }
    launch.environment |= secrets | {"SECRET_NOT_NAMED": "x"}
    options = ["--env=SECRET_A,SECRET_B", "--env=SECRET_C"]
    output = launch(script, RUN, options=options)
    assert launch.seen("secrets") == [secrets, secrets]
    output += launch(script, RUN, options=[*options, "--dry-run"])
    for mistake in ("--env=SECRET_A=hush", "--env=hf_abchush", "SECRET_A=hush", "--env"):
        output += launch(script, RUN, options=[mistake], status=2)
    assert "hush" not in output
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {path.name[:4] for path in files if b"hush" in path.read_bytes()} == {"seen"}
    assert not list(tmp_path.rglob("hacked"))


@pytest.mark.parametrize(
    ("environment", "options", "cpus"),
    [
        ({}, [], 4),
        ({"SLURM_JOB_CPUS_PER_NODE": "128(x2),96"}, [], 12),
        ({"SLURM_JOB_CPUS_PER_NODE": "2"}, [], 1),
        ({"SLURM_JOB_CPUS_PER_NODE": "96", "SRUN_CPUS_PER_TASK": "6"}, [], 6),
        ({"SLURM_JOB_CPUS_PER_NODE": "96"}, ["--cpus-per-task=5"], 5),
    ],
)
def test_slurm_tasks_share_the_cpus(launch, environment, options, cpus):
    launch.environment |= environment
    output = launch("slurm", options=["--gpus-per-node=8", "--dry-run", *options])
    assert f"--cpus-per-task={cpus}" in output.split()
    assert ("--cpus-per-gpu" in output) == (cpus == 1)


def test_fewer_slurm_tasks_ask_for_all_the_gpus_and_cpus(launch):
    def srun(tasks, status=0):
        options = ["--gpus-per-node=8", f"--tasks-per-node={tasks}", "--dry-run"]
        return launch("slurm", options=options, status=status)

    assert "--ntasks-per-node=2 --gpus-per-node=8 --cpus-per-task=16" in srun(2)
    launch.environment["SLURM_JOB_CPUS_PER_NODE"] = "96"
    assert "--ntasks-per-node=1 --gpus-per-node=8 --cpus-per-task=96" in srun(1)
    assert "divides the 8 GPUs" in srun(3, status=2)


def test_gpus_per_task_in_a_batch_script_does_not_reach_srun(launch):
    launch.environment |= {"SLURM_GPUS_PER_TASK": "1", "SLURM_TRES_PER_TASK": "gres/gpu=1"}
    assert "bound" not in launch("slurm", RUN)


def test_shellcheck():
    files = [*ROOT.glob("launch/*.sh"), *(HERE / "stand_ins").iterdir()]
    program = pathlib.Path(sys.executable).with_name("shellcheck")
    result = subprocess.run([program, "-x", *files], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.slow
@scripts
def test_two_real_hosts_train(launch, tmp_path, script):
    threads = "import atexit, threading\natexit.register(lambda: print(threading.enumerate()))"
    launch.set_program(f"{threads}\nfrom meshtrain.cli.main import run\nrun()")
    flags = ["--gin_file=configs/toy.gin", f"--model_dir={tmp_path}/my run", "--gin.TRAIN_STEPS=3"]
    output = launch(script, *flags)
    assert "MainThread" in output
    assert "failure-watcher" not in output  # Left running, it could abort the exit.
    assert "on 2 hosts" in (tmp_path / "my run" / "log.txt").read_text()
    assert [row["step"] for row in metrics(tmp_path / "my run")] == [3]


@pytest.mark.slow
def test_an_installed_wheel_launches_itself_with_no_checkout(launch, tmp_path):
    def run(*command, **options):
        subprocess.run(command, check=True, cwd=tmp_path, **options)

    def contents(folder):
        with zipfile.ZipFile(*folder.glob("*.whl")) as wheel:
            return {name: wheel.read(name) for name in wheel.namelist() if "RECORD" not in name}

    source = tmp_path / "source"
    for name in ("gin", "launch", "meshtrain", "tasks"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip, offline = [sys.executable, "-m", "pip", "--quiet"], ["--no-deps", "--no-index"]
    run(*pip, "wheel", *offline, "--no-build-isolation", "--wheel-dir=dist", source)
    shutil.rmtree(source)
    launch.environment.pop("PYTHONPATH", None)
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    wheels = tmp_path.glob("dist/*")
    run(*pip, "--python=venv", "install", *offline, *wheels, env=launch.environment)

    for action in ("create", "install"):
        pod = ["--name=pod", "--zone=z", "--type=v5e-16"]
        run("venv/bin/meshtrain-launch", "tpu", action, *pod, env=launch.environment)
    assert contents(tmp_path / "homes/pod.1/meshtrain-job/bundle") == contents(tmp_path / "dist")
