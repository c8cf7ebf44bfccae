import json
import pathlib
import shutil
import subprocess
import sys

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from tensorboardX.proto.event_pb2 import Event

from meshtrain.cli.main import main
from meshtrain.language import UserError
from meshtrain.training.loop import reporting
from meshtrain.training.step.train_step import TrainStep
from tests.helpers import TINY, losses, metrics, sentences, snapshot, write_lines

BERT = TINY | {"VOCAB_SIZE": 64, "DROPOUT_RATE": 0.1, "TASK_FEATURE_LENGTHS": {"targets": 32}}
PERIODS = {"LOG_PERIOD": 1, "EVAL_PERIOD": 4, "CHECKPOINT_PERIOD": 3}
CONFIG = "--gin_file=configs/bert.gin"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A folder with text files and a run of 10 steps on them, and the flags that made it."""
    folder = tmp_path_factory.mktemp("trained")
    files = {
        "TRAIN_FILE": write_lines(folder / "train.txt", sentences(200)),
        "EVAL_FILE": write_lines(folder / "eval.txt", sentences(37, seed=1)),
    }
    flags = [CONFIG, *(f"--gin.{k}={v}" for k, v in (BERT | PERIODS | files).items())]
    assert (
        main([*flags, "--gin.TRAIN_STEPS=10", f"--model_dir={folder}/run", "--cpu_devices=1"]) == 0
    )
    return folder / "run", flags


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "copied run")


def test_the_run_folder(run):
    import tensorflow as tf

    assert [row["step"] for row in metrics(run)] == list(range(1, 11))
    assert [(row["step"], row["examples"]) for row in metrics(run, "eval")] == [
        (4, 37),
        (8, 37),
        (10, 37),
    ]
    logged = {
        "learning_rate",
        "step_seconds",
        "input_wait_seconds",
        "tokens_per_second",
        "masked_accuracy",
    }
    assert logged <= metrics(run)[0].keys()
    assert sorted(int(path.name) for path in (run / "checkpoints").iterdir()) == [3, 6, 9, 10]
    assert "[layers=2, d_model=16, heads=4, d_kv=4]" in (run / "model-info.txt").read_text()
    assert "step 10/10" in (run / "log.txt").read_text()
    records = tf.data.TFRecordDataset([str(path) for path in (run / "tensorboard").iterdir()])
    values = [v for record in records for v in Event.FromString(record.numpy()).summary.value]
    assert [v.simple_value for v in values if v.tag == "train/loss"] == pytest.approx(losses(run))
    assert any(b"D_MODEL = 16" in b"".join(v.tensor.string_val) for v in values)


def test_the_same_command_resumes_as_if_it_had_never_stopped(cli, run, trained):
    def outcome():
        variables = ocp.StandardCheckpointer().restore(run / "checkpoints/10/variables")
        return metrics(run, "eval"), losses(run), jax.tree.map(np.array, variables)

    expected = outcome()
    for step in ("9", "10"):
        shutil.rmtree(run / "checkpoints" / step)
    assert "Resuming from step 6" in cli(*trained[1], f"--model_dir={run}", TRAIN_STEPS=10).err
    np.testing.assert_equal(outcome(), expected)
    assert "at step 10 already" in cli(f"--model_dir={run}").err


@pytest.mark.slow
def test_the_saved_config_alone_reruns_on_other_devices(cli, run):
    cli(f"--gin_file={run}/config.gin", devices=4, TRAIN_STEPS=3)
    assert losses("runs/config") == pytest.approx(losses(run)[:3], abs=1e-5)


@pytest.mark.parametrize(("batch_size", "devices"), [(8, 8), (16, 3), (64, 1)])
def test_37_examples_evaluate_as_37_at_any_batch_size(cli, run, batch_size, devices):
    expected, config = metrics(run, "eval")[-1], (run / "config.gin").read_text()
    result = cli(f"--model_dir={run}", "--mode=eval", devices=devices, EVAL_BATCH_SIZE=batch_size)
    (row,) = result.rows
    assert row["examples"] == 37
    for name in ("loss", "masked_accuracy"):
        assert row[name] == pytest.approx(expected[name], rel=1e-5)
    assert [row["step"] for row in metrics(run, "eval")] == [4, 8, 10]
    assert (run / "config.gin").read_text() == config


def test_an_earlier_checkpoint_can_be_evaluated(cli, run):
    assert cli(f"--model_dir={run}", "--mode=eval", CHECKPOINT_STEP=3).rows[0]["step"] == 3
    assert (
        "[3, 6, 9, 10]" in cli(f"--model_dir={run}", "--mode=eval", CHECKPOINT_STEP=4, status=2).err
    )


def test_any_number_of_prompts_come_back_complete_and_in_order(cli, run):
    prompts = [f"{text} [MASK] mat [MASK]" for text in sentences(12, seed=2)] + [""]
    predict = f"--model_dir={run}", "--mode=predict", "--input_file=prompts.txt"
    write_lines("prompts.txt", prompts)
    cli(*predict, "--output_file=out/all.jsonl")
    expected = [json.loads(line) for line in pathlib.Path("out/all.jsonl").read_text().splitlines()]
    assert [row["inputs"] for row in expected] == prompts
    for row in expected[:-1]:
        assert row["prediction"].startswith(row["inputs"].split("[MASK]")[0])
        assert "[MASK]" not in row["prediction"]
    for count in (1, 3, 13):
        write_lines("prompts.txt", prompts[:count])
        assert cli(*predict, devices=8, MESH_SHAPE="batch:8").rows == expected[:count]


def test_a_prompt_that_is_too_long_is_refused_with_its_line(cli, run):
    write_lines("prompts.txt", ["cat [MASK]", "cat " * 40])
    result = cli(f"--model_dir={run}", "--mode=predict", "--input_file=prompts.txt", status=2)
    assert "prompts.txt:2: this is 43 tokens long" in result.err


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"D_FF": 64}, "d_ff: 32 as saved, 64 now"),
        ({"Transformer.activation": "relu"}, "activation: 'gelu' as saved, 'relu' now"),
        ({"OPTIMIZER": "@sgd()"}, "another optimizer"),
        ({"RANDOM_SEED": 5}, "RANDOM_SEED: 0 as saved, 5 now"),
        ({"TRAIN_FILE": "other.txt"}, "RESTART_DATA=True"),
    ],
)
def test_a_run_that_cannot_be_resumed_is_left_untouched(cli, run, trained, setting, message):
    write_lines("other.txt", sentences(200, seed=5))
    before = snapshot(run)
    assert (
        message in cli(*trained[1], f"--model_dir={run}", status=2, TRAIN_STEPS=12, **setting).err
    )
    assert snapshot(run) == before


def test_changed_data_goes_on_when_asked(cli, run):
    other = write_lines("other.txt", sentences(200, seed=5))
    cli(f"--model_dir={run}", TRAIN_STEPS=11, TRAIN_FILE=other, RESTART_DATA=True)
    assert len(losses(run)) == 11
    assert "RESTART_DATA = False" in (run / "config.gin").read_text()


def test_inspect_data_shows_examples_and_writes_nothing(cli):
    write_lines("a.txt", ["1 2"] * 20)  # Digits are always pieces of their own.
    out = cli(
        CONFIG, "--mode=inspect_data", TRAIN_FILE="a.txt", TASK_FEATURE_LENGTHS={"targets": 15}
    ).out
    assert "'<s> 1 2</s>' (6 tokens)" in out
    assert "0.0% truncated; packing efficiency 80.0%" in out
    assert not pathlib.Path("runs").exists()


@pytest.mark.slow
def test_synthetic_data_needs_no_tensorflow(tmp_path):
    settings = BERT | {"MIXTURE_OR_TASK_NAME": "synthetic", "TRAIN_STEPS": 2, "NUM_LAYERS": 1}
    flags = [CONFIG, *(f"--gin.{name}={value}" for name, value in settings.items())]
    script = f"from meshtrain.cli.main import *; print(main({flags}), 'tensorflow' in sys.modules)"
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.stdout == "0 False\n", result.stderr


@pytest.mark.slow
@pytest.mark.optimized
def test_the_first_run_beats_the_unigram_model_by_a_nat_and_prints_only_its_own_lines(tmp_path):
    import sentencepiece

    from meshtrain_tasks.python_reference import paragraphs

    command = [sys.executable, "-m", "meshtrain", CONFIG]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    summary = "devices", "mesh", "layout", "attention", "parameters", "batch", "run folder"
    ours = *summary, "charts", "Train", "step"
    assert [line for line in result.stderr.splitlines() if not line.startswith(ours)] == []
    pieces = sentencepiece.SentencePieceProcessor(
        f"{tmp_path}/runs/bert/vocabulary/sentencepiece.model"
    )
    train, held_out = (
        np.concatenate(pieces.encode([p["text"] for p in paragraphs(held)]))
        for held in (False, True)
    )
    counts = np.bincount(train, minlength=len(pieces)) + 1
    unigram = -np.log(counts / counts.sum())[held_out].mean()
    print(f"unigram {unigram:.3f}, model {losses(tmp_path / 'runs/bert', 'eval')[-1]:.3f}")
    assert losses(tmp_path / "runs/bert", "eval")[-1] < unigram - 1


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"CHECKPOINT_STEP": 3}, "would do nothing in --mode=train"),
        ({"INITIAL_CHECKPOINT_PATH": "base"}, "INITIAL_CHECKPOINT_PATH: absent as saved, base now"),
        ({"VOCABULARY": "other.model"}, "VOCABULARY: absent as saved, other.model now"),
    ],
)
def test_a_setting_that_a_resume_would_ignore_is_refused(cli, run, setting, message):
    assert message in cli(f"--model_dir={run}", status=2, TRAIN_STEPS=12, **setting).err


def test_a_failed_evaluation_loses_no_steps(cli, run):
    error = cli(f"--model_dir={run}", status=2, TRAIN_STEPS=11, BEST_METRIC="los").err
    assert "Did you mean loss?" in error
    assert "at step 11 already" in cli(f"--model_dir={run}").err


def test_starting_over_removes_nothing_if_the_step_cannot_be_compiled(cli, run, monkeypatch):
    def too_large(_):
        raise UserError("the step does not fit")

    monkeypatch.setattr(TrainStep, "executable", too_large)
    before = snapshot(run)
    assert "does not fit" in cli(f"--model_dir={run}", "--start_over", status=2).err
    assert snapshot(run) == before


def test_a_tilde_in_a_flag_is_the_home_folder(cli, run, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_lines("in.txt", ["cat [MASK]"])
    cli(
        f"--model_dir={run}", "--mode=predict", "--input_file=~/in.txt", "--output_file=~/out.jsonl"
    )
    assert json.loads((tmp_path / "out.jsonl").read_text())["inputs"] == "cat [MASK]"


def test_nothing_is_compiled_after_the_first_evaluation(cli, caplog, monkeypatch):
    ends = []
    monkeypatch.setattr(
        reporting, "describe_evaluation", lambda _: ends.append(len(caplog.records))
    )
    with jax.log_compiles():
        cli("--gin_file=configs/toy.gin", devices=2, TRAIN_STEPS=12, **PERIODS | {"EVAL_PERIOD": 2})
    compiles = [n for n, record in enumerate(caplog.records) if "Compiling" in record.getMessage()]
    assert len(ends) == 6
    assert max(compiles) < ends[0]
