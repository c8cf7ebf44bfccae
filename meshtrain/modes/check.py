"""The `check` mode: one step on one device and under the layout must agree."""

import collections
import dataclasses
import logging
from typing import Any

import jax
import numpy as np
from rich import filesize

from meshtrain.data.rows.packing import Rows, join_rows
from meshtrain.language.errors import TrainingFailed, abridge
from meshtrain.lowering.collectives import collectives
from meshtrain.modes.job import Job
from meshtrain.training.run.experiment import Parallelism
from meshtrain.training.run.run import Run
from meshtrain.training.step.terms import scalars

_TOLERANCE = 1e-3
# A gradient that is zero in theory is all rounding, so it is held to the scale of the largest.
_NOISE_FLOOR = 1e-3

logger = logging.getLogger(__name__)


def main(job: Job) -> None:
    run = job.ready_run(training=True)
    run.corpus.check_files(training=True)
    on_one_device, under_layout = _in_float32(run)
    by_shard = run.corpus.stream(run.data_batch_size, shards=1).read()
    rows = join_rows(list(by_shard.values()))
    logger.info("Compiling one step for one device, and one for the layout.")
    with jax.default_matmul_precision("highest"):
        batch = under_layout.prepared(rows, under_layout.initial_variables(), 0)
        errors = _relative_errors(_results(on_one_device, batch), _results(under_layout, batch))

    failed = [name for name, error in errors.items() if not error <= _TOLERANCE]  # Or is NaN.
    print(f"One device against {run.lowering.mesh.shape}; each difference is relative:")
    for name, error in errors.items():
        print(f"  {error:8.1e}  {name}{'  MISMATCH' if name in failed else ''}")
    print(_communication(run))
    if failed:
        raise TrainingFailed(
            f"the check failed: {abridge(failed)} differ by over {_TOLERANCE:g}, or are not "
            "finite. Look for a jax_operation that is not a pure function of its inputs."
        )
    print("The outputs and the gradients agree.")


def _in_float32(run: Run) -> tuple[Run, Run]:
    """The run on one device and under its layout, in float32: fewer bits hide small mistakes."""
    dtypes: Any = {"activation_dtype": "float32", "slice_dtype": "float32", "matmul_dtype": None}
    exact = dataclasses.replace(run.experiment, **dtypes)
    # A placement was checked against the run's own graph, whose types these are not.
    placement = run.placement and run.placement.model_copy(update={"graph": ""})
    under_layout = Run(exact, True, run.devices, run.starts_over, placement)
    no_mesh = Parallelism("batch:1", microbatches=under_layout.microbatches)
    alone = dataclasses.replace(exact, parallelism=no_mesh)
    return Run(alone, True, jax.local_devices()[:1], run.starts_over), under_layout


def _results(run: Run, rows: Rows) -> dict[str, np.ndarray]:
    """By label: the first step's loss, summaries, assigned variables and gradients."""
    step = run.train_step

    def results(variables: Any, batch: Any) -> dict[str, Any]:
        gradients, terms, after = step.gradients(variables, batch, 0)
        return {
            **scalars(terms),
            **{f"new {name}": after[name] for name in run.lowering.graph.assignments},
            **{f"gradient of {name}": x for name, x in gradients.items()},
        }

    variables = run.initial_variables()
    compiled = run.lowering.jit(results, out_shardings=run.lowering.sharding_of_split({}))
    return dict(jax.device_get(compiled(variables, run.placed(rows))))


def _relative_errors(
    expected: dict[str, np.ndarray], found: dict[str, np.ndarray]
) -> dict[str, float]:
    sizes = {label: np.abs(x).max() for label, x in expected.items()}
    largest_gradient = max(size for label, size in sizes.items() if "gradient" in label)
    floor = max(_NOISE_FLOOR * largest_gradient, 1e-30)
    return {
        label: np.abs(found[label] - x).max() / max(sizes[label], floor)
        for label, x in expected.items()
    }


def _communication(run: Run) -> str:
    """The compiled step's collectives, those that move most first."""
    if len(run.lowering.parts) > 1:
        return "Collectives are not listed for a step that runs on several meshes."
    counts: collections.Counter[tuple[str, tuple[int, ...], int]] = collections.Counter()
    for collective in collectives(run.train_step.lower().compile()):
        counts[collective.kind, collective.sizes, collective.bytes] += collective.times
    entries = [(count, kind, shape, size) for (kind, shape, size), count in counts.items()]
    entries.sort(key=lambda entry: entry[0] * entry[-1], reverse=True)
    lines = [
        f"  {count:5} x {kind:<19}{filesize.decimal(size):>10}  {list(shape)}"
        for count, kind, shape, size in entries
    ]
    title = "Collectives in a step, with their results on one device:"
    return "\n".join([title, *(lines or ["  none"])])
