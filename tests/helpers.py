import json
import pathlib

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils import epath

from meshtrain.cli.flags import parse_flags
from meshtrain.cli.settings.config import load_config
from meshtrain.lowering.collectives import collectives as read_collectives
from meshtrain.paths.names import absolute
from meshtrain.training.run.run import Run
from meshtrain.training.storage.orbax_patches import patch_orbax

TINY = {"NUM_LAYERS": 2, "D_MODEL": 16, "NUM_HEADS": 4, "D_FF": 32, "BATCH_SIZE": 8}
TENSOR_PARALLEL = "heads:model,kv_heads:model,d_ff:model,vocab:model"
WORDS = "the cat dog bird sat ran flew on under near mat tree house red old big".split()  # noqa: SIM905

needs_triton = pytest.mark.skipif(jax.__version_info__ >= (0, 12, 2), reason="no Triton backend")


def slow(*values):
    """One case of a parametrised test, for the slow group."""
    return pytest.param(*values, marks=pytest.mark.slow)


def slow_except(cases, *quick):
    return [case if case in quick else slow(case) for case in cases]


def sentences(count, seed=0):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(WORDS, rng.integers(2, 9))) for _ in range(count)]


def write_lines(path, lines):
    pathlib.Path(path).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return str(path)


def metrics(run_folder, split="train"):
    lines = (epath.Path(run_folder) / "metrics.jsonl").read_text().splitlines()
    return [row for row in map(json.loads, lines) if row["split"] == split]


def losses(run_folder, split="train"):
    return [row["loss"] for row in metrics(run_folder, split)]


def saved_arrays(run_folder, step):
    """The variables and the slots, as Orbax alone reads them."""
    patch_orbax()
    handler, arrays = ocp.PyTreeCheckpointHandler(), {}
    for item in ("variables", "optimizer"):
        folder = epath.Path(absolute(str(run_folder))) / "checkpoints" / str(step) / item
        as_numpy = {k: ocp.RestoreArgs(np.ndarray) for k in handler.metadata(folder).tree}
        arrays |= handler.restore(folder, args=ocp.args.PyTreeRestore(restore_args=as_numpy))
    return arrays


def assert_same_run(first, second, step):
    assert losses(first) == losses(second)
    np.testing.assert_equal(saved_arrays(first, step), saved_arrays(second, step))


def snapshot(folder):
    return {p: p.read_bytes() for p in pathlib.Path(folder).rglob("*") if p.is_file()}


def make_experiment(*gin_files, **settings):
    settings = {"MIXTURE_OR_TASK_NAME": "synthetic", "MODEL_DIR": "never_written"} | settings
    flags = [f"--gin_file={name}" for name in gin_files]
    flags += [f"--gin.{name}={value}" for name, value in settings.items()]
    return load_config(parse_flags(flags))[0]


def make_run(*gin_files, devices=1, **settings):
    """A run on synthetic data that has touched no file. `devices` is a count or a list."""
    experiment = make_experiment(*gin_files, **settings)
    return Run(experiment, True, jax.devices()[:devices] if isinstance(devices, int) else devices)


def train_steps(run, batches):
    """The initial variables, each step's loss, and the last state."""
    step = run.train_step.executable()
    state = run.train_step.initial_state(run.lowering.initialize())
    initial, values = jax.tree.map(np.array, state.variables), []
    for batch in batches:
        state, logged = step(state, {name: batch[name] for name in run.train_step.abstract_batch})
        values.append(float(logged["loss"]))
    return initial, values, state


def teacher_forced(model, batch):
    """The logits of a whole pass, with their labels and which of those count."""
    hidden, labels, counts = model.teacher_forced(batch)
    return model.head(hidden, batch), labels, counts


def synthetic_batches(run, count):
    stream = run.corpus.stream(run.experiment.batch_size, shards=1)
    return [stream.read()[0] for _ in range(count)]


def collectives(compiled, kind):
    """The sizes of each result of one kind of collective in a compiled program."""
    return [each.sizes for each in read_collectives(compiled) if each.kind == kind]


def saved_steps(run_folder):
    return sorted(int(path.name) for path in (epath.Path(run_folder) / "checkpoints").iterdir())


def cut(path, size):
    pathlib.Path(path).write_bytes(pathlib.Path(path).read_bytes()[:size])
