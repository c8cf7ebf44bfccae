"""An experiment's model, data and folder: all that does not depend on its devices."""

import contextlib
import dataclasses
import datetime
import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any

from etils import epath

from meshtrain.data.corpus import Corpus
from meshtrain.data.history import History
from meshtrain.data.text.tokenizer_files import CHAT_TEMPLATE_FILE, load_vocabulary
from meshtrain.data.text.vocabulary import Vocabulary
from meshtrain.language import Graph, UserError, VariableDType
from meshtrain.language.errors import differences, refuse
from meshtrain.language.features import Features, checked_features
from meshtrain.language.graph import BATCH
from meshtrain.lowering import LayoutRules
from meshtrain.lowering.sharding import checks
from meshtrain.lowering.sharding.layout import Layout
from meshtrain.lowering.sharding.mesh import device_count_faults, parse_mesh_shape
from meshtrain.models import Batch
from meshtrain.models.interface import architecture
from meshtrain.paths.buckets import is_in_bucket
from meshtrain.paths.names import find_files
from meshtrain.pretrained.reading import PublicCheckpoint
from meshtrain.training.run.experiment import Experiment
from meshtrain.training.storage.checkpoints import Checkpoint, Checkpoints
from meshtrain.training.storage.run_folder import RunFolder
from meshtrain.training.storage.saved_vocabulary import check_same_vocabulary, saved_vocabulary

_MOST_SPARE_ROWS = 1024  # Public checkpoints pad their tables, but not by more than this.

logger = logging.getLogger(__name__)


class Setup:
    """The model, the data and the folder, checked against each other.

    Making one reads no examples and writes nothing, so the planner can use it too.
    """

    def __init__(self, experiment: Experiment, platform: str, starts_over: bool) -> None:
        self.experiment, self.model, self.starts_over = experiment, experiment.model, starts_over
        self.folder = RunFolder(epath.Path(experiment.model_dir))
        self.checkpoints = Checkpoints(self.folder.checkpoints)
        if starts_over:
            self.checkpoints.steps = []
        self.check_unchanged("model", self.identity(self._saved.get("model")))
        activation = experiment.activation_dtype or ("float32" if platform == "cpu" else "bfloat16")
        self.dtype = VariableDType(experiment.master_dtype, experiment.slice_dtype, activation)
        self.features = checked_features(self.model.features(), type(self.model).__name__)
        self.corpus = Corpus(
            experiment.data,
            self.features,
            self._given_vocabulary(),
            experiment.seed,
            experiment.model_dir,
            self._history(),
            experiment.restart_data,
            self._chat_template,
        )
        if self._own_checkpoint:
            check_same_vocabulary(self._own_checkpoint, self.corpus)
        if experiment.pretrained:
            self._check_tokenizer_fills_the_model()

    def build(
        self,
        method: Callable[[Batch], Any],
        features: Features,
        size: int,
        training: bool,
        activation_dtype: str | None = None,
    ) -> tuple[Graph, Any]:
        """A new graph on which `method` has built, and what it returned."""
        dtype = VariableDType(
            self.dtype.master, self.dtype.slice, activation_dtype or self.dtype.activation
        )
        graph, lora = Graph(dtype), self.experiment.lora
        token_ids = self.corpus.token_ids if training else self.corpus.token_ids_for_inference
        with graph, lora.applied_to(graph) if lora else contextlib.nullcontext():
            return graph, method(Batch(features, size, training, token_ids))

    def checked_graph(self, device_count: int, training: bool) -> tuple[Graph, Layout]:
        """The graph of the loss on one microbatch, and its layout. Refuses all faults at once."""
        parallelism, batch_size = self.experiment.parallelism, self.experiment.batch_size
        mesh_shape = parse_mesh_shape(parallelism.mesh_shape, device_count)
        given_rules = parallelism.layout
        rules = LayoutRules(parallelism.default_layout if given_rules is None else given_rules)
        layout = Layout(mesh_shape, rules, LayoutRules(parallelism.storage_layout))
        faults = device_count_faults(mesh_shape, device_count)

        # The graph is built even for a batch that does not divide, to find its other faults.
        microbatches, batch_ways = int(parallelism.microbatches), layout.ways_of(BATCH)
        rounded = round_up(batch_size, batch_ways * microbatches)
        if training and rounded != batch_size:
            faults.append(_uneven_batch_fault(batch_size, microbatches, batch_ways))
        graph, _ = self.build(self.model.loss, self.features, rounded // microbatches, True)
        if lora := self.experiment.lora:
            lora.check_adapts(graph)

        if given_rules is None:
            rules = rules.restricted(checks.dimension_names(graph), mesh_shape)
            layout = dataclasses.replace(layout, rules=rules)
        # With several meshes, each is checked against its own operations as it is lowered.
        if not parallelism.submeshes:
            faults += checks.layout_faults(graph, layout)
        refuse(faults)
        return graph, layout

    def identity(self, saved: Mapping[str, str] | None = None) -> dict[str, str]:
        """What must stay the same for a checkpoint's weights to be this model's.

        That is its architecture, and where its first weights and its vocabulary came from. A path
        counts by its last name, so that folders can move. A path that only starts a run may be
        left unset later, and then counts as `saved`.
        """
        experiment = self.experiment
        paths = {
            "INITIAL_CHECKPOINT_PATH": experiment.initial_checkpoint_path,
            "VOCABULARY": experiment.data.vocabulary,
        }
        origins = {name: value for name, value in (saved or {}).items() if name in paths}
        origins |= {name: epath.Path(path).name for name, path in paths.items() if path}
        origins["PRETRAINED"] = _last_name(experiment.pretrained or "None")
        if lora := experiment.lora:
            origins |= {"LORA_RANK": str(lora.rank), "LORA_ALPHA": str(lora.alpha)}
        return origins | architecture(self.model, saved)

    @functools.cached_property
    def public_checkpoint(self) -> PublicCheckpoint:
        assert self.experiment.pretrained
        return PublicCheckpoint(self.experiment.pretrained)

    @functools.cached_property
    def initial_checkpoint(self) -> Checkpoint:
        return checkpoint_in(epath.Path(self.experiment.initial_checkpoint_path or ""))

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
        """Refuses a folder of another model: one whose metadata differs from `now` in a `part`."""
        if self._saved and (changes := differences(self._saved[part], now)):
            raise UserError(
                f"{self.folder.path} holds a different model, and is left as it is:\n{changes}\n"
                "Choose another folder with --model_dir, or use this run's own settings by "
                "passing --model_dir with no --gin_file. To replace it, train with --start_over."
            )

    def _history(self) -> History:
        if not (checkpoint := self._own_checkpoint):
            return History()
        saved, version = checkpoint.metadata, checkpoint.metadata["format_version"]
        if "began" not in saved:
            return History(
                saved["data"], version, version, datetime.date.fromtimestamp(checkpoint.saved_at)
            )
        date = datetime.date.fromisoformat(saved["began"]["date"])
        return History(saved["data"], version, saved["began"]["format"], date)

    def _chat_template(self) -> str | None:
        """The text of `CHAT_TEMPLATE`, unless that is the file that the run has its own copy of."""
        if not (name := self.experiment.data.chat_template):
            return None
        path, own_copy = epath.Path(name), self.folder.vocabulary / CHAT_TEMPLATE_FILE
        config = self.folder.read_config() if self._own_checkpoint and own_copy.exists() else ""
        if not path.exists() and path.name in config:
            return None
        text = find_files(name, "CHAT_TEMPLATE")[0].read_text(encoding="utf-8-sig")
        if repr(name) not in config:
            return text
        if text != own_copy.read_text(encoding="utf-8"):
            logger.warning(
                "%s has changed since the run began, so its copy is used: %s", name, own_copy
            )
        return None

    def _given_vocabulary(self) -> Vocabulary | None:
        """The run's own vocabulary, else VOCABULARY, else that of its first weights, if any."""
        experiment = self.experiment
        if self._own_checkpoint and (saved := saved_vocabulary(self._own_checkpoint)):
            return saved
        if experiment.data.vocabulary:
            return load_vocabulary(epath.Path(experiment.data.vocabulary))
        if experiment.pretrained:
            return self.public_checkpoint.vocabulary()
        if experiment.initial_checkpoint_path and not self._own_checkpoint:
            return saved_vocabulary(self.initial_checkpoint)
        return None

    def _check_tokenizer_fills_the_model(self) -> None:
        size = self.corpus.vocabulary.token_ids.size
        rows = self.experiment.data.vocab_size or 0  # The checkpoint's config has set this.
        if rows - size > _MOST_SPARE_ROWS:
            raise UserError(
                f"the tokenizer has {size} tokens, but {self.experiment.pretrained} has a "
                f"vocabulary of {rows}. Use the model's own tokenizer."
            )


def checkpoint_in(path: epath.Path) -> Checkpoint:
    """`INITIAL_CHECKPOINT_PATH` is one checkpoint, a folder of them, or a run."""
    if Checkpoint(path).exists():
        return Checkpoint(path)
    for checkpoints in map(Checkpoints, (RunFolder(path).checkpoints, path)):
        if checkpoints.steps:
            return checkpoints[checkpoints.steps[-1]]
    raise UserError(
        f"INITIAL_CHECKPOINT_PATH: there is no checkpoint in {path}. Name a run's folder "
        "or one of its checkpoints/<step> folders; for Hugging Face, set PRETRAINED."
    )


def _uneven_batch_fault(batch_size: int, microbatches: int, ways: int) -> str:
    multiple = ways * microbatches
    above = round_up(batch_size, multiple)
    nearest = " or ".join(str(size) for size in (above - multiple, above) if size)
    return (
        f"BATCH_SIZE = {batch_size} does not divide into {microbatches} microbatch(es), each split "
        f"over {ways} device(s). Sizes that work are multiples of {multiple}, such as {nearest}."
    )


def _last_name(pretrained: str) -> str:
    """A folder's last name, or a hub model's with its revision, which may have slashes too."""
    if pretrained.startswith("/") or is_in_bucket(pretrained):
        return epath.Path(pretrained).name
    model, at, revision = pretrained.partition("@")
    return epath.Path(model).name + at + revision


def round_up(size: int, multiple: int) -> int:
    """The least multiple of `multiple` that is at least `size`."""
    return (size + multiple - 1) // multiple * multiple
