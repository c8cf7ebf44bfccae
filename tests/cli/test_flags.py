"""absl's flags: flag files, and what is logged where."""

import pathlib

import pytest
from absl import logging as absl_logging

from meshtrain.cli.flags import parse_flags
from meshtrain.modes import check
from tests.helpers import metrics

TOY = "--gin_file=configs/toy.gin"


def test_a_flagfile_holds_any_flag_and_later_ones_win(cli):
    pathlib.Path("sizes").write_text("# A comment.\n--gin.TRAIN_STEPS=9\n--gin.LOG_PERIOD=1\n")
    pathlib.Path("flags").write_bytes(f"{TOY}\r\n--model_dir=my run\r\n--flagfile=sizes".encode())
    assert cli("--flagfile=flags", "--verbosity=-1", TRAIN_STEPS=2).err == ""
    assert [row["step"] for row in metrics("my run")] == [1, 2]
    assert "Trained to step 2" in pathlib.Path("my run/log.txt").read_text()


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--flagfile=absent", "Unable to open flagfile"),
        ("--flagfile=erasing", "would erase the run"),
        ("--verbosity=loud", "verbosity"),
        ("--verbosty=1", "Did you mean --verbosity?"),
    ],
)
def test_a_bad_flag_is_named(cli, flag, message):
    pathlib.Path("erasing").write_text("--start_over\n")
    assert message in cli(TOY, flag, status=2).err


@pytest.fixture
def library(cli, monkeypatch):
    """Runs a mode that logs as a library would, and returns what reached standard error."""

    def main(job):
        absl_logging.info("a detail")
        absl_logging.warning("a warning")
        absl_logging.warning("Using custom data configuration: de-en")

    monkeypatch.setattr(check, "main", main)
    yield lambda *flags: cli(TOY, "--mode=check", *flags).err
    cli("--gin_file=absent", status=2)  # Back to the default flags.


def test_a_librarys_warnings_show_and_its_details_need_verbosity(library):
    assert "a detail" in library("--verbosity=0")
    shown = library()
    assert "a warning" in shown
    assert "a detail" not in shown
    assert "custom data configuration" not in shown


def test_a_log_dir_takes_the_libraries_lines_off_the_screen(library):
    assert "a warning" not in library("--log_dir=logs")
    assert "a warning" in pathlib.Path("logs/meshtrain.INFO").read_text()
    assert "a warning" in library("--log_dir=logs", "--alsologtostderr")


def test_a_flag_that_another_library_defines_is_not_taken():
    import orbax.checkpoint  # noqa: F401

    with pytest.raises(ValueError, match="there is no flag"):
        parse_flags(["--experimental_orbax_use_distributed_process_id"])
