"""The `plan` mode: what a step needs on given hardware, found with no weights and no data."""

import json
from collections.abc import Sequence
from typing import Any

from meshtrain.language import UserError
from meshtrain.planning.compiler import compile_step, target_devices
from meshtrain.planning.hardware import Hardware
from meshtrain.training.experiment import Experiment
from meshtrain.training.run import Run


def plan(experiment: Experiment, devices: Sequence[Any]) -> None:
    if experiment.hardware:
        hardware = Hardware.named(experiment.hardware, experiment.chips)
        if (target := target_devices(hardware)) is None:
            raise UserError(f"there is no compiler for {hardware.name} here; install the tpu extra")
        devices = target
    run = Run(experiment, training=True, devices=devices)
    verdict, layout = compile_step(run.train_step.lower()), run.lowering.layout
    given = {
        "mesh_shape": ",".join(f"{name}:{size}" for name, size in layout.mesh_shape),
        "layout": str(layout.rules),
        "storage_layout": str(layout.storage_rules),
        "remat": experiment.parallelism.remat,
        "microbatches": experiment.parallelism.microbatches,
        "compiled_peak_bytes": verdict.peak_bytes,
        "fits": verdict.compiled is not None,
    }
    parameters = sum(variable.shape.size for variable in run.lowering.graph.all_variables)
    text = json.dumps({"parameters": parameters, "plans": [given]}, indent=2)
    run.folder.write("plan.json", text + "\n")
    print(text)
