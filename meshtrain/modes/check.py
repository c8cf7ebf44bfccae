"""The `check` mode: one step on one device and under the layout must agree."""

import collections
import dataclasses
from typing import Any

import jax
import numpy as np
from rich import filesize

from meshtrain.data.text.packing import Rows, join_rows
from meshtrain.language.errors import TrainingFailed, abridge
from meshtrain.lowering.collectives import collectives
from meshtrain.training import hosts
from meshtrain.training.run.experiment import Parallelism
from meshtrain.training.run.run import Run
from meshtrain.training.run.weights import initial_variables
from meshtrain.training.step.terms import scalars

_TOLERANCE = 1e-3
# A gradient that is zero in theory is all rounding, so it is held to the scale of the largest.
_NOISE_FLOOR = 1e-3


def check(run: Run) -> None:
    """Both sides compute in full float32, as 16 bits would hide a small mistake."""
    run.corpus.check_files(training=True)
    exact = dataclasses.replace(run.experiment, activation_dtype="float32", slice_dtype="float32")
    alone = Parallelism("batch:1", microbatches=exact.parallelism.microbatches)
    # A placement was checked against the run's own graph, whose types these are not.
    placement = run.placement and run.placement.model_copy(update={"graph": ""})
    split = Run(exact, True, run.devices, run.starts_over, placement)
    exact = dataclasses.replace(exact, parallelism=alone)
    whole = Run(exact, True, jax.local_devices()[:1], run.starts_over)
    rows = join_rows(list(run.corpus.stream(exact.batch_size, shards=1).read().values()))
    with jax.default_matmul_precision("highest"):
        expected, found = _results(whole, rows), _results(split, rows)

    floor = _NOISE_FLOOR * max(np.abs(x).max() for k, x in expected.items() if "gradient" in k)
    errors = {
        name: np.abs(found[name] - x).max() / max(np.abs(x).max(), floor, 1e-30)
        for name, x in expected.items()
    }
    print(f"One device against {run.lowering.mesh.shape}; each difference is relative:")
    for name, error in errors.items():
        print(f"  {error:8.1e}  {name}{'' if error <= _TOLERANCE else '  MISMATCH'}")
    print(_communication(run))
    if failed := [name for name, error in errors.items() if not error <= _TOLERANCE]:
        raise TrainingFailed(
            f"the check failed: {abridge(failed)} differ by over {_TOLERANCE:g}, or are not "
            "finite. Look for a jax_operation that is not a pure function of its inputs."
        )
    print("The outputs and the gradients agree.")


def _results(run: Run, rows: Rows) -> dict[str, np.ndarray]:
    step = run.train_step

    def results(variables: Any, batch: Any) -> dict[str, Any]:
        gradients, terms, after = step.gradients(variables, batch, 0)
        assigned = {f"new {name}": after[name] for name in run.lowering.graph.assignments}
        return scalars(terms) | assigned | {f"gradient of {k}": x for k, x in gradients.items()}

    batch = hosts.place(rows, {name: x.sharding for name, x in step.abstract_batch.items()})
    compiled = run.lowering.jit(results, out_shardings=run.lowering.sharding_of_split({}))
    return dict(jax.device_get(compiled(initial_variables(run), batch)))


def _communication(run: Run) -> str:
    if len(run.lowering.parts) > 1:
        return "Collectives are not listed for a step that runs on several meshes."
    counts: collections.Counter[tuple[str, tuple[int, ...], int]] = collections.Counter()
    for each in collectives(run.train_step.lower().compile()):
        counts[each.kind, each.sizes, each.bytes] += each.times
    lines = [
        f"  {count:5} x {kind:<19}{filesize.decimal(size):>10}  {list(sizes)}"
        for (kind, sizes, size), count in sorted(counts.items(), key=lambda c: -c[0][2] * c[1])
    ]
    return "\n".join(
        ["Collectives in a step, with their results on one device:", *(lines or ["  none"])]
    )
