"""Real processes, joined over loopback."""

import json
import pathlib
import resource
import shutil
import signal

import pytest
from etils import epath
from numpy.testing import assert_allclose

from meshtrain.training.storage.checkpoints import Checkpoints
from tests.helpers import (
    TINY,
    assert_same_run,
    losses,
    metrics,
    saved_steps,
    sentences,
    write_lines,
)
from tests.kills import kill_repeatedly
from tests.processes import finish, hosts

pytestmark = pytest.mark.slow

TOY = "--gin_file=configs/toy.gin"
MIXTURE = """
import seqio
from meshtrain.data.seqio.tasks import example_task

for name in ("first", "second"):
    texts = [{"text": line} for line in open(f"{name}.txt")]
    seqio.TaskRegistry.add_provider(name, example_task(name, {"train": texts.copy}))
seqio.MixtureRegistry.add("first_and_second", [("first", 3), ("second", 1)])
"""
SLOW_TO_SHOW = """
import functools, time, jax
from etils.epath import gpath

first_look = functools.cache(time.monotonic)

def exists(path, real=gpath._GPath.exists):
    is_probe = jax.process_index() and path.suffix == ".probe"
    return real(path) and not (is_probe and time.monotonic() < first_look() + 2)

gpath._GPath.exists = exists
"""
FAILING = """
import jax, meshtrain as mt
from meshtrain.data.rows.synthetic import RandomRows

def read(self, numbers, real=RandomRows.read):
    if jax.process_index() == 1 and numbers[0] // self.batch_size == 7:
        raise mt.UserError("the disk is gone")
    return real(self, numbers)

RandomRows.read = read
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_lines(
        "impatient.py", ["from meshtrain.training import hosts", "hosts.NFS_CACHE_SECONDS = 1"]
    )


def test_a_run_resumes_exactly_and_on_other_hosts(cli):
    pathlib.Path("mixed.py").write_text(MIXTURE)
    write_lines("first.txt", sentences(60))
    write_lines("second.txt", sentences(30, seed=1))
    start = ["--gin_file=configs/lm.gin", "--module_import=mixed"]
    settings = TINY | {
        "MIXTURE_OR_TASK_NAME": "first_and_second",
        "EVAL_FILE": write_lines("five.txt", sentences(5, seed=2)),
        "VOCAB_SIZE": 64,
        "TASK_FEATURE_LENGTHS": {"targets": 32},
        "STORAGE_LAYOUT": "d_model:batch",
        "DROPOUT_RATE": 0.1,
        "WARMUP_STEPS": 0,
        "LOG_PERIOD": 1,
        "DATA_SHARDS": 4,
    }
    finish(2, *start, "--model_dir=unbroken", **settings, TRAIN_STEPS=12)
    first, second = finish(2, *start, "--model_dir=two", **settings, TRAIN_STEPS=5)
    assert "step 5/5" in first
    assert "step" not in second
    for copy in ("one", "four"):
        shutil.copytree("two", copy)
    finish(2, "--model_dir=two", TRAIN_STEPS=12)
    assert_same_run("two", "unbroken", 12)
    finish(4, "--model_dir=four", TRAIN_STEPS=12)
    cli("--model_dir=one", TRAIN_STEPS=12)
    for copy in ("one", "four"):
        assert_allclose(losses(copy), losses("unbroken"), rtol=0, atol=1e-4)

    on_two, on_one = (metrics(run, "eval")[-1] for run in ("two", "one"))
    assert on_two["examples"] == 5
    assert on_two["loss"] == pytest.approx(on_one["loss"], rel=1e-4)
    output, _ = finish(2, "--model_dir=two", "--mode=eval", MAX_EVAL_EXAMPLES=1)
    (expected,) = cli("--model_dir=two", "--mode=eval", MAX_EVAL_EXAMPLES=1).rows
    assert expected["examples"] == 1
    (found,) = (json.loads(line) for line in output.splitlines() if line.startswith("{"))
    assert (found["examples"], found["loss"]) == (1, pytest.approx(expected["loss"], rel=1e-5))
    predict = ["--model_dir=two", "--mode=predict", "--input_file=five.txt"]
    finish(2, *predict, "--output_file=out.jsonl")
    assert pathlib.Path("out.jsonl").read_text() == cli(*predict).out


def test_check_runs_on_two_hosts():
    assert "gradients agree" in finish(2, TOY, "--mode=check", MESH_SHAPE="model:2")[0]


def test_two_hosts_solve_one_layout():
    assert "solved" in finish(2, TOY, MESH_SHAPE="auto", TRAIN_STEPS=2)[0]


@pytest.mark.parametrize("count", [1, 2])
def test_sigterm_on_any_host_saves_on_all(cli, count):
    with hosts(count, TOY, TRAIN_STEPS=10**7, CHECKPOINT_PERIOD=0, EVAL_PERIOD=0) as every:
        every[0].wait_for("examples/s")
        every[-1].process.send_signal(signal.SIGTERM)
        for host in every:
            host.ends_with(143, "on SIGTERM")
    (step,) = (int(path.name) for path in pathlib.Path("runs/toy/checkpoints").iterdir())
    assert f"Resuming from step {step}" in cli(TOY, TRAIN_STEPS=step + 1).err


@pytest.mark.parametrize("moment", ["Resuming from", "run folder"])
def test_sigterm_on_one_host_as_a_run_resumes_ends_both(cli, moment):
    cli(TOY, TRAIN_STEPS=200)
    with hosts(2, TOY, TRAIN_STEPS=10**7) as every:
        every[0].wait_for(moment)
        every[1].process.send_signal(signal.SIGTERM)
        for host in every:
            host.ends_with(143, "on SIGTERM", seconds=60)
    # The hosts take two seconds to end, and may have begun a later checkpoint by then.
    assert Checkpoints(epath.Path("runs/toy/checkpoints")).steps[0] == 200


def test_data_that_fails_on_one_host_is_saved_by_both(cli):
    pathlib.Path("failing.py").write_text(FAILING)
    settings = {"TRAIN_STEPS": 12, "LOG_PERIOD": 1}
    with hosts(2, TOY, "--module_import=failing", **settings) as every:
        for host in every:
            host.ends_with(2, "on host 1: the disk is gone")
    assert saved_steps("runs/toy") == [7]
    cli(TOY, **settings)
    cli(TOY, "--model_dir=unbroken", **settings)
    assert_allclose(losses("runs/toy"), losses("unbroken"), rtol=1e-5)


@pytest.mark.parametrize(
    ("victim", "how"), [(1, signal.SIGKILL), (0, signal.SIGKILL), (1, signal.SIGSTOP)]
)
def test_a_dead_or_frozen_host_ends_the_other(victim, how):
    with hosts(2, TOY, "--host_timeout=15", TRAIN_STEPS=10**7) as every:
        every[0].wait_for("examples/s")
        every[victim].process.send_signal(how)
        survivor = every[1 - victim]
        assert survivor.process.wait(45) != 0
        assert any(word in survivor.output for word in ("has died", "heartbeat", "leader"))


def test_a_folder_that_nfs_is_slow_to_show_counts_as_shared():
    pathlib.Path("nfs.py").write_text(SLOW_TO_SHOW)
    finish(2, TOY, "--module_import=nfs", TRAIN_STEPS=1)


def test_a_missing_host_is_not_waited_for():
    with hosts(2, TOY, "--host_timeout=3", started=1) as (host,):
        host.ends_with(1, "not every host had joined")


@pytest.mark.parametrize(
    ("own", "reason"),
    [
        (lambda i: [f"--gin.RANDOM_SEED={i}"], "RANDOM_SEED: 0 on host 0, 1 on host 1"),
        (lambda i: ["--gin.DEBUG_NANS=True"] * i, "DEBUG_NANS: False on host 0, True on host 1"),
        (
            lambda i: [f"--model_dir=disk_{i}", "--module_import=impatient"],
            "host 1 does not see the run folder",
        ),
        (lambda i: ["--gin_file=absent.gin"] * i, "on host 1: there is no gin file absent.gin"),
    ],
    ids=["settings", "unsaved settings", "folder", "one fails"],
)
def test_hosts_that_disagree_all_end_with_the_reason(own, reason):
    with hosts(2, TOY, own=own) as every:
        for host in every:
            host.ends_with(2, reason)


def test_kills_at_random_moments_change_nothing(tmp_path):
    _, resumed_from = kill_repeatedly(tmp_path, kills=4)
    assert len(resumed_from) > 1
    assert_same_run(tmp_path / "killed", tmp_path / "unbroken", resumed_from[-1] + 12)


def test_a_save_with_no_room_loses_no_earlier_checkpoint(cli):
    cli(TOY, HIDDEN_SIZE=256, TRAIN_STEPS=2, KEEP_CHECKPOINTS=1, KEEP_CHECKPOINT_EVERY_HOURS=None)
    with hosts(1, "--model_dir=runs/toy", TRAIN_STEPS=4) as (host,):
        resource.prlimit(host.process.pid, resource.RLIMIT_FSIZE, (100_000, 100_000))
        host.ends_with(1, "cannot save step 4: File too large")
        assert "Traceback" not in host.output
    assert "Resuming from step 2" in cli("--model_dir=runs/toy").err
