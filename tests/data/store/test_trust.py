"""A store holds what its files and settings give, for those who may read them."""

import json
import os
import pathlib
import tempfile

import pytest
from etils import epath
from hypothesis import given, settings
from hypothesis import strategies as st

from meshtrain import UserError
from meshtrain.data.store import storage
from tests.data.store.corpora import documents, lm_settings, write_pairs, write_rows, write_texts

LM, INSPECT = "--gin_file=configs/lm.gin", "--mode=inspect_data"
PREPARE = "--mode=prepare", "--output_dir=tokens"


@settings(max_examples=40)
@given(pieces=st.lists(st.integers(1, 9000), min_size=1, max_size=4), data=st.data())
def test_any_changed_byte_that_is_read_is_noticed(pieces, data):
    content = bytearray(os.urandom(sum(pieces)))
    start = data.draw(st.integers(0, len(content) - 1))
    stop = data.draw(st.integers(start + 1, len(content)))
    with tempfile.TemporaryDirectory() as folder:
        path, unwritten = epath.Path(folder) / "a", bytes(content)
        with storage.file_with_crcs(path, key=7) as append:
            for size in pieces:
                append(unwritten[:size])
                unwritten = unwritten[size:]
        wanted = [storage.ByteRange(str(path), start, stop)]
        assert storage.read_verified(wanted, keys=[7]) == [content[start:stop]]
        with pytest.raises(UserError, match="checksum"):
            storage.read_verified(wanted, keys=[8])
        content[data.draw(st.integers(start, stop - 1))] ^= 1
        path.write_bytes(content)
        with pytest.raises(UserError, match="checksum"):
            storage.read_verified(wanted, keys=[7])


@pytest.mark.parametrize("file", ["packings/*/rows", "packings/*/index"])
def test_a_zeroed_file_is_refused(cli, file):
    settings = lm_settings(write_pairs("a.jsonl", documents([6] * 20)))
    cli(LM, *PREPARE, **settings)
    (path,) = pathlib.Path("tokens").glob(file)
    path.write_bytes(bytes(path.stat().st_size))
    err = cli(LM, INSPECT, status=2, **settings | {"TRAIN_FILE": "tokens"}).err
    assert "does not match its checksum" in err


def test_every_run_hears_of_skipped_rows(cli):
    settings = lm_settings(write_rows("a.jsonl", [{"text": "w5 w6"}, {"text": ""}]))
    warning = "1 of 2 rows have empty text, and are skipped"
    assert cli(LM, *PREPARE, **settings).err.count(warning) == 1
    for name in "a.jsonl", "a.jsonl", "tokens":
        assert cli(LM, INSPECT, **settings | {"TRAIN_FILE": name}).err.count(warning) == 1
    cli(LM, TRAIN_STEPS=1, **settings)
    assert warning in pathlib.Path("runs/lm/log.txt").read_text()


def test_a_special_token_that_the_template_writes_makes_a_new_store(cli):
    messages = [{"role": "user", "content": "w5"}, {"role": "assistant", "content": "w6"}]
    settings = lm_settings(write_rows("a.jsonl", [{"messages": messages}]))
    template = "{% for m in messages %}{{ m.content }}{{ pad_token }}{% endfor %}"
    for token in "<pad>", "</s>":
        config = {"eos_token": "</s>", "pad_token": token, "chat_template": template}
        pathlib.Path("tokenizer_config.json").write_text(json.dumps(config))
        assert f"w6 {token}⟧" in cli(LM, INSPECT, **settings).out


@pytest.mark.parametrize(("mode", "is_private"), [(0o600, True), (0o644, False)])
def test_a_store_is_as_private_as_its_files(cli, monkeypatch, mode, is_private):
    def can_be_read(folder):
        return any(path.stat().st_mode & 0o004 for path in pathlib.Path(folder).rglob("*.text"))

    with tempfile.TemporaryDirectory(dir="/tmp") as public:
        os.chmod(public, 0o755)
        monkeypatch.chdir(public)
        settings = lm_settings(write_texts("a.jsonl", documents([9] * 4)))
        os.chmod("a.jsonl", mode)
        cli(LM, *PREPARE, **settings)
        cli(LM, INSPECT, **settings)
        assert can_be_read("tokens") != is_private
        assert not can_be_read(os.environ["MESHTRAIN_STORES"])


@pytest.mark.parametrize(
    "change", [{"TARGETS_COLUMN": "b"}, {"INPUTS_COLUMN": "inputs", "INPUTS_TEMPLATE": "{{ q }}"}]
)
def test_a_prepared_folder_refuses_other_columns(cli, change):
    rows = write_rows("a.jsonl", [{"q": "w5", "a": " w6", "b": " w7"}])
    plain, columns = lm_settings("tokens"), {"INPUTS_COLUMN": "q", "TARGETS_COLUMN": "a"}
    cli(LM, *PREPARE, **plain | columns | {"TRAIN_FILE": rows})
    assert "w6" in cli(LM, INSPECT, **plain).out
    assert "w6" in cli(LM, INSPECT, **plain | columns).out
    err = cli(LM, INSPECT, status=2, **plain | columns | change).err
    assert f"{list(change)[-1]}: " in err.partition("prepared with other settings")[2]
