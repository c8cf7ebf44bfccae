import os
import pathlib
import shutil

import pytest

from meshtrain.data.files.text_files import TextFiles
from meshtrain.data.store import writing
from tests.data.store.corpora import documents, lm_settings, write_texts
from tests.helpers import assert_same_run, losses, sentences, slow, write_lines
from tests.processes import finish

LM = "--gin_file=configs/lm.gin"
SHORT_RUN = {"TRAIN_STEPS": 3, "LOG_PERIOD": 1}


@pytest.fixture
def settings():
    for shard in range(3):
        write_texts(f"shard{shard}.jsonl", documents([9] * 40, first=3 + 400 * shard))
    return lm_settings("shard*.jsonl", **SHORT_RUN)


@pytest.fixture
def _small_parts(monkeypatch):
    monkeypatch.setattr(writing, "BATCH_CHARACTERS", 200)
    monkeypatch.setattr(writing, "BATCHES_IN_A_PART", 2)
    monkeypatch.setattr(writing, "GROUP_BYTES", 1)


def prepare(cli, settings, folder="tokens", **options):
    return cli(LM, "--mode=prepare", f"--output_dir={folder}", **settings, **options)


def content(folder):
    files = filter(pathlib.Path.is_file, pathlib.Path(folder).rglob("*"))
    return {path.relative_to(folder): path.read_bytes() for path in files}


@pytest.mark.parametrize("in_a_bucket", [False, slow(True)])
def test_a_prepared_folder_trains_as_its_files_do(cli, settings, request, in_a_bucket):
    folder = request.getfixturevalue("bucket") if in_a_bucket else "tokens"
    assert "1,200 tokens in 120 examples" in prepare(cli, settings, folder).err
    cli(LM, "--model_dir=files", **settings)
    for path in pathlib.Path().glob("shard*"):
        path.unlink()
    cli(LM, "--model_dir=prepared", **settings | {"TRAIN_FILE": folder, "VOCABULARY": None})
    assert_same_run("files", "prepared", 3)


def test_a_restart_reads_no_file_again_unless_it_has_changed(cli, settings, monkeypatch):
    cli(LM, **settings)
    with monkeypatch.context() as patch:
        patch.setattr(TextFiles, "examples", None)
        cli(LM, **settings | {"TRAIN_STEPS": 4})

    before = os.stat("shard0.jsonl")
    write_texts("shard0.jsonl", documents([9] * 40)[::-1])  # Of the same size and age.
    os.utime("shard0.jsonl", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "the data has changed" in cli(LM, status=2, **settings | {"TRAIN_STEPS": 5}).err


@pytest.mark.usefixtures("_small_parts")
def test_prepare_goes_on_from_where_it_was_stopped(cli, settings, monkeypatch):
    prepare(cli, settings, "unbroken")
    written, write_part = [], writing.StoreWriter._write_part

    def interrupted_once(self, name, batches):
        written.append(name)
        if len(written) == 8:
            raise KeyboardInterrupt
        write_part(self, name, batches)

    monkeypatch.setattr(writing.StoreWriter, "_write_part", interrupted_once)
    prepare(cli, settings, status=130)
    assert "has not finished" in cli(LM, status=2, **settings | {"TRAIN_FILE": "tokens"}).err
    prepare(cli, settings)
    assert content("tokens") == content("unbroken")
    assert len(written) == len(set(written)) + 1 > 9


@pytest.mark.slow
def test_several_hosts_prepare_what_one_does(cli, settings):
    prepare(cli, settings, "alone")
    finish(2, LM, "--mode=prepare", "--output_dir=together", **settings)
    assert content("together") == content("alone")


def test_a_folder_of_another_tokenizer_or_other_files_is_refused(cli, settings):
    prepare(cli, settings)
    before = content("tokens")
    tokenizer = pathlib.Path("tokenizer.json")
    pathlib.Path("other.json").write_text(tokenizer.read_text().replace('"w3"', '"three"'))
    other = settings | {"TRAIN_FILE": "tokens", "VOCABULARY": "other.json"}
    assert "prepared with another tokenizer" in cli(LM, status=2, **other).err
    fewer = settings | {"TRAIN_FILE": "shard1.jsonl"}
    assert "prepared from other files" in prepare(cli, fewer, status=2).err
    assert content("tokens") == before


def test_a_store_that_is_cut_short_is_called_damaged(cli, settings):
    prepare(cli, settings)
    pathlib.Path("tokens/parts/00000-00000.text").write_bytes(b"")
    result = cli(LM, status=2, **settings | {"TRAIN_FILE": "tokens"})
    assert "00000-00000.text is cut short" in result.err


@pytest.mark.slow
def test_with_no_tokenizer_prepare_trains_one_and_keeps_it(cli, settings):
    settings |= {"TRAIN_FILE": write_lines("text.txt", sentences(80)), "VOCABULARY": None}
    prepare(cli, settings, VOCAB_SIZE=64)
    cli(LM, "--model_dir=files", **settings, VOCAB_SIZE=64)
    shutil.rmtree("stores")
    cli(LM, "--model_dir=prepared", **settings | {"TRAIN_FILE": "tokens"})
    assert losses("prepared") == losses("files")
