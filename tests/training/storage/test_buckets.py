"""Runs in an emulated bucket, through the real gcsfs, s3fs and TensorStore."""

import errno
import json
import pathlib
import re
import signal
import threading
import time
from http import HTTPStatus

import aiohttp
import fsspec
import pytest
import requests
from etils import epath

import meshtrain as mt
from meshtrain.training.failures import CannotSave
from meshtrain.training.storage import journal, locks
from meshtrain.training.storage.checkpoints import Checkpoints, names_in
from meshtrain.training.storage.journal import open_journal
from meshtrain.training.storage.run_folder import RunFolder
from tests.emulator import running_emulator
from tests.helpers import (
    TINY,
    assert_same_run,
    losses,
    make_run,
    metrics,
    saved_steps,
    sentences,
    write_lines,
)
from tests.outage import train_through_an_outage
from tests.processes import finish, hosts

TOY = "--gin_file=configs/toy.gin"


@pytest.fixture(autouse=True)
def _short_leases(monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.2)


def test_a_run_in_a_bucket_resumes_prunes_and_uploads_off_the_training_thread(
    cli, any_bucket, monkeypatch
):
    bucket, threads = any_bucket, set()

    def publish(self, real=journal.Journal.publish):
        threads.add(threading.current_thread())
        real(self)

    monkeypatch.setattr(journal.Journal, "publish", publish)
    settings = {"KEEP_CHECKPOINTS": 1, "KEEP_CHECKPOINT_EVERY_HOURS": None, "DATA_SHARDS": 1}
    cli(TOY, f"--model_dir={bucket}", TRAIN_STEPS=2, LOG_PERIOD=1, **settings)
    cli(f"--model_dir={bucket}", TRAIN_STEPS=4, PROFILE_STEPS=[3, 3])
    cli(TOY, TRAIN_STEPS=4, LOG_PERIOD=1, **settings)
    assert_same_run(bucket, "runs/toy", 4)
    assert saved_steps(bucket) == [4]
    assert (epath.Path(bucket) / "log.txt").read_text().count("Trained to step") == 2
    assert (epath.Path(bucket) / "tensorboard/plugins/profile").is_dir()
    assert threads
    assert threading.main_thread() not in threads


def test_a_listing_shows_what_another_host_has_just_written(emulator, bucket):
    folder = epath.Path(bucket)
    (folder / "1/commit_success.txt").write_text("done")
    assert Checkpoints(folder).steps == [1]
    url = f"{emulator.environment['STORAGE_EMULATOR_HOST']}/upload/storage/v1/b/bucket/o"
    name = f"{folder.name}/2/commit_success.txt"
    requests.post(url, b"done", params={"uploadType": "media", "name": name}, timeout=5)
    assert Checkpoints(folder).steps == [1, 2]


@pytest.mark.parametrize("status", [HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN])
@pytest.mark.parametrize("methods", [("POST", "PUT"), ("GET", "POST", "PUT")])
def test_a_bucket_that_refuses_gives_advice(cli, emulator, bucket, monkeypatch, status, methods):
    monkeypatch.setattr(emulator, "refuse", lambda method, url: method in methods and status)
    error = cli(TOY, f"--model_dir={bucket}", status=1).err
    assert "application-default login" in error
    assert "Traceback" not in error


def test_a_name_that_would_be_a_pattern_is_refused(cli, bucket):
    assert "none of [ ] * ? #" in cli(TOY, f"--model_dir={bucket}/run[1]", status=2).err
    assert not epath.Path(bucket).exists()


def test_a_failed_upload_is_tried_again(emulator, bucket, monkeypatch):
    monkeypatch.setattr(journal, "PUBLISH_SECONDS", 0.05)
    refusals = [HTTPStatus.UNAUTHORIZED] * 2  # gcsfs raises no OSError for this one.
    with open_journal(RunFolder(epath.Path(bucket))) as opened:
        monkeypatch.setattr(emulator, "refuse", lambda *_: refusals and refusals.pop())
        opened.append({"step": 1, "split": "train"})
        deadline = time.monotonic() + 30
        while refusals and time.monotonic() < deadline:
            time.sleep(0.05)
    assert not refusals
    assert metrics(bucket) == [{"step": 1, "split": "train"}]


def test_a_failed_upload_of_the_log_costs_no_checkpoint(cli, emulator, bucket, monkeypatch):
    def upload(self):
        raise ConnectionError("the bucket is busy")

    monkeypatch.setattr(journal.Journal, "_upload", upload)
    assert "not uploaded" in cli(TOY, f"--model_dir={bucket}", TRAIN_STEPS=1, DATA_SHARDS=1).err
    assert saved_steps(bucket) == [1]


def check_lease(folder):
    (folder.path / "lease-1").write_text("a process that was killed")
    with open_journal(folder) as opened:
        with pytest.raises(mt.UserError, match="another process"), open_journal(folder):
            pass
        (folder.path / "lease-3").write_text("a successor")
        with pytest.raises(CannotSave, match="taken"):
            opened.publish()


def test_a_lease_is_refused_while_live_and_taken_once_stale(any_bucket):
    check_lease(RunFolder(epath.Path(any_bucket)))


def test_a_mount_with_no_flock_has_a_lease(cli, tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(locks.fcntl, "flock", flock)
    cli(TOY, TRAIN_STEPS=1)
    assert not list(tmp_path.rglob("lease-*"))
    check_lease(RunFolder(epath.Path(tmp_path)))


def test_of_two_that_find_no_lease_only_the_first_to_write_gets_it(any_bucket, monkeypatch):
    folder = epath.Path(any_bucket)
    with locks.folder_lock(folder):
        listings = [[]]  # The second had looked before the first wrote.
        monkeypatch.setattr(
            locks, "names_in", lambda x: listings.pop() if listings else names_in(x)
        )
        with pytest.raises(mt.UserError, match="another process"), locks.folder_lock(folder):
            pass


def test_an_empty_bucket_needs_only_the_rights_to_its_objects(emulator, monkeypatch):
    with running_emulator() as empty:
        monkeypatch.setitem(
            fsspec.config.conf, "gcs", {"endpoint_url": f"http://127.0.0.1:{empty.server_port}"}
        )
        empty.refuse = lambda _, url: (
            re.search(r"/b(/bucket)?/?(\?|$)", url) and HTTPStatus.FORBIDDEN
        )
        client = fsspec.filesystem("gcs", token="anon", skip_instance_cache=True)
        client.makedirs("bucket/run", exist_ok=True)
        client.mkdir("bucket/run/checkpoints", create_parents=False)
        client.pipe_file("bucket/run/config.gin", b"written")
        assert client.cat_file("bucket/run/config.gin") == b"written"


def test_a_row_of_packed_pairs_costs_two_requests(cli, emulator, bucket, monkeypatch):
    pairs = write_lines("a.tsv", ["inputs\ttargets", *(f"{x}\t {x}" for x in sentences(400))])
    settings = {"VOCAB_SIZE": 64, "TASK_FEATURE_LENGTHS": {"targets": 256}}
    cli(
        "--gin_file=configs/lm.gin",
        "--mode=prepare",
        f"--output_dir={bucket}",
        TRAIN_FILE=pairs,
        **settings,
    )
    corpus = make_run(
        "configs/lm.gin", MIXTURE_OR_TASK_NAME=None, TRAIN_FILE=bucket, **settings
    ).corpus
    stream, urls = corpus.stream(8, shards=1), []
    monkeypatch.setattr(emulator, "refuse", lambda _, url: urls.append(url))
    assert stream.read()[0]["targets_segments"].max(axis=1).sum() > 40
    assert len(urls) == 2 * 8


@pytest.mark.slow
def test_two_hosts_outlast_a_buckets_faults(cli, any_bucket, request):
    port = (
        request.getfixturevalue("s3_port")
        if "s3:" in any_bucket
        else request.getfixturevalue("emulator").server_port
    )
    assert train_through_an_outage(any_bucket, port, seconds=8)["fail"]


def test_a_request_goes_on_after_the_clients_own_retries_have_ended(any_bucket, monkeypatch):
    path = epath.Path(any_bucket, "a")
    path.write_text("text")
    client, failures = fsspec.url_to_fs(str(path))[0], [aiohttp.ServerDisconnectedError()] * 2
    name = "_request" if "gs:" in any_bucket else "get_s3"
    real = getattr(client, name)

    async def failing(*arguments, **options):
        if failures:
            raise failures.pop()
        return await real(*arguments, **options)

    monkeypatch.setattr(client, name, failing)
    assert client.cat_file(str(path)) == b"text"
    assert not failures


@pytest.mark.slow
def test_a_branch_and_its_data_go_between_a_disk_and_a_bucket(cli, any_bucket):
    epath.Path(any_bucket, "data/train.txt").write_text("\n".join(sentences(40)))
    settings = TINY | {"TRAIN_FILE": f"{any_bucket}/data/*.txt", "VOCAB_SIZE": 64, "DATA_SHARDS": 1}
    settings |= {"TRAIN_STEPS": 3, "CHECKPOINT_PERIOD": 1, "LOG_PERIOD": 1}
    cli("--gin_file=configs/lm.gin", "--model_dir=first", **settings)
    cli("--branch_from=first/checkpoints/2", f"--model_dir={any_bucket}/second")
    cli(f"--branch_from={any_bucket}/second/checkpoints/2", f"--model_dir={any_bucket}/third")
    assert_same_run(f"{any_bucket}/third", "first", 3)


@pytest.mark.slow
def test_two_hosts_train_are_killed_resume_evaluate_and_export(cli, bucket):
    data, run = epath.Path(bucket) / "data", f"--model_dir={bucket}/run"
    for name, seed in (("train_0", 0), ("train_1", 1), ("eval", 2)):
        (data / f"{name}.txt").write_text("\n".join(sentences(40, seed)))
    settings = TINY | {
        "TRAIN_FILE": f"{data}/train_*.txt",
        "EVAL_FILE": f"{data}/eval.txt",
        "VOCAB_SIZE": 64,
        "TASK_FEATURE_LENGTHS": {"targets": 32},
        "STORAGE_LAYOUT": "d_model:batch",
        "DATA_SHARDS": 2,
        "TRAIN_STEPS": 16,
        "LOG_PERIOD": 1,
        "CHECKPOINT_PERIOD": 4,
    }
    lm, checkpoints = "--gin_file=configs/lm.gin", epath.Path(bucket) / "run/checkpoints"
    with hosts(2, lm, run, **settings) as every:
        every[0].wait_for("step 8/16")
        every[0].wait_for((checkpoints / "8/metadata/metadata").exists)  # In mid-save.
        for host in every:
            host.process.send_signal(signal.SIGKILL)
    assert Checkpoints(checkpoints).steps in ([4], [4, 8])
    lines = "from meshtrain.training.storage import locks", "locks.LEASE_SECONDS = 1"
    write_lines("impatient.py", lines)
    assert "Resuming from step" in finish(2, run, "--module_import=impatient")[0]
    finish(2, lm, "--model_dir=unbroken", **settings)
    assert_same_run(f"{bucket}/run", "unbroken", 16)
    assert saved_steps(f"{bucket}/run") == [4, 8, 12, 16]

    output, _ = finish(2, run, "--mode=eval")
    (row,) = (json.loads(line) for line in output.splitlines() if line.startswith("{"))
    assert row["loss"] == pytest.approx(losses("unbroken", "eval")[-1], rel=1e-5)
    finish(2, run, "--mode=export")
    cli("--model_dir=unbroken", "--mode=export", "--export_dir=local[1]")
    for file in pathlib.Path("local[1]").iterdir():
        assert (epath.Path(bucket) / "run/export/16" / file.name).read_bytes() == file.read_bytes()
