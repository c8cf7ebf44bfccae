"""An experiment made ready on its devices: its graph and its layout, all checked."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax

from meshtrain.lowering import Lowering, Mesh
from meshtrain.lowering.multi_mesh import MeshLayout, MultiMeshLowering
from meshtrain.lowering.offload import OFFLOADS
from meshtrain.lowering.sharding.mesh import is_stand_in
from meshtrain.placement.submeshes import Placement, numbered, with_submeshes
from meshtrain.planning.cost.flops import training_flops
from meshtrain.planning.hardware.chips import chip_of
from meshtrain.training.run.experiment import Experiment
from meshtrain.training.run.kernel_trial import try_kernels
from meshtrain.training.run.setup import Setup
from meshtrain.training.run.stepping_down import Names, stepping_down
from meshtrain.training.step.interface import Step
from meshtrain.training.step.segmented_step import SegmentedStep
from meshtrain.training.step.train_step import TrainStep

Compiled = TypeVar("Compiled")


class Run(Setup):
    """An experiment whose model is built and lowered. None of its settings is still `'auto'`.

    Args:
        training: Whether `BATCH_SIZE` must divide evenly over the devices and microbatches.
        starts_over: Whether to act as if the run's folder were empty.
        placement: In place of the file that `PLACEMENT` names.
    """

    def __init__(
        self,
        experiment: Experiment,
        training: bool,
        devices: Sequence[Any] | None = None,
        starts_over: bool = False,
        placement: Placement | None = None,
    ) -> None:
        self.devices = list(devices or jax.devices())
        super().__init__(experiment, self.devices[0].platform, starts_over)
        parallelism = experiment.parallelism
        self.microbatches = int(parallelism.microbatches)
        self._offloaded = OFFLOADS[parallelism.offload]
        self.solution = ""  # What the planner chose, if it was asked.
        self.compiled: dict[Any, Any] = {}  # The functions that evaluation and prediction keep.
        self.placement = placement
        if placement is None and parallelism.placement:
            self.placement = Placement.read(parallelism.placement)
        self._lower = self._checked_lowering(training)
        self.lowering = self._lower(Names())
        self.check_unchanged("variables", self.variable_shapes)
        if not is_stand_in(self.devices[0]):
            self.lowering, _ = stepping_down(self.lowering, self._lower, try_kernels)

    @functools.cached_property
    def train_step(self) -> Step:
        return self._step_of(self.lowering)

    def compile_step(self, compile: Callable[[Step], Compiled]) -> Compiled:
        """Calls `compile` on the training step, with the best kernels and options that it takes.

        If the compiler refuses one, the run has another `lowering` and `train_step` afterwards.
        """

        def attempt(lowering: Lowering) -> tuple[Step, Compiled]:
            if lowering is self.lowering:
                return self.train_step, compile(self.train_step)
            if not lowering.mesh.is_stand_in:
                try_kernels(lowering)
            step = self._step_of(lowering)
            return step, compile(step)

        lowering, (self.train_step, compiled) = stepping_down(self.lowering, self._lower, attempt)
        if lowering is not self.lowering:
            self.lowering = lowering
            self.compiled.clear()
        return compiled

    @property
    def train_steps(self) -> int:
        """The step that training ends with."""
        assert self.experiment.train_steps, "`set_train_steps` comes first"
        return self.experiment.train_steps

    def set_train_steps(self, steps: int) -> None:
        """Gives the run its length in steps, once the data has shown what that is."""
        self.experiment = self.experiment.lasting(steps)
        vars(self).pop("train_step", None)  # It holds the schedules.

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
        return {name: str(x.shape) for name, x in self.lowering.graph.variables.items()}

    def _step_of(self, lowering: Lowering) -> Step:
        experiment = self.experiment
        arguments = experiment.update, self.microbatches, experiment.seed, experiment.debug_nans
        if isinstance(lowering, MultiMeshLowering):
            return SegmentedStep(lowering, *arguments)
        return TrainStep(lowering, *arguments, "optimizer" in self._offloaded)

    def _checked_lowering(self, training: bool) -> Callable[[Names], Lowering]:
        """Builds the graph. Returns a function that lowers it, without what has been refused."""
        parallelism = self.experiment.parallelism
        lower: Callable[..., Lowering]
        if self.placement:
            graph, _ = self.checked_graph(device_count=1, training=training)
            lower = functools.partial(self.placement.lower, graph, self.devices)
        else:
            devices = numbered(self.devices, parallelism.devices, "MESH_DEVICES")
            graph, layout = self.checked_graph(len(devices), training)
            main = MeshLayout(Mesh(layout.mesh_shape, devices), layout.rules, layout.storage_rules)
            lower = functools.partial(Lowering, graph, *main)
            if submeshes := parallelism.submeshes:
                has_default_rules = parallelism.layout is None
                arguments = graph, main, submeshes, self.devices, has_default_rules
                lower = functools.partial(with_submeshes, *arguments)
        return lambda refused: lower(
            remat=parallelism.remat,
            **parallelism.unplanned,
            compiler_options=parallelism.compiler_options,
            offload_activations="activations" in self._offloaded,
            refused=refused,
        )
