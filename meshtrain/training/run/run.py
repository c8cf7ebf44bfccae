"""An experiment made ready on its devices: its graph and its layout, all checked."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from meshtrain.lowering import Lowering, Mesh
from meshtrain.lowering.multi_mesh import MeshLayout
from meshtrain.placement.segmented_step import SegmentedStep
from meshtrain.placement.submeshes import Placement, numbered, with_submeshes
from meshtrain.planning.cost.flops import training_flops
from meshtrain.planning.hardware.chips import chip_of
from meshtrain.training.run.experiment import Experiment
from meshtrain.training.run.setup import Setup
from meshtrain.training.step.train_step import TrainStep


class Run(Setup):
    """No setting of its `experiment.parallelism` is `'auto'`."""

    def __init__(
        self,
        experiment: Experiment,
        training: bool,
        devices: Sequence[Any] | None = None,
        starts_over: bool = False,
        placement: Placement | None = None,
    ) -> None:
        self.devices, given = list(devices or jax.devices()), experiment.parallelism
        super().__init__(experiment, self.devices[0].platform, starts_over)
        self.microbatches = int(given.microbatches)
        self.solution = ""  # What the planner chose, if it was asked.
        self.placement = placement or (Placement.read(given.placement) if given.placement else None)
        self.lowering = self._lower(training, self.placement)
        self.check_unchanged("variables", self.variable_shapes)

    @functools.cached_property
    def train_step(self) -> TrainStep:
        e = self.experiment
        kind: Any = SegmentedStep if len(self.lowering.parts) > 1 else TrainStep
        return kind(self.lowering, e.update, self.microbatches, e.seed, e.debug_nans)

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

    def _lower(self, training: bool, placement: Placement | None) -> Lowering:
        given = self.experiment.parallelism
        names = "remat", "unroll", "attention", "compiler_options"
        options = {name: getattr(given, name) for name in names}
        if placement:
            return placement.lower(self.checked_graph(1, training)[0], self.devices, **options)
        devices = numbered(self.devices, given.devices, "MESH_DEVICES")
        graph, layout = self.checked_graph(len(devices), training)
        main = MeshLayout(Mesh(layout.mesh_shape, devices), layout.rules, layout.storage_rules)
        if not given.submeshes:
            return Lowering(graph, *main, **options)
        return with_submeshes(
            graph, main, given.submeshes, self.devices, given.layout is None, **options
        )
