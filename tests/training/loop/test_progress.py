import pathlib
import shutil

import numpy as np
import pytest

from tests.data.store.corpora import documents, lm_settings, write_pairs, write_texts
from tests.helpers import TINY, assert_same_run, metrics, saved_steps
from tests.processes import finish

LM, TOY = "--gin_file=configs/lm.gin", "--gin_file=configs/toy.gin"
RUN = "runs/lm"


def corpus(**settings):
    """640 tokens, which fill 5 batches of 8 rows of 16."""
    return lm_settings(write_texts("corpus.jsonl", documents([9] * 64)), LOG_PERIOD=1, **settings)


def column(name, run=RUN):
    return [row[name] for row in metrics(run)]


@pytest.mark.slow
@pytest.mark.parametrize("length", [{"TRAIN_EPOCHS": 1.2}, {"TRAIN_TOKENS": 7e2}])
def test_a_length_in_epochs_or_tokens_is_so_many_steps(cli, length):
    settings = corpus(LEARNING_RATE_DECAY="linear", WARMUP_STEPS=1)
    result = cli(LM, **settings, **length)
    cli(LM, "--model_dir=in_steps", **settings, TRAIN_STEPS=6)
    assert_same_run(RUN, "in_steps", 6)
    assert column("tokens") == [128 * step for step in range(1, 7)]
    assert column("epoch") == pytest.approx([step / 5 for step in range(1, 7)])
    assert "corpus.jsonl: 64 examples, 640 tokens, 1.20 passes" in result.err
    assert "768 tokens  epoch 1.20" in result.err
    assert f"raise {next(iter(length))} to go on" in cli(f"--model_dir={RUN}").err


@pytest.mark.slow
def test_padding_is_not_counted_and_a_resume_counts_on(cli):
    pairs = write_pairs("pairs.jsonl", documents([9] * 32))  # Each is 10 tokens, alone in its row.
    cli(LM, **lm_settings(pairs, LOG_PERIOD=2, TRAIN_TOKENS=160))
    cli(f"--model_dir={RUN}", devices=2, TRAIN_EPOCHS=1)
    cli(f"--model_dir={RUN}", TRAIN_STEPS=5)
    assert list(zip(column("step"), column("tokens"), strict=True)) == [
        (2, 160),
        (4, 320),
        (5, 400),
    ]


@pytest.mark.slow
def test_several_hosts_count_the_whole_batch(cli):
    sizes = np.random.default_rng(0).integers(2, 14, 90).tolist()
    settings = lm_settings(write_pairs("pairs.jsonl", documents(sizes)), LOG_PERIOD=1)
    cli(LM, **settings, TRAIN_EPOCHS=1)
    finish(2, LM, "--model_dir=two", **settings, TRAIN_EPOCHS=1)
    assert column("tokens", "two") == column("tokens")
    assert column("loss", "two") == pytest.approx(column("loss"), rel=1e-4)


def test_new_data_begins_its_own_epochs_and_adds_to_the_tokens(cli):
    cli(LM, **corpus(TRAIN_STEPS=2))
    smaller = write_texts("smaller.jsonl", documents([15] * 16))
    cli(f"--model_dir={RUN}", TRAIN_FILE=smaller, RESTART_DATA=True, TRAIN_EPOCHS=1)
    cli(f"--model_dir={RUN}", TRAIN_TOKENS=5 * 128)
    assert column("epoch") == pytest.approx([0.2, 0.4, 0.5, 1, 1.5])
    assert column("tokens") == [128 * step for step in range(1, 6)]


def test_the_summary_gives_each_sources_share_and_passes(cli):
    weights = {"corpus.jsonl": 3, write_texts("small.jsonl", documents([7] * 8)): 1}
    result = cli(LM, **corpus(TRAIN_FILE=weights, TRAIN_STEPS=4))
    assert "640 tokens, 75.0% of the tokens trained on, 0.60 passes" in result.err
    assert "64 tokens, 25.0% of the tokens trained on, 2.00 passes" in result.err


def test_arrays_have_epochs_and_no_tokens(cli):
    np.savez("x.npz", x=np.ones((20, 16), np.float32))
    settings = {"MIXTURE_OR_TASK_NAME": None, "TRAIN_FILE": "x.npz", "BATCH_SIZE": 8}
    assert "reads no tokens" in cli(TOY, status=2, **settings, TRAIN_TOKENS=100).err
    cli(TOY, **settings, TRAIN_EPOCHS=2)
    (row,) = metrics("runs/toy")
    assert (row["step"], row["epoch"], "tokens" in row) == (5, 2, False)


def test_a_task_of_unknown_size_has_tokens_and_no_epochs(cli):
    settings = TINY | {"MIXTURE_OR_TASK_NAME": "synthetic", "TASK_FEATURE_LENGTHS": {"targets": 16}}
    assert "Set TRAIN_TOKENS" in cli(LM, status=2, **settings, TRAIN_EPOCHS=1).err
    cli(LM, **settings, TRAIN_TOKENS=300)
    (row,) = metrics(RUN)
    assert (row["step"], row["tokens"], "epoch" in row) == (3, 384, False)


def test_two_lengths_are_refused(cli):
    result = cli(LM, status=2, TRAIN_STEPS=5, TRAIN_TOKENS=200_000_000_000)
    assert "TRAIN_STEPS = 5 and TRAIN_TOKENS = 2e+11 each give the run's length" in result.err


@pytest.mark.slow
def test_a_run_of_format_1_takes_a_length_in_tokens(cli):
    shutil.copytree(pathlib.Path(__file__).parents[2] / "format_1", ".", dirs_exist_ok=True)
    start = saved_steps("run")[-1]
    assert "is an estimate" in cli("--model_dir=run", TRAIN_TOKENS=128 * (start + 2)).err
    assert saved_steps("run")[-1] > start
    assert metrics("run")[-1]["tokens"] == pytest.approx(128 * (start + 2), rel=0.2)
