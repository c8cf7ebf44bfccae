"""The task is read by SkyPilot's own parser, and its command is then run as each node would."""

import json
import os
import subprocess

import pytest

from tests.launch.test_scripts import AWKWARD

RUN = "--model_dir=s3://bucket/run"
PARSE = """
import json, sky
task = sky.Task.from_yaml("task.yaml")
(resources,) = task.resources
facts = task.num_nodes, resources.accelerators, resources.use_spot, resources.job_recovery
print(json.dumps([*facts, task.workdir, task.setup, task.run]))
"""


@pytest.mark.sky
def test_skypilot_reads_the_task_and_each_node_gets_its_flags(launch, tmp_path, offline):
    (tmp_path / "mine").mkdir()
    launch.environment |= {"SECRET_A": "hush", "SKYPILOT_DISABLE_USAGE_COLLECTION": "1"}
    options = [
        "--spot",
        "--infra=k8s",
        "--files=mine",
        "--env=SECRET_A",
        "--extras=s3",
        "--sky-flag=-y",
    ]
    launch("sky", *AWKWARD, "--gin.C=🐈", RUN, options=options)
    assert launch.lines("command_lines")[0].startswith("jobs launch --secret=SECRET_A -y /")
    assert "hush" not in (tmp_path / "task.yaml").read_text()
    assert (tmp_path / "bundle/a b.whl").exists()

    def run(*command, **variables):
        return subprocess.check_output(command, cwd=tmp_path, env=launch.environment | variables)

    unreachable = {x: os.environ[x] for x in ("http_proxy", "https_proxy", "no_proxy")}
    *facts, workdir, setup, command = json.loads(
        run(os.environ["SKYPILOT_PYTHON"], "-c", PARSE, **unreachable)
    )
    assert facts[:3] == [2, {"H100": 8}, True]
    assert facts[3]["max_restarts_on_errors"] == 3
    assert workdir == str(tmp_path / "mine")
    assert "[cuda,s3]" in setup
    run("bash", "-n", "-c", setup)

    (tmp_path / "meshtrain-venv").mkdir()
    (tmp_path / "meshtrain-venv/bin").symlink_to(tmp_path)
    node = {"SKYPILOT_NUM_NODES": "2", "SKYPILOT_NODE_RANK": "1"}
    run("bash", "-c", command, **node, SKYPILOT_NODE_IPS="10.0.0.1\n10.0.0.2")
    cluster = ["--process_count=2", "--process_index=1", "--coordinator_address=10.0.0.1:8476"]
    assert launch.seen() == [[*AWKWARD, "--gin.C=🐈", RUN, *cluster]]


@pytest.mark.parametrize(
    ("flags", "message"),
    [([RUN, "--start_over"], "each recovery"), (["--model_dir=runs/a"], "Name a bucket")],
)
def test_a_job_that_would_lose_its_results_is_refused(launch, flags, message):
    assert message in launch("sky", *flags, status=2)
    assert not launch.lines("command_lines")
