"""An experiment made ready: its data, its graph and its layout, all checked."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from etils import epath

from meshtrain.data.corpus import Corpus
from meshtrain.data.vocabulary import Vocabulary, load_vocabulary
from meshtrain.language import Graph, UserError, VariableDType
from meshtrain.language.errors import refuse
from meshtrain.language.features import Features
from meshtrain.language.graph import BATCH
from meshtrain.lowering import LayoutRules, Lowering, Mesh, checks
from meshtrain.lowering.layout import Layout
from meshtrain.lowering.mesh import device_count_faults, parse_mesh_shape
from meshtrain.models import Batch
from meshtrain.models.interface import architecture
from meshtrain.training.checkpoints import Checkpoints
from meshtrain.training.experiment import Experiment
from meshtrain.training.run_folder import RunFolder
from meshtrain.training.step import Arrays, TrainStep


class Run:
    """Making one reads no examples and writes nothing."""

    def __init__(
        self, experiment: Experiment, training: bool, devices: Sequence[Any] | None = None
    ) -> None:
        self.experiment, self.model = experiment, experiment.model
        self.devices = list(devices or jax.devices())
        self.folder = RunFolder(epath.Path(experiment.model_dir))
        self.checkpoints = Checkpoints(self.folder.checkpoints)
        on_cpu = self.devices[0].platform == "cpu"
        activation = experiment.activation_dtype or ("float32" if on_cpu else "bfloat16")
        self.dtype = VariableDType(experiment.master_dtype, experiment.slice_dtype, activation)
        self.features = self.model.features()
        self.corpus = Corpus(
            experiment.data, self.features, self._given_vocabulary(), experiment.seed
        )
        self.lowering = self._lower(training)

    def build(
        self, method: Callable[[Batch], Any], features: Features, size: int, training: bool
    ) -> tuple[Graph, Any]:
        """A new graph on which `method` has built, and what it returned."""
        with Graph(self.dtype) as graph:
            return graph, method(Batch(features, size, training, self.corpus.token_ids))

    @functools.cached_property
    def train_step(self) -> TrainStep:
        e = self.experiment
        return TrainStep(
            self.lowering, e.optimizer, e.parallelism.microbatches, e.clip_norm, e.seed
        )

    @property
    def identity(self) -> dict[str, str]:
        """What must stay the same for a checkpoint's weights to be this model's."""
        variables = self.lowering.graph.all_variables
        return architecture(self.model) | {f"variable {v.name}": str(v.shape) for v in variables}

    def check_same_model(self, step: int) -> None:
        if changes := differences(self.checkpoints.metadata(step)["model"], self.identity):
            raise UserError(
                f"{self.folder.path} holds a different model, and is left as it is:\n{changes}\n"
                "Choose another folder with --model_dir, or use this run's own settings by "
                "passing --model_dir with no --gin_file."
            )

    def trained_variables(self) -> tuple[int, Arrays]:
        """The step and the variables to evaluate or predict with."""
        step = self.checkpoints.choose(self.experiment.checkpoint_step)
        self.check_same_model(step)
        variables = self.lowering.graph.variables
        abstract = {name: self.lowering.abstract(v.value) for name, v in variables.items()}
        return step, self.checkpoints.restore_variables(step, abstract)

    def _given_vocabulary(self) -> Vocabulary | None:
        data = self.experiment.data
        # A folder with no checkpoint holds no run yet, whatever an earlier attempt left there.
        if self.checkpoints.steps and self.folder.vocabulary.exists():
            return load_vocabulary(self.folder.vocabulary)
        return load_vocabulary(epath.Path(data.vocabulary)) if data.vocabulary else None

    def _lower(self, training: bool) -> Lowering:
        """Lowers the loss on one microbatch, or refuses with every fault of mesh and layout."""
        given, batch_size = self.experiment.parallelism, self.experiment.batch_size
        mesh_shape = parse_mesh_shape(given.mesh_shape, len(self.devices))
        rules = LayoutRules(given.default_layout if given.layout is None else given.layout)
        layout = Layout(mesh_shape, rules, LayoutRules(given.storage_layout))
        faults = device_count_faults(mesh_shape, len(self.devices))

        ways = layout.ways_of(BATCH)
        multiple = ways * given.microbatches
        rounded = round_up(batch_size, multiple)
        if training and rounded != batch_size:
            sizes = " or ".join(str(size) for size in (rounded - multiple, rounded) if size)
            faults.append(
                f"BATCH_SIZE = {batch_size} does not divide into {given.microbatches} "
                f"microbatch(es), each split over {ways} device(s). Sizes that work are multiples "
                f"of {multiple}, such as {sizes}."
            )
        graph, _ = self.build(self.model.loss, self.features, rounded // given.microbatches, True)
        if given.layout is None:
            rules = rules.restricted(checks.dimension_names(graph), mesh_shape)
        refuse(faults + checks.layout_faults(graph, dataclasses.replace(layout, rules=rules)))
        mesh = Mesh(mesh_shape, self.devices)
        return Lowering(
            graph, mesh, rules, given.storage_layout, remat=given.remat, unroll=given.unroll
        )


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def differences(saved: dict[str, Any], now: dict[str, Any], limit: int = 6) -> str:
    """A line for each entry that has changed, or nothing if none has."""
    lines = [
        f"  {name}: saved as {saved.get(name, 'absent')}, now {now.get(name, 'absent')}"
        for name in saved | now
        if saved.get(name) != now.get(name)
    ]
    rest = [f"  and {len(lines) - limit} more"] if len(lines) > limit else []
    return "\n".join(lines[:limit] + rest)
