"""An experiment made ready on its devices: its graph and its layout, all checked."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from meshtrain.lowering import Lowering, Mesh
from meshtrain.planning.flops import training_flops
from meshtrain.planning.hardware import chip_of
from meshtrain.training.experiment import Experiment
from meshtrain.training.setup import Setup
from meshtrain.training.step import TrainStep


class Run(Setup):
    """No setting of its `experiment.parallelism` is `'auto'`."""

    def __init__(
        self,
        experiment: Experiment,
        training: bool,
        devices: Sequence[Any] | None = None,
        starts_over: bool = False,
    ) -> None:
        self.devices, given = list(devices or jax.devices()), experiment.parallelism
        super().__init__(experiment, self.devices[0].platform, starts_over)
        self.microbatches = int(given.microbatches)
        self.solution = ""  # What the planner chose, if it was asked.
        graph, layout = self.checked_graph(len(self.devices), training)
        self.lowering = Lowering(
            graph,
            Mesh(layout.mesh_shape, self.devices),
            layout.rules,
            layout.storage_rules,
            remat=given.remat,
            unroll=given.unroll,
            attention=given.attention,
            compiler_options=given.compiler_options,
        )
        self.check_unchanged("variables", self.variable_shapes)

    @functools.cached_property
    def train_step(self) -> TrainStep:
        e = self.experiment
        return TrainStep(self.lowering, e.update, self.microbatches, e.seed, e.debug_nans)

    @property
    def peak_seconds(self) -> float | None:
        """What a step's products would take at the devices' peak rate, if that is known."""
        chip = chip_of(self.devices[0], self.experiment.chips)
        if chip is None:
            return None
        flops = training_flops(self.lowering.graph) * self.microbatches
        return flops / (chip.flops * len(self.devices))

    @property
    def variable_shapes(self) -> dict[str, str]:
        return {v.name: str(v.shape) for v in self.lowering.graph.all_variables}
