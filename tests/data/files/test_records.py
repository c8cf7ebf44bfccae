import pathlib
import tempfile

import pytest

from meshtrain.data.seqio.tasks import TaskReader, example_task
from tests.helpers import TINY, sentences, write_lines


@pytest.mark.parametrize("lines", [3, 3000], ids=["within the buffer", "beyond it"])
def test_a_full_temporary_folder_is_named(cli, monkeypatch, lines):
    folder = tempfile.gettempdir()
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: open("/dev/full", "w+b"))  # noqa: SIM115
    file = write_lines("a.txt", sentences(lines))
    err = cli("--gin_file=configs/lm.gin", **TINY, TRAIN_FILE=file, EVAL_FILE=file, status=2).err
    assert f"temporary folder {folder}: No space left on device" in err
    assert "TMPDIR" in err
    assert not pathlib.Path("runs/lm/config.gin").exists()


def test_a_position_is_saved_and_restored_with_no_temporary_folder(tmp_path, monkeypatch):
    task = example_task("lines", {"train": [{"text": line} for line in sentences(500)].copy})
    first, second = (TaskReader(task, "train", ["text"], {}, 0, shard=(0, 1)) for _ in range(2))
    first.read()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    second.restore(first.state())
    assert second.read() == first.read()
