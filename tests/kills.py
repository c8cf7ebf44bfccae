"""Kills a run with SIGKILL at random moments, and compares its end with an unbroken run's.

Usage: python -m tests.kills [KILLS]

Half of the kills are of a run on the token store, and half of one on a seqio mixture. Each start
draws its number of hosts and its mesh anew.
"""

import multiprocessing
import os
import pathlib
import random
import sys
import tempfile
import time

import numpy as np

from meshtrain.cli.main import main
from tests.helpers import TINY, losses, metrics, saved_arrays, sentences, write_lines
from tests.processes import free_port

# Each start is forked from a process that has done the imports, which are most of its time.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["meshtrain.training.loop.train", "meshtrain.data.seqio.tasks"])

# The number of hosts, each one's devices, and the mesh.
ONE_DEVICE = (1, 1, "batch:1")
MACHINES = [ONE_DEVICE, (1, 2, "model:2"), (1, 4, "batch:2,model:2")]
MACHINES += [(2, 1, "batch:2"), (2, 2, "batch:2,model:2")]

SETTINGS = TINY | {
    "NUM_LAYERS": 1,
    "TASK_FEATURE_LENGTHS": {"targets": 24},
    "DROPOUT_RATE": 0.1,
    "DATA_SHARDS": 2,
    "LOG_PERIOD": 1,
    "EVAL_PERIOD": 40,
    "CHECKPOINT_PERIOD": 3,
    "KEEP_CHECKPOINTS": 2,
    "LEARNING_RATE": 1e-4,  # A higher one would magnify the meshes' differences in rounding.
}
MIXTURE = """
import seqio

for name in "ab":
    seqio.TaskRegistry.add(
        name,
        seqio.TextLineDataSource({{"train": f"{folder}/{{name}}.txt"}}),
        {{"targets": seqio.Feature(seqio.ByteVocabulary())}},
        [
            seqio.map_over_dataset(lambda line: {{"targets": line}}),
            seqio.preprocessors.tokenize,
            seqio.preprocessors.append_eos,
        ],
    )
seqio.MixtureRegistry.add("both", [("a", 3), ("b", 1)])
"""


def store_flags(folder):
    train = write_lines(folder / "train.txt", sentences(300))
    evaluation = write_lines(folder / "eval.txt", sentences(5, seed=1))
    return [f"--gin.TRAIN_FILE={train}", f"--gin.EVAL_FILE={evaluation}", "--gin.VOCAB_SIZE=64"]


def mixture_flags(folder):
    for seed, name in enumerate("ab"):
        write_lines(folder / f"{name}.txt", sentences(200, seed))
    (folder / "mixed.py").write_text(MIXTURE.format(folder=folder))
    return ["--module_import=mixed", "--gin.MIXTURE_OR_TASK_NAME=both"]


def train_quietly(flags, environment, folder):
    os.environ.update(environment)
    os.chdir(folder)
    os.dup2(os.open("errors.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    os.dup2(2, 1)
    sys.exit(main(flags))


def start(flags, run, machine, steps):
    hosts, devices, mesh = machine
    flags = [*flags, f"--model_dir={run}", f"--cpu_devices={devices}"]
    flags += [f"--gin.MESH_SHAPE={mesh}", f"--gin.TRAIN_STEPS={steps}"]
    cluster = [f"--coordinator_address=127.0.0.1:{free_port()}", f"--process_count={hosts}"]
    processes = []
    for index in range(hosts):
        own = [*cluster, f"--process_index={index}"] if hosts > 1 else []
        arguments = [*flags, *own], dict(os.environ), run.parent
        processes.append(CONTEXT.Process(target=train_quietly, args=arguments))
        processes[-1].start()
    return processes


def latest_step(run):
    return max((int(x.name) for x in run.glob("checkpoints/*") if x.name.isdecimal()), default=0)


def kill_repeatedly(folder, kills, data_flags=store_flags, machines=(ONE_DEVICE,), seed=0):
    """Trains `folder/killed` through the kills, and `folder/unbroken` to the same step.

    Returns how many kills left a save half done, and the steps that were resumed from.
    """
    rng, run = random.Random(seed), folder / "killed"
    flags = ["--gin_file=configs/lm.gin", *data_flags(folder)]
    flags += [f"--gin.{name}={value}" for name, value in SETTINGS.items()]

    def changes():
        log = run / "log.txt"
        return {"starting": log.exists() and log.stat().st_size, "saved": latest_step(run)}

    during_saves, resumed_from = 0, set()
    for index in range(kills):
        # After a save come the removal of an old one, some steps, and the next save.
        moment = "starting" if index % 3 == 1 else "saved"
        before, hosts = changes()[moment], start(flags, run, rng.choice(machines), 10**6)
        while changes()[moment] == before and all(host.is_alive() for host in hosts):
            time.sleep(0.005)
        time.sleep(rng.uniform(0, 0.3))
        were_alive = all(host.is_alive() for host in hosts)
        for host in rng.sample(hosts, len(hosts)):
            host.kill()
            host.join()
        assert were_alive, (folder / "errors.txt").read_text()[-3000:]
        during_saves += moment == "saved" and any(run.glob("checkpoints/*tmp*"))
        resumed_from.add(latest_step(run))
    steps = latest_step(run) + 12
    for (host,) in [start(flags, x, ONE_DEVICE, steps) for x in (run, folder / "unbroken")]:
        host.join()
        assert host.exitcode == 0, (folder / "errors.txt").read_text()[-3000:]
    return during_saves, sorted(resumed_from)


def report(data_flags, kills):
    with tempfile.TemporaryDirectory() as scratch:
        folder = pathlib.Path(scratch)
        during_saves, places = kill_repeatedly(folder, kills, data_flags, MACHINES)
        runs, steps = (folder / "killed", folder / "unbroken"), latest_step(folder / "killed")
        assert [row["step"] for row in metrics(runs[0])] == list(range(1, steps + 1))
        killed, unbroken = (np.array(losses(run)) for run in runs)
        np.testing.assert_allclose(killed, unbroken, atol=1e-4)
        ours, theirs = (saved_arrays(run, steps) for run in runs)
        for name in theirs:
            np.testing.assert_allclose(ours[name], theirs[name], atol=1e-4, err_msg=name)
    print(f"{data_flags.__name__}: {kills} kills, {during_saves} of them during a save.")
    print(f"  It resumed from {len(places)} different steps, and ended at step {steps}.")
    print(f"  Each loss is within {np.abs(killed - unbroken).max():.0e} of the unbroken run's.")
    print(f"  One batch's differs from the next one's by {np.median(abs(np.diff(unbroken))):.0e}.")


if __name__ == "__main__":
    for data in store_flags, mixture_flags:
        report(data, int(sys.argv[1]) // 2 if sys.argv[1:] else 100)
