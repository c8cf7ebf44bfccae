"""Kills a run with SIGKILL at random moments, and compares its end with an unbroken run's.

Usage: python -m tests.kills [KILLS] [SEED]
"""

import pathlib
import random
import sys
import tempfile
import time

from tests.helpers import TINY, assert_same_run, sentences, write_lines
from tests.processes import finish, hosts


def kill_repeatedly(folder, kills, seed):
    """Returns how many of the kills left a save half done."""
    rng, run, steps = random.Random(seed), folder / "killed", 16 * kills + 16
    settings = TINY | {
        "TRAIN_FILE": write_lines(folder / "train.txt", sentences(300)),
        "EVAL_FILE": write_lines(folder / "eval.txt", sentences(5, seed=1)),
        "VOCAB_SIZE": 64,
        "TASK_FEATURE_LENGTHS": {"targets": 24},
        "DROPOUT_RATE": 0.1,
        "DATA_SHARDS": 2,
        "TRAIN_STEPS": steps,
        "LOG_PERIOD": 1,
        "EVAL_PERIOD": 6,
        "CHECKPOINT_PERIOD": 4,
        "KEEP_CHECKPOINTS": 2,
    }
    config, during_saves = "--gin_file=configs/lm.gin", 0
    finish(1, config, f"--model_dir={folder / 'unbroken'}", **settings)
    for _ in range(kills):
        with hosts(1, config, f"--model_dir={run}", **settings) as (host,):
            # Most of a start is imports, where a kill can do no harm.
            moment, longest = rng.choice([("devices", 0.5), ("tokens/s", 0.1), ("tokens/s", 0.7)])
            host.wait_for(moment)
            time.sleep(rng.uniform(0, longest))
            assert host.process.poll() is None, host.output
        during_saves += any(run.glob("checkpoints/*tmp*"))
    finish(1, config, f"--model_dir={run}", **settings)
    assert_same_run(run, folder / "unbroken", steps)
    return during_saves


if __name__ == "__main__":
    count, first_seed = [*map(int, sys.argv[1:]), *[30, 0][len(sys.argv) - 1 :]]
    with tempfile.TemporaryDirectory() as scratch:
        cut = kill_repeatedly(pathlib.Path(scratch), count, first_seed)
    print(
        f"{count} kills, {cut} during a save: the weights, slots and losses are the unbroken run's"
    )
