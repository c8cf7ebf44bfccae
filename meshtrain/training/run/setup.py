"""An experiment's model, data and folder: all that does not depend on its devices."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from etils import epath

from meshtrain.data.corpus import Corpus
from meshtrain.data.files.buckets import is_in_bucket
from meshtrain.data.text.tokenizer_files import load_vocabulary
from meshtrain.data.text.vocabulary import Vocabulary
from meshtrain.language import Graph, UserError, VariableDType
from meshtrain.language.errors import differences, refuse
from meshtrain.language.features import Features
from meshtrain.language.graph import BATCH
from meshtrain.lowering import LayoutRules
from meshtrain.lowering.sharding import checks
from meshtrain.lowering.sharding.layout import Layout
from meshtrain.lowering.sharding.mesh import device_count_faults, parse_mesh_shape
from meshtrain.models import Batch
from meshtrain.models.interface import architecture
from meshtrain.pretrained.reading import PublicCheckpoint
from meshtrain.training.run.experiment import Experiment
from meshtrain.training.storage.checkpoints import Checkpoint, Checkpoints
from meshtrain.training.storage.run_folder import RunFolder
from meshtrain.training.storage.saved_vocabulary import check_same_vocabulary, saved_vocabulary

_MOST_SPARE_ROWS = 1024  # Public checkpoints pad their tables, but not by more than this.


class Setup:
    """Making one reads no examples and writes nothing."""

    def __init__(self, experiment: Experiment, platform: str, starts_over: bool) -> None:
        self.experiment, self.model, self.starts_over = experiment, experiment.model, starts_over
        self.folder = RunFolder(epath.Path(experiment.model_dir))
        self.checkpoints = Checkpoints(self.folder.checkpoints)
        if starts_over:
            self.checkpoints.steps = []
        self.check_unchanged("model", self.identity(self._saved.get("model")))
        activation = experiment.activation_dtype or ("float32" if platform == "cpu" else "bfloat16")
        self.dtype = VariableDType(experiment.master_dtype, experiment.slice_dtype, activation)
        self.features = self.model.features()
        self.corpus = Corpus(
            experiment.data, self.features, self._given_vocabulary(), experiment.seed
        )
        if self._own_checkpoint:
            check_same_vocabulary(self._own_checkpoint, self.corpus)
        if experiment.pretrained:
            self._check_tokenizer_fills_the_model()

    def build(
        self, method: Callable[[Batch], Any], features: Features, size: int, training: bool
    ) -> tuple[Graph, Any]:
        """A new graph on which `method` has built, and what it returned."""
        with Graph(self.dtype) as graph:
            return graph, method(Batch(features, size, training, self.corpus.token_ids))

    def checked_graph(self, device_count: int, training: bool) -> tuple[Graph, Layout]:
        """The loss on one microbatch and its layout; or a refusal, with every fault of those."""
        given, batch_size = self.experiment.parallelism, self.experiment.batch_size
        mesh_shape = parse_mesh_shape(given.mesh_shape, device_count)
        microbatches = int(given.microbatches)
        rules = LayoutRules(given.default_layout if given.layout is None else given.layout)
        layout = Layout(mesh_shape, rules, LayoutRules(given.storage_layout))
        faults = device_count_faults(mesh_shape, device_count)

        ways = layout.ways_of(BATCH)
        multiple = ways * microbatches
        rounded = round_up(batch_size, multiple)
        if training and rounded != batch_size:
            sizes = " or ".join(str(size) for size in (rounded - multiple, rounded) if size)
            faults.append(
                f"BATCH_SIZE = {batch_size} does not divide into {microbatches} "
                f"microbatch(es), each split over {ways} device(s). Sizes that work are multiples "
                f"of {multiple}, such as {sizes}."
            )
        graph, _ = self.build(self.model.loss, self.features, rounded // microbatches, True)
        if given.layout is None:
            rules = rules.restricted(checks.dimension_names(graph), mesh_shape)
        layout = dataclasses.replace(layout, rules=rules)
        # With several meshes, each is checked against its own operations as it is lowered.
        refuse(faults + ([] if given.submeshes else checks.layout_faults(graph, layout)))
        return graph, layout

    def identity(self, saved: Mapping[str, str] | None = None) -> dict[str, str]:
        """What must stay the same for a checkpoint's weights to be this model's.

        A path counts by its last name, so that folders can move. What only starts a run may be
        left out later.
        """
        e = self.experiment
        starts = {
            "INITIAL_CHECKPOINT_PATH": e.initial_checkpoint_path,
            "VOCABULARY": e.data.vocabulary,
        }
        origins = {name: value for name, value in (saved or {}).items() if name in starts}
        origins |= {name: epath.Path(path).name for name, path in starts.items() if path}
        origins["PRETRAINED"] = _last_name(e.pretrained or "None")
        return origins | architecture(self.model, saved)

    @functools.cached_property
    def public_checkpoint(self) -> PublicCheckpoint:
        assert self.experiment.pretrained
        return PublicCheckpoint(self.experiment.pretrained)

    @functools.cached_property
    def initial_checkpoint(self) -> Checkpoint:
        """`INITIAL_CHECKPOINT_PATH` is one checkpoint, a folder of them, or a run."""
        path = epath.Path(self.experiment.initial_checkpoint_path or "")
        if Checkpoint(path).exists():
            return Checkpoint(path)
        for checkpoints in map(Checkpoints, (RunFolder(path).checkpoints, path)):
            if checkpoints.steps:
                return checkpoints[checkpoints.steps[-1]]
        raise UserError(
            f"INITIAL_CHECKPOINT_PATH: there is no checkpoint in {path}. Name a run's folder "
            "or one of its checkpoints/<step> folders; for Hugging Face, set PRETRAINED."
        )

    @property
    def _own_checkpoint(self) -> Checkpoint | None:
        """The one that `CHECKPOINT_STEP` numbers, or else the latest, if the run has any."""
        steps, wanted = self.checkpoints.steps, self.experiment.checkpoint_step
        if isinstance(wanted, int) and wanted in steps:
            return self.checkpoints[wanted]
        return self.checkpoints[steps[-1]] if steps else None

    @property
    def _saved(self) -> dict[str, Any]:
        """What that checkpoint says of its run."""
        return self._own_checkpoint.metadata if self._own_checkpoint else {}

    def check_unchanged(self, part: str, now: dict[str, str]) -> None:
        """Refuses a folder whose checkpoints are of another model."""
        if self._saved and (changes := differences(self._saved[part], now)):
            raise UserError(
                f"{self.folder.path} holds a different model, and is left as it is:\n{changes}\n"
                "Choose another folder with --model_dir, or use this run's own settings by "
                "passing --model_dir with no --gin_file. To replace it, train with --start_over."
            )

    def _given_vocabulary(self) -> Vocabulary | None:
        """The tokenizer goes with the weights, unless VOCABULARY names one."""
        experiment = self.experiment
        if self._own_checkpoint and (saved := saved_vocabulary(self._own_checkpoint)):
            return saved
        if experiment.data.vocabulary:
            return load_vocabulary(epath.Path(experiment.data.vocabulary))
        if experiment.pretrained:
            return load_vocabulary(self.public_checkpoint.folder)
        if experiment.initial_checkpoint_path and not self._own_checkpoint:
            return saved_vocabulary(self.initial_checkpoint)
        return None

    def _check_tokenizer_fills_the_model(self) -> None:
        size, rows = self.corpus.vocabulary.token_ids.size, self.experiment.data.vocab_size or 0
        if rows - size > _MOST_SPARE_ROWS:
            raise UserError(
                f"the tokenizer has {size} tokens, but {self.experiment.pretrained} has a "
                f"vocabulary of {rows}. Use the model's own tokenizer."
            )


def _last_name(pretrained: str) -> str:
    """A folder's last name, or a hub model's with its revision, which may have slashes too."""
    if pretrained.startswith("/") or is_in_bucket(pretrained):
        return epath.Path(pretrained).name
    model, at, revision = pretrained.partition("@")
    return epath.Path(model).name + at + revision


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
