import os
import pathlib
import runpy
import signal
import sys

import pytest

from meshtrain.language.errors import UserError
from tests.helpers import sentences, write_lines

RUN, IN_A_BUCKET = "--model_dir=/shared/run", "--model_dir=gs://bucket/run"
BILLED = "still billed for as long as it exists. To delete it: " + (
    "gcloud compute tpus queued-resources delete pod --zone=z --force --quiet"
)
CHECK_FLAGS = pathlib.Path(__file__).parents[2] / "launch" / "check_flags.py"


def start_waiting_job(launch, *flags):
    script = launch.start("tpu", RUN, "--wait", *flags)
    launch.wait_for(lambda: len(launch.seen()) == 2)
    launch.wait_for(lambda: any(line.count(".sh follow") for line in launch.lines("command_lines")))
    return script


def test_after_a_preemption_the_run_resumes_with_the_same_versions(launch, tmp_path):
    assert BILLED in launch("tpu", "--start_over", RUN)
    assert launch.lines("rentals") == ["create", "delete", "create"]
    assert launch.seen().count(["--multihost", RUN]) == 2
    launch("tpu", action="install")
    assert (launch.lines("newest"), launch.lines("installed")) == (["2"], ["1"] * 6)
    (tmp_path / "state/meshtrain/z/pod/versions.txt").unlink()
    launch("tpu", action="install")
    assert launch.lines("installed")[6:] == ["2", "2"]


def test_a_preemption_before_the_first_start_keeps_start_over(launch, tmp_path):
    (tmp_path / "preempt_in_install").touch()
    launch("tpu", "--start_over", RUN)
    assert launch.lines("rentals").count("create") == 3
    assert launch.seen().count(["--multihost", "--start_over", RUN]) == 2


def test_dropped_connections_start_no_second_job_and_do_not_end_persist(launch, tmp_path):
    # gcloud hides the first few by running the command again. At ten in a row it gives up.
    drops = ["install after", "start after", "follow during", *["follow before"] * 9]
    (tmp_path / "drop").write_text("".join(f"{drop}\n" for drop in drops))
    script = start_waiting_job(launch)
    launch.wait_for(lambda: not launch.lines("drop"))
    (tmp_path / "offline").write_text("\n" * 4)
    (tmp_path / "go").touch()
    assert "trying again" in launch.finish(script)
    assert (len(launch.seen()), launch.lines("rentals")) == (2, ["create"])
    assert not launch.lines("offline")


def test_a_start_that_is_repeated_after_the_job_has_ended_gives_its_status(launch, tmp_path):
    (tmp_path / "drop").write_text("start after\n" * 12)
    output = launch("tpu", RUN, "--fail", status=3)
    assert "a line of the log" in output
    assert BILLED in output
    assert len(launch.seen()) == 2


def test_a_live_job_is_attached_to_and_left_alone(launch, tmp_path):
    first = start_waiting_job(launch)
    first.terminate()
    assert "a job is running" in launch("tpu", action="install", status=2)
    output = launch("tpu", RUN, "--gin.A=1", status=2)
    assert "with other flags" in output
    assert BILLED in output
    others = [launch.start("tpu", RUN, "--wait"), launch.start("tpu", action="run")]
    for script in others:
        assert any("attaching" in line for line in script.stdout)
    (tmp_path / "go").touch()
    for script in others:
        launch.finish(script)
    assert BILLED in launch.finish(first, -signal.SIGTERM)
    assert len(launch.seen()) == len(launch.lines("installed")) == 2


def test_the_same_command_does_not_erase_a_job_that_was_preempted_unwatched(launch, tmp_path):
    script = start_waiting_job(launch, "--start_over")
    os.kill(script.pid, signal.SIGKILL)
    (tmp_path / "go").touch()
    launch.finish(script, -signal.SIGKILL)
    assert "so it resumes" in launch("tpu", RUN, "--wait", "--start_over")
    assert launch.seen().count(["--multihost", RUN, "--wait"]) == 2


def test_stop_ends_persist(launch):
    script = start_waiting_job(launch)
    launch("tpu", action="stop")
    assert BILLED in launch.finish(script, 143)
    assert len(launch.seen()) == 2
    assert launch("tpu", action="logs").count("a line of the log") == 2


def test_persist_gives_up_on_what_would_fail_again(launch, tmp_path):
    (tmp_path / "no_quota").touch()
    assert "billed" not in launch("tpu", RUN, status=2)
    (tmp_path / "no_quota").rename(tmp_path / "broken_index")
    output = launch("tpu", RUN, status=2)
    assert "cannot install" in output
    assert launch.lines("rentals") == ["create", "delete"]
    assert BILLED in launch("tpu", RUN, options=["--keep"], status=2)
    assert "use install" in launch("tpu", RUN, action="run", status=2)


def test_persist_restarts_while_checkpoints_advance_and_then_lets_go(launch):
    output = launch("tpu", IN_A_BUCKET, "--save_thrice", "--fail", status=3)
    assert len(launch.seen()) == 2 * 4
    assert launch.lines("kept") == ["a line of the log"] * 2
    assert launch.lines("rentals") == ["create", "delete"]
    assert "billed" not in output
    assert "does not exist" in launch("tpu", action="delete")


@pytest.mark.parametrize("how", ["--keep", "create"])
def test_persist_keeps_a_pod_when_told_to_or_when_it_did_not_rent_it(launch, how):
    if how == "create":
        launch("tpu", action="create")
    assert BILLED in launch("tpu", IN_A_BUCKET, options=[how] * (how == "--keep"))
    assert launch.lines("rentals") == ["create"]


def test_a_pod_that_never_answers_is_released(launch, tmp_path):
    (tmp_path / "firewall").touch()
    assert "have not answered" in launch("tpu", RUN, status=2)
    assert launch.lines("rentals") == ["create", "delete"]


@pytest.mark.parametrize(
    ("agent", "key", "advice"),
    [
        ("SHA256:other", None, "ssh-keygen"),
        ("SHA256:other", "SHA256:g", "ssh-add"),
        ("", "SHA256:g\nword", "passphrase"),
    ],
)
def test_gclouds_key_is_checked_before_anything_is_rented(launch, tmp_path, agent, key, advice):
    (tmp_path / ".ssh").mkdir()
    (tmp_path / "agent").write_text(agent)
    if key:
        (tmp_path / ".ssh/google_compute_engine").write_text(key)
    assert advice in launch("tpu", RUN, status=2)
    assert not launch.lines("rentals")
    (tmp_path / ".ssh/google_compute_engine").write_text("SHA256:g\nword")
    (tmp_path / "agent").write_text("SHA256:other\nSHA256:g\n")
    launch("tpu", RUN)


def test_flags_reach_gcloud_and_packages_reach_the_workers(launch, tmp_path):
    write_lines(tmp_path / "mine.txt", ["./my_package"])
    options = [
        "--create-flag=--reserved",
        "--create-flag=--network=a b",
        "--ssh-flag=--internal-ip",
    ]
    launch("tpu", RUN, options=[*options, "--extras=wandb", "--requirements=mine.txt"])
    calls = (tmp_path / "command_lines").read_text().split("compute tpus ")
    assert any("create" in x and x.endswith("--reserved --network=a b\n") for x in calls)
    assert all("--internal-ip" in x for x in calls if x.startswith("tpu-vm"))
    assert "meshtrain[tpu,wandb]" in launch.lines("packages")[0]
    assert launch.lines("packages")[1] == "./my_package"


def test_the_workers_helper_finds_the_step_and_keeps_a_log(cli, capfd, monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["", *arguments])
        runpy.run_path(CHECK_FLAGS.with_name("run_folder.py"), run_name="__main__")

    cli("--gin_file=configs/toy.gin", "--model_dir=run", TRAIN_STEPS=2)
    run("step", "run")
    assert capfd.readouterr().out == "2\n"
    run("keep", "run", write_lines("log", ["It failed."]))
    assert [x.read_text() for x in pathlib.Path("run/worker-logs").iterdir()] == ["It failed.\n"]


def test_every_slice_gets_the_files_and_the_job(launch, tmp_path):
    (tmp_path / "my files").mkdir()
    (tmp_path / "my files" / "my.gin").touch()
    launch("tpu", RUN, options=["--slices=3", "--files=my files"])
    assert launch.lines("nodes") == ["pod-0", "pod-1", "pod-2"]
    assert launch.seen("files") == [["my.gin"]] * 6
    assert launch("tpu", action="logs").count("a line of the log") == 6


@pytest.mark.parametrize(
    ("given", "nodes", "accelerator", "runtime"),
    [
        ("v5e-256", "id=pod", "v5litepod-256", "v2-alpha-tpuv5-lite"),
        ("v5litepod-16", "id=pod", "v5litepod-16", "v2-alpha-tpuv5-lite"),
        ("v6e-1024", "count=4 --node-prefix=pod", "v6e-256", "v2-alpha-tpuv6e"),
        ("v5p-1024", "id=pod", "v5p-1024", "v2-alpha-tpuv5"),
        ("v4-32", "id=pod", "v4-32", "tpu-ubuntu2204-base"),
    ],
)
def test_types(launch, given, nodes, accelerator, runtime):
    output = launch("tpu", action="create", options=[f"--type={given}", "--dry-run"])
    request = f"--node-{nodes} --spot --accelerator-type={accelerator} --runtime-version={runtime}"
    assert output.endswith(f"{request}\n")


@pytest.mark.parametrize(
    ("options", "flags", "message"),
    [
        (["--type=v5-16"], [RUN], "is not a v4"),
        (["--type=v5e"], [RUN], "a chip and a count"),
        (["--type=v5e-48"], [RUN], "there is no v5e-48"),
        (["--type=v5p-4"], [RUN], "counts cores"),
        (["--slices=0"], [RUN], "--slices takes"),
        (["--files=nowhere"], [RUN], "not a folder"),
        (["--wheel=nowhere.whl"], [RUN], "not a .whl"),
        ([], ["--gin_file=my.gin"], "--model_dir is missing"),
        ([], ["--model_dir", "runs/a"], "install deletes"),
        ([], ["--gin.MODEL_DIR='~/meshtrain-job/files/a'"], "install deletes"),
        ([], [RUN, "--output_file=out.jsonl"], "--output_file is out.jsonl"),
    ],
)
def test_mistakes_are_found_before_anything_is_rented(launch, options, flags, message):
    assert message in launch("tpu", *flags, options=options, status=2)
    assert not launch.lines("rentals")


def test_gin_files_and_flags_are_checked_as_the_pod_would(tmp_path, monkeypatch):
    def check(*flags):
        return runpy.run_path(CHECK_FLAGS)["check"]("v5litepod-16", ["--gin_file=my.gin", *flags])[
            0
        ]

    (tmp_path / "files").mkdir()
    monkeypatch.chdir(tmp_path / "files")
    for name in ("my.gin", "../outside.gin"):
        pathlib.Path(name).write_text("include 'configs/toy.gin'\n")
    assert check("--start_over", "--gin.PROFILE_STEPS=[1,2]", "--gin.DEBUG_NANS=True") == "runs/my"
    assert check("--mode=eval", "--gin.CHECKPOINT_STEP=all", "--model_dir=/a") == "/a"
    for flag, message in {
        "--gin.BATCH_SIZE=24": "multiples of 16",
        "--gin.MESH_SHAPE=batch:4,model:2": "16",
        "--gin.TRAIN_STEP=1": "TRAIN_STEPS",
        "--gin.HARDWARE=v5e-16": "would do nothing",
        "--gin.TRAIN_FILE=data.npz": "in --files",
        "--gin_file=../outside.gin": "not in --files",
        "--gin.WANDB_PROJECT=mine": "--env=WANDB_API_KEY",
        "--mode=place": "one host only",
    }.items():
        with pytest.raises(UserError, match=message):
            check(flag)
    assert os.listdir() == ["my.gin"]


def test_a_prepared_folder_passes_the_check(cli):
    write_lines("train.txt", sentences(50))
    config = "--gin_file=configs/lm.gin"
    cli(config, "--mode=prepare", "--output_dir=tokens", TRAIN_FILE="train.txt", VOCAB_SIZE=64)
    check = runpy.run_path(CHECK_FLAGS)["check"]
    assert check("v5litepod-16", [config, "--gin.TRAIN_FILE=tokens"]) == ("runs/lm", "")
    flags = [config, "--gin.WANDB_PROJECT=mine", "--model_dir=s3://bucket/run"]
    assert check("", flags, ["WANDB_API_KEY"]).extras == "wandb,s3"


@pytest.mark.slow
def test_the_script_checks_in_the_files_folder_for_all_the_slices(launch, tmp_path):
    launch.environment["MESHTRAIN_PYTHON"] = sys.executable
    (tmp_path / "mine").mkdir()
    settings = "include 'configs/toy.gin'\nMODEL_DIR = '/shared/run'\nBATCH_SIZE = 8\n"
    (tmp_path / "mine" / "my.gin").write_text(settings)
    output = launch("tpu", "--gin_file=my.gin", options=["--files=mine", "--slices=2"], status=2)
    assert "multiples of 16" in output
    assert not launch.lines("rentals")
    launch("tpu", "--gin_file=my.gin", options=["--files=mine"])
    assert len(launch.seen()) == 2
