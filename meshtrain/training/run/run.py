"""An experiment made ready on its devices: its graph and its layout, all checked."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from meshtrain.language import Dimension, UserError
from meshtrain.language.features import token_features
from meshtrain.language.graph import BATCH
from meshtrain.lowering import Lowering, Mesh
from meshtrain.lowering.multi_mesh import MeshLayout, MultiMeshLowering
from meshtrain.lowering.offload import OFFLOADS
from meshtrain.lowering.sharding.mesh import is_stand_in
from meshtrain.placement.submeshes import Placement, numbered, with_submeshes
from meshtrain.planning.cost.flops import training_flops
from meshtrain.planning.hardware.chips import chip_of
from meshtrain.training import hosts
from meshtrain.training.inference.benchmarks import Benchmarks
from meshtrain.training.inference.evaluation import Evaluator, SetEvaluator
from meshtrain.training.inference.preparing import Preparation
from meshtrain.training.kernel_trial import trials, try_kernels
from meshtrain.training.model import weights
from meshtrain.training.model.definition import Definition
from meshtrain.training.model.loaded import LoadedModel
from meshtrain.training.model.packed import as_held
from meshtrain.training.model.sources import WeightSources
from meshtrain.training.run.experiment import Experiment
from meshtrain.training.run.setup import Setup
from meshtrain.training.run.stepping_down import Names, stepping_down
from meshtrain.training.step.interface import Arrays, Step
from meshtrain.training.step.segmented_step import SegmentedStep
from meshtrain.training.step.train_step import TrainStep
from meshtrain.training.storage.checksums import array_checksums

Compiled = TypeVar("Compiled")

_LONGEST_TRIAL = 4096


class Run(Setup):
    """An experiment whose model is built and lowered. None of its settings is still `'auto'`.

    Args:
        training: Whether `BATCH_SIZE` must divide evenly over the devices and microbatches.
        starts_over: Whether to act as if the run's folder were empty.
        placement: In place of the file that `PLACEMENT` names.

    Attributes:
        loaded: The model that is trained.
        frozen: The method's other models, by role.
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
        self._offloaded = OFFLOADS[parallelism.offload]
        self.solution = ""  # What the planner chose, if it was asked.
        self.placement = placement
        if placement is None and parallelism.placement:
            self.placement = Placement.read(parallelism.placement)
        self._lower = self._checked_lowering(training)
        self.lowering = self._lower(Names())
        self.loaded = self._load(self.definition, self.sources, scope="")
        self.frozen = {
            role: self._load(x.definition, x.sources or self.sources, x.scope)
            for role, x in self.loss.frozen.items()
        }
        # Without its method, a model lacks any variable that the method had.
        self.check_unchanged("variables", self.variable_shapes, may_have_more=not training)
        if not is_stand_in(self.devices[0]):
            self._lower_with(stepping_down(self.lowering, self._lower, self._try_kernels)[0])

    def initial_variables(self) -> Arrays:
        """Those of the training step at step 0."""
        return weights.initial_variables(self.loaded) | self.frozen_variables()

    def frozen_variables(self) -> Arrays:
        """Those of the frozen models, by their names in the training step."""
        arrays: Arrays = {}
        for role, model in self.frozen.items():
            arrays |= {model.scope + name: x for name, x in self._weights_of(role).items()}
        saved = self._saved.get("frozen_models", {})
        for role, checksum in self.frozen_checksums(arrays).items() if saved else ():
            if saved.get(role, checksum) != checksum:
                raise UserError(
                    f"the {role} has other weights than when {self.folder.path} was trained. Name "
                    "those again, or start a new run from here with INITIAL_CHECKPOINT_PATH."
                )
        return arrays

    def frozen_checksums(self, variables: Arrays) -> dict[str, int]:
        """In bfloat16, as an accelerator holds them, so that a run can move to one and back."""

        def checksum(name: str) -> int:
            is_codes = variables[name].dtype.itemsize == 1
            x = variables[name] if is_codes else variables[name].astype("bfloat16")
            return array_checksums({name: x})[name]

        return {role: sum(map(checksum, x.names)) % 2**32 for role, x in self.frozen.items()}

    def _weights_of(self, role: str) -> Arrays:
        model = self.frozen[role]
        if not model.names:
            return {}
        if model.sources is not self.sources:
            return weights.trained_variables(model)[1]
        if not self.sources.start and "INITIAL_CHECKPOINT_PATH" in self._saved.get("model", ()):
            raise UserError(f"the {role} is the run's first weights; set INITIAL_CHECKPOINT_PATH")
        first, like = weights.first_weights(self.loaded), model.abstract(model.variables)

        def read(names: Iterable[str]) -> Arrays:
            """One at a time, since the trained model's dtype may be twice as wide."""
            return {name: first.variables([name])[name].astype(like[name].dtype) for name in names}

        return as_held(model, read, like)

    def prepared(
        self, rows: Mapping[str, Any], variables: Arrays, step: int, is_logged: bool = False
    ) -> dict[str, Any]:
        """The step's arrays, after the method's work on the host.

        Args:
            rows: The data's arrays: on the devices, or whole on every host.
        """
        sizes = self.experiment.batch_size, self.microbatches
        batch = Preparation(
            self.loaded, self.loss, rows, variables, step, *sizes, is_logged
        ).batch()
        return {name: batch[name] for name in self.train_step.abstract_batch}

    def placed(self, batch: Mapping[str, Any]) -> Arrays:
        """The same with all of them on the devices."""
        wanted = self.train_step.abstract_batch.items()
        on_host = {name: x.sharding for name, x in wanted if isinstance(batch[name], np.ndarray)}
        return {**batch, **hosts.place(batch, on_host)}

    def evaluators(self, training: bool = True) -> list[Evaluator]:
        """Benchmarks take the place of the config's own task, unless the run trains on that."""
        data, names = self.experiment.data, self.experiment.benchmarks
        benchmarks = [Benchmarks(self.loaded, names, data.max_eval_examples)] if names else []
        if benchmarks and not (training or self.checkpoints.steps or data.task or data.eval_file):
            return [*benchmarks]
        sets = [SetEvaluator(self.loaded, self.loss, x) for x in self.corpus.eval_sets()]
        return [*sets, *benchmarks]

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
        self._lower_with(lowering)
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
        return {name: str(x.shape) for name, x in self.loaded.variables.items()}

    def _load(self, definition: Definition, sources: WeightSources, scope: str) -> LoadedModel:
        others = tuple(x.scope for x in self.loss.frozen.values() if x.scope != scope)
        variables, experiment = self.lowering.graph.variables, self.experiment
        names = [x for x in variables if x.startswith(scope) and not x.startswith(others)]
        rows = experiment.eval_batch_size or math.ceil(experiment.batch_size / self.microbatches)
        return LoadedModel(definition, self.lowering, sources, names, scope, experiment.seed, rows)

    def _try_kernels(self, lowering: Lowering) -> None:
        """Inference allows rows as long as the model does, and is tried on shorter ones."""
        shorter = {
            name: dataclasses.replace(x, length=Dimension(x.length.name, _LONGEST_TRIAL))
            for name, x in token_features(self.loss.features).items()
            if x.length.size > _LONGEST_TRIAL
        }
        if shorter and not self.experiment.trains and any(trials(lowering)):
            rows, features = self.loaded.row_multiple, {**self.loss.features, **shorter}
            lowering = lowering.with_graph(
                self.definition.build(self.loss, features, rows, True)[0]
            )
        try_kernels(lowering)

    def _lower_with(self, lowering: Lowering) -> None:
        self.lowering = lowering
        for model in self.loaded, *self.frozen.values():
            model.lower_with(lowering)

    def _step_of(self, lowering: Lowering) -> Step:
        experiment = self.experiment
        arguments = experiment.update, self.microbatches, experiment.seed, experiment.debug_nans
        if isinstance(lowering, MultiMeshLowering):
            return SegmentedStep(lowering, *arguments)
        is_real = "targets_segments" if self.loss.rollouts else None
        return TrainStep(lowering, *arguments, "optimizer" in self._offloaded, is_real)

    def _checked_lowering(self, training: bool) -> Callable[[Names], Lowering]:
        """Builds the graph. Returns a function that lowers it, without what has been refused."""
        parallelism = self.experiment.parallelism
        lower: Callable[..., Lowering]
        if self.placement:
            graph, layout = self.checked_graph(device_count=1, training=training)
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
        self.microbatches = self.microbatches_under(layout.ways_of(BATCH))
        return lambda refused: lower(
            remat=parallelism.remat,
            **parallelism.unplanned,
            compiler_options=parallelism.compiler_options,
            offload_activations="activations" in self._offloaded,
            refused=refused,
        )
