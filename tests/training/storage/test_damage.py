"""A changed, cut, moved or missing file of a run is found, named and never trained on."""

import json
import pathlib
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import NamedSharding, PartitionSpec

from meshtrain.cli.settings.saved_config import is_whole
from meshtrain.data.text.vocabulary import train_sentencepiece
from meshtrain.training.inference.evaluation import SetEvaluator
from meshtrain.training.storage.checksums import array_checksums
from tests.helpers import (
    TINY,
    cut,
    losses,
    metrics,
    saved_arrays,
    saved_steps,
    sentences,
    snapshot,
    write_lines,
)

TOY, RUN = "--gin_file=configs/toy.gin", "--model_dir=runs/toy"
FORMAT_1 = pathlib.Path(__file__).parents[2] / "format_1"


@settings(max_examples=25)
@given(
    dtype=st.sampled_from(["float32", "bfloat16", "int32"]),
    byte=st.integers(0, 95),
    bit=st.integers(0, 7),
)
def test_a_checksum_is_the_same_on_any_mesh_and_sees_any_bit(dtype, byte, bit):
    array = np.arange(48).reshape(4, 12).astype(jnp.dtype(dtype))
    changed = array.copy()
    changed.view(np.uint8).reshape(-1)[byte] ^= 1 << bit
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 4)), ("x", "y"))
    split = jax.device_put(array, NamedSharding(mesh, PartitionSpec("x", "y")))
    sums = array_checksums({"whole": array, "split": split, "bit": changed, "order": array[::-1]})
    assert sums["whole"] == sums["split"]
    assert sums["whole"] not in (sums["bit"], sums["order"])


@pytest.mark.parametrize("part", ["variables/**/d/*", "optimizer/**/d/*", "data/*", "metadata/m*"])
def test_one_changed_byte_is_found(cli, part):
    cli(TOY, TRAIN_STEPS=2)
    file = max(pathlib.Path("runs/toy/checkpoints/2").glob(part), key=lambda x: x.stat().st_size)
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    assert "checkpoints/2 is damaged" in cli(TOY, status=2).err


@pytest.mark.parametrize(
    ("master", "first", "second"),
    [("bfloat16", "float32", "float32"), ("float32", "bfloat16", "float32")],
)
def test_checksums_hold_when_a_checkpoint_is_of_another_type(cli, master, first, second):
    cli(TOY, TRAIN_STEPS=2, MASTER_DTYPE=master, SLICE_DTYPE=first)
    assert saved_arrays("runs/toy", 2)["layer_0/kernel"].dtype == jnp.dtype(master)
    cli(RUN, TRAIN_STEPS=3, SLICE_DTYPE=second, devices=2)


def test_a_run_turns_to_float16_and_back(cli):
    for steps, dtype in [(2, "float32"), (4, "float16"), (6, "float32")]:
        cli(TOY, TRAIN_STEPS=steps, ACTIVATION_DTYPE=dtype, LOG_PERIOD=2)
    cli(TOY, "--model_dir=plain", TRAIN_STEPS=6, LOG_PERIOD=2)
    assert [row.get("loss_scale") for row in metrics("runs/toy")] == [None, 2**15, None]
    assert losses("runs/toy") == pytest.approx(losses("plain"), rel=0.02)


def test_a_cut_position_costs_only_the_place_in_the_data(cli):
    cli(TOY, TRAIN_STEPS=2)
    cut("runs/toy/checkpoints/2/data/shard_3.npz", 100)
    assert "RESTART_DATA=True" in cli(TOY, status=2).err
    assert "Resuming from step 2" in cli(TOY, TRAIN_STEPS=3, RESTART_DATA=True).err


def test_a_cut_config_is_refused_and_written_again(cli):
    cli(TOY, TRAIN_STEPS=2)
    for folder in (pathlib.Path("runs/toy"), FORMAT_1 / "run"):
        text = (folder / "config.gin").read_text()
        assert is_whole(text)
        assert not [size for size in range(len(text) - 1) if is_whole(text[:size])]
    cut("runs/toy/config.gin", 20)
    assert "config.gin is cut short" in cli(RUN, "--mode=eval", status=2).err
    cli(TOY, TRAIN_STEPS=3)
    assert cli(RUN, "--mode=eval").rows[0]["step"] == 3


@pytest.mark.parametrize("tail", ['{"step": 3, "task": "é'.encode()[:-1], b"\0\0\0", b"3", b"{}"])
def test_a_cut_row_of_metrics_is_dropped_with_a_word(cli, tail):
    cli(TOY, TRAIN_STEPS=2)
    with open("runs/toy/metrics.jsonl", "ab") as file:
        file.write(tail)
    assert "1 line(s) of" in cli(TOY, TRAIN_STEPS=4).err
    assert [row["step"] for row in metrics("runs/toy")] == [2, 4]


def test_evaluating_again_never_replaces_a_row(cli):
    cli(TOY, TRAIN_STEPS=2)
    (trained,) = metrics("runs/toy", "eval")
    for _ in range(2):
        (fewer,) = cli(RUN, "--mode=eval", MAX_EVAL_EXAMPLES=3).rows
        cli(RUN, "--mode=eval")
    assert metrics("runs/toy", "eval") == [trained, fewer]


def test_a_checkpoint_that_is_pruned_while_all_are_evaluated_is_left_out(cli, monkeypatch):
    cli(TOY, TRAIN_STEPS=3, CHECKPOINT_PERIOD=1)

    def evaluate(*arguments, real=SetEvaluator.__call__):
        shutil.rmtree("runs/toy/checkpoints/2", ignore_errors=True)
        return real(*arguments)

    monkeypatch.setattr(SetEvaluator, "__call__", evaluate)
    result = cli(RUN, "--mode=eval", CHECKPOINT_STEP="all")
    assert [row["step"] for row in result.rows] == [1, 3]
    assert "Step 2 was removed" in result.err


def test_a_renamed_checkpoint_is_kept_and_can_start_a_run(cli):
    cli(TOY, TRAIN_STEPS=2)
    shutil.move("runs/toy/checkpoints/2", "runs/toy/checkpoints/best_2")
    before = snapshot("runs")
    assert "Give it its number back" in cli(TOY, status=2).err
    assert "To use best_2, rename it" in cli(RUN, "--mode=eval", status=2).err
    assert snapshot("runs") == before
    start = {"INITIAL_CHECKPOINT_PATH": "runs/toy/checkpoints/best_2"}
    (row,) = cli(TOY, "--model_dir=next", "--mode=eval", **start).rows
    assert row["loss"] == pytest.approx(losses("runs/toy", "eval")[0])

    shutil.copytree("runs/toy/checkpoints/best_2", "runs/toy/checkpoints/5")
    assert "holds step 2" in cli(TOY, status=2).err


def test_what_a_kill_left_of_a_save_is_removed(cli):
    cli(TOY, TRAIN_STEPS=2)
    for name in ("1.orbax-checkpoint-tmp-removed", "3.orbax-checkpoint-tmp"):
        shutil.copytree("runs/toy/checkpoints/2", f"runs/toy/checkpoints/{name}")
    cli(TOY, TRAIN_STEPS=3)
    assert saved_steps("runs/toy") == [2, 3]


@pytest.mark.slow
def test_weights_never_meet_another_vocabulary(cli):
    text = TINY | {"VOCAB_SIZE": 64, "TASK_FEATURE_LENGTHS": {"targets": 16}, "TRAIN_STEPS": 1}
    text |= {"NUM_LAYERS": 1, "DATA_SHARDS": 1}
    lm, file = "--gin_file=configs/lm.gin", "runs/lm/vocabulary/sentencepiece.model"
    cli(lm, **text, TRAIN_FILE=write_lines("a.txt", sentences(40)))
    original = shutil.copy(file, "sentencepiece.model")
    score = ["--model_dir=runs/lm", "--mode=score", "--input_file=a.txt"]

    pathlib.Path("other.model").write_bytes(train_sentencepiece(sentences(40, seed=1), 64).model)
    other = text | {"INITIAL_CHECKPOINT_PATH": "runs/lm", "TRAIN_FILE": "a.txt"}
    cli(lm, "--model_dir=next", "--mode=score", "--input_file=a.txt", **other, VOCABULARY=original)
    other["VOCABULARY"] = "other.model"
    error = cli(lm, "--model_dir=next", **other, status=2).err
    assert "embedding: it was trained with another vocabulary" in error

    cut(file, 200)
    assert "sentencepiece.model is missing, cut short or changed" in cli(*score, status=2).err
    shutil.rmtree("runs/lm/vocabulary")
    assert "vocabulary, is gone" in cli(*score, status=2).err
    assert "vocabulary, is gone" in cli("--model_dir=runs/lm", TRAIN_STEPS=2, status=2).err
    assert "another vocabulary" in cli(lm, "--model_dir=next", **other, status=2).err

    cli(lm, "--model_dir=given", **text, TRAIN_FILE="a.txt", VOCABULARY=original)
    shutil.rmtree("given/vocabulary")
    cli("--model_dir=given", TRAIN_STEPS=2)
    assert snapshot("given/vocabulary").popitem()[1] == pathlib.Path(original).read_bytes()
    shutil.rmtree("given/vocabulary")
    shutil.copy("other.model", original)
    assert "vocabulary, is gone" in cli("--model_dir=given", TRAIN_STEPS=3, status=2).err


def test_a_run_of_format_1_is_refused_a_cut_or_missing_vocabulary(cli):
    shutil.copytree(FORMAT_1, ".", dirs_exist_ok=True)
    assert "vocabulary" not in json.loads(
        pathlib.Path("run/checkpoints/6/metadata/metadata").read_text()
    )
    file = pathlib.Path("run/vocabulary/sentencepiece.model")
    content = file.read_bytes()
    cut(file, content.index(b"\n", 300))  # Each piece starts with this byte.
    assert "vocabulary" in cli("--model_dir=run", "--mode=eval", status=2).err
    file.unlink()
    assert "is gone" in cli("--model_dir=run", "--mode=eval", status=2).err
