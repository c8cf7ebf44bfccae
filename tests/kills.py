"""Kills a run with SIGKILL at random moments, and compares its end with an unbroken run's.

Usage: python -m tests.kills [KILLS]
"""

import multiprocessing
import os
import pathlib
import random
import sys
import tempfile
import time

from meshtrain.cli.main import main
from tests.helpers import TINY, assert_same_run, sentences, write_lines

# Each start is forked from a process that has done the imports, which are most of its time.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["meshtrain.training.loop.train", "meshtrain.data.tf.seqio_tasks"])


def train_quietly(flags, environment):
    os.environ.update(environment)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    sys.exit(main(flags))


def start(flags, run):
    process = CONTEXT.Process(
        target=train_quietly, args=([*flags, f"--model_dir={run}"], dict(os.environ))
    )
    process.start()
    return process


def kill_repeatedly(folder, kills, seed=0):
    """Returns what the kills left: how many saves were half done, and the steps to resume from."""
    rng, run, steps = random.Random(seed), folder / "killed", 5 * kills + 12
    settings = TINY | {
        "TRAIN_FILE": write_lines(folder / "train.txt", sentences(300)),
        "EVAL_FILE": write_lines(folder / "eval.txt", sentences(5, seed=1)),
        "NUM_LAYERS": 1,
        "VOCAB_SIZE": 64,
        "TASK_FEATURE_LENGTHS": {"targets": 24},
        "DROPOUT_RATE": 0.1,
        "DATA_SHARDS": 2,
        "TRAIN_STEPS": steps,
        "LOG_PERIOD": 1,
        "EVAL_PERIOD": steps // 2,
        "CHECKPOINT_PERIOD": 3,
        "KEEP_CHECKPOINTS": 2,
    }
    flags = ["--gin_file=configs/lm.gin", *(f"--gin.{k}={v}" for k, v in settings.items())]

    def latest():
        return max(
            (int(x.name) for x in run.glob("checkpoints/*") if x.name.isdecimal()), default=0
        )

    def changes():
        log = run / "log.txt"
        return {"starting": log.exists() and log.stat().st_size, "saved": latest()}

    during_saves, resumed_from = 0, set()
    for index in range(kills):
        # After a save come the removal of an old one, some steps, and the next save.
        moment = "starting" if index % 3 == 1 else "saved"
        before, process = changes()[moment], start(flags, run)
        while changes()[moment] == before and process.is_alive():
            time.sleep(0.005)
        time.sleep(rng.uniform(0, 0.3))
        assert process.is_alive()
        process.kill()
        process.join()
        during_saves += moment == "saved" and any(run.glob("checkpoints/*tmp*"))
        resumed_from.add(latest())
    for process in [start(flags, run), start(flags, folder / "unbroken")]:
        process.join()
        assert process.exitcode == 0
    assert_same_run(run, folder / "unbroken", steps)
    return during_saves, sorted(resumed_from)


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 30
    with tempfile.TemporaryDirectory() as scratch:
        cut, places = kill_repeatedly(pathlib.Path(scratch), count)
    print(f"{count} kills, {cut} during a save, resumed from the steps {places}")
    print("The weights, the slots and the losses are those of the unbroken run.")
