"""An experiment's model, data and folder: all that does not depend on its devices."""

import dataclasses
import datetime
import logging
import math
from collections.abc import Callable, Mapping

from etils import epath

from meshtrain.data.corpus import Corpus
from meshtrain.data.files.folders import find_files
from meshtrain.data.files.post_training import PromptFiles
from meshtrain.data.identity import DataIdentity, History
from meshtrain.data.settings import SYNTHETIC, Data
from meshtrain.data.text.tokenizer_files import CHAT_TEMPLATE_FILE, load_vocabulary
from meshtrain.data.text.vocabulary import Vocabulary
from meshtrain.language import Graph, UserError, VariableDType
from meshtrain.language.errors import differences, located, refuse
from meshtrain.language.features import checked_features, token_features
from meshtrain.language.graph import BATCH
from meshtrain.language.shapes import round_up
from meshtrain.layers.eight_bit_products import EightBitProducts
from meshtrain.layers.lora import LoRA
from meshtrain.layers.packed_kernels import PackedKernels
from meshtrain.layers.transforms import Freeze
from meshtrain.lowering import LayoutRules
from meshtrain.lowering.sharding import checks
from meshtrain.lowering.sharding.layout import Layout
from meshtrain.lowering.sharding.mesh import device_count_faults, parse_mesh_shape
from meshtrain.methods import OwnLoss
from meshtrain.models.interface import architecture
from meshtrain.models.text.text_model import TextModel
from meshtrain.paths.buckets import is_in_bucket
from meshtrain.planning.hardware.chips import Chip
from meshtrain.training.model.definition import Definition
from meshtrain.training.model.loss import FrozenModel, TrainingLoss
from meshtrain.training.model.sources import WeightSources
from meshtrain.training.run.experiment import Experiment
from meshtrain.training.storage.checkpoints import Checkpoints
from meshtrain.training.storage.run_folder import RunFolder
from meshtrain.training.storage.saved_vocabulary import (
    check_same_vocabulary,
    have_same_ids,
    saved_vocabulary,
)

_MOST_SPARE_ROWS = 1024  # Public checkpoints pad their tables, but not by more than this.
_TOKENS_THAT_FILL = (1024, 4096)  # A CPU, and an accelerator.

logger = logging.getLogger(__name__)


class Setup:
    """The model, the data and the folder, checked against each other.

    Making one reads no examples and writes nothing, so the planner can use it too.
    """

    def __init__(self, experiment: Experiment, platform: str, starts_over: bool) -> None:
        self.experiment, self.model, self.starts_over = experiment, experiment.model, starts_over
        self._platform = platform
        self.folder = RunFolder(epath.Path(experiment.model_dir))
        self.checkpoints = Checkpoints(self.folder.checkpoints)
        if starts_over:
            self.checkpoints.steps = []
        self.sources = WeightSources(
            self.checkpoints,
            experiment.checkpoint_step,
            experiment.retention,
            experiment.pretrained,
            experiment.initial_checkpoint_path,
            experiment.new_variables,
        )
        self._own_checkpoint = self.sources.own_checkpoint
        self._saved = self._own_checkpoint.metadata if self._own_checkpoint else {}
        self.lora = experiment.lora
        if self.lora and not self._history().is_strict:  # Such a run has no adapters on experts.
            self.lora = dataclasses.replace(self.lora, adapts_experts=False)
        self._transforms = [*filter(None, [self.lora]), Freeze(experiment.update.frozen_variables)]
        self.check_unchanged("model", self.identity(self._saved.get("model")))
        activation = experiment.activation_dtype or ("float32" if platform == "cpu" else "bfloat16")
        self.dtype = VariableDType(experiment.master_dtype, experiment.slice_dtype, activation)
        if experiment.frozen_dtype and self.lora and not experiment.new_variables:
            self.dtype = dataclasses.replace(self.dtype, slice=self._frozen_dtype.slice)

        method = experiment.method or OwnLoss()
        names = method.frozen_models()
        stored = {
            role: self._stored(role, x, platform) for role, x in names.items() if x is not None
        }
        checked_features(self.model.features(), type(self.model).__name__)
        self.loss = TrainingLoss(method, self.model, frozen={})
        self.corpus = Corpus(
            self._data_for(self.loss),
            checked_features(self.loss.data_features, type(method).__name__),
            self._given_vocabulary(stored),
            experiment.seed,
            experiment.model_dir,
            self._history(),
            experiment.restart_data,
            self._chat_template,
        )
        encoder = self.corpus.encoder
        self.definition = Definition(self.model, encoder, self.dtype, self._transforms)
        first = [EightBitProducts(experiment.matmul_dtype)] if experiment.matmul_dtype else []
        packs = _every_kernel if self.packs_everything else self.definition.freezes
        self.definition = self.definition.with_first(*first, *self._packing(packs))
        frozen = {role: stored.get(role) or self._as_it_began(role) for role in names}
        self.loss = TrainingLoss(method, self.model, frozen)
        if self._own_checkpoint:
            check_same_vocabulary(self._own_checkpoint, encoder)
        if experiment.pretrained:
            self._check_tokenizer_fills_the_model()
        for role, other in stored.items():
            theirs = other.definition.encoder
            if (
                encoder.token_ids
                and theirs.token_ids
                and not have_same_ids(theirs.tokenizer, encoder.tokenizer)
            ):
                raise UserError(f"the {role}, {names[role]}, has another tokenizer than this run")

    @property
    def data_batch_size(self) -> int:
        """The rows of the data in one batch."""
        return self.experiment.batch_size // self.loss.rows_per_example

    @property
    def packs_everything(self) -> bool:
        """Whether `FROZEN_DTYPE` is given to a model that is only read, and was trained without."""
        experiment = self.experiment
        is_new = experiment.frozen_dtype not in (None, self._saved.get("frozen_dtype"))
        if is_new and self._saved and experiment.method and not experiment.trains:
            raise UserError(
                "a run with a METHOD is evaluated with the FROZEN_DTYPE that it was trained with. "
                "To evaluate its model packed, export it, and name that in PRETRAINED."
            )
        return is_new and not (experiment.trains or experiment.method)

    @property
    def starts_with_adapters(self) -> bool:
        """Whether its LoRA goes on from that of another run, and so does not start at zero."""
        if self._saved:
            return self._saved["began"].get("with_adapters", False)
        if not (self.lora and self.experiment.initial_checkpoint_path):
            return False
        before = LoRA.from_record(self.sources.initial_checkpoint.metadata["model"])
        return bool(before and before.recorded() == self.lora.recorded())

    def training_graph(self, rows: int) -> Graph:
        """The graph of the loss on so many rows."""
        graph, _ = self.definition.build(self.loss, self.loss.features, rows, training=True)
        for transform in self.definition.transforms:
            transform.check(graph)
        is_packed = any(variable.packing for variable in graph.all_variables)
        experiment = self.experiment
        if experiment.frozen_dtype and (experiment.trains or experiment.method) and not is_packed:
            raise UserError(
                "FROZEN_DTYPE packs frozen dense layers, and there are none. Set LORA_RANK or "
                "FROZEN_VARIABLES, or leave it unset."
            )
        return graph

    def checked_graph(self, device_count: int, training: bool) -> tuple[Graph, Layout]:
        """The graph of the loss on one microbatch, and its layout. Refuses all faults at once."""
        parallelism, batch_size = self.experiment.parallelism, self.experiment.batch_size
        mesh_shape = parse_mesh_shape(parallelism.mesh_shape, device_count)
        given_rules = parallelism.layout
        rules = LayoutRules(parallelism.default_layout if given_rules is None else given_rules)
        layout = Layout(mesh_shape, rules, LayoutRules(parallelism.storage_layout))
        faults = device_count_faults(mesh_shape, device_count)

        # The graph is built even for a batch that does not divide, to find its other faults.
        batch_ways = layout.ways_of(BATCH)
        microbatches = self.microbatches_under(batch_ways)
        rounded = round_up(batch_size, batch_ways * microbatches)
        if training and rounded != batch_size:
            faults.append(_uneven_batch_fault(batch_size, microbatches, batch_ways))
        graph = self.training_graph(rounded // microbatches)

        if given_rules is None:
            rules = rules.restricted(checks.dimension_names(graph), mesh_shape)
            layout = dataclasses.replace(layout, rules=rules)
        # With several meshes, each is checked against its own operations as it is lowered.
        if not parallelism.submeshes:
            faults += checks.layout_faults(graph, layout)
        refuse(faults)
        return graph, layout

    def microbatches_under(self, batch_ways: int) -> int:
        """`MICROBATCHES`. With None, the most that leave each device enough tokens to be busy."""
        if (chosen := self.experiment.parallelism.microbatches) is not None:
            return int(chosen)
        rows = math.ceil(self.experiment.batch_size / batch_ways)
        length = sum(x.length.size for x in token_features(self.loss.given_features).values())
        most = rows * length // _TOKENS_THAT_FILL[self._platform != "cpu"]
        return max((x for x in range(1, min(rows, most) + 1) if rows % x == 0), default=1)

    def warn_of_no_gain(self, chip: Chip | None) -> None:
        """Says so if `MATMUL_DTYPE` costs precision and buys no speed."""
        dtype = self.experiment.matmul_dtype
        if dtype and (chip.flops_in(dtype) <= chip.flops if chip else self._platform == "cpu"):
            faster = [x for x in ("float8", "int8") if chip and chip.flops_in(x) > chip.flops]
            logger.warning(
                "MATMUL_DTYPE = %r gains nothing on %s, which has no faster products in it. The "
                "rounding still applies.%s",
                dtype,
                chip.name if chip else "a CPU",
                f" It has them in {faster[0]!r}." if faster else "",
            )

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
        for transform in self._transforms:
            origins |= transform.recorded()
        return origins | architecture(self.model, saved)

    def check_unchanged(self, part: str, now: dict[str, str], may_have_more: bool = False) -> None:
        """Refuses a folder of another model: one whose metadata differs from `now` in a `part`."""
        saved = {
            name: x
            for name, x in self._saved.get(part, now).items()
            if name in now or not may_have_more
        }
        if changes := differences(saved, now):
            raise UserError(
                f"{self.folder.path} holds a different model, and is left as it is:\n{changes}\n"
                "Choose another folder with --model_dir, or use this run's own settings by "
                "passing --model_dir with no --gin_file. To replace it, train with --start_over."
            )

    def _data_for(self, loss: TrainingLoss) -> Data:
        experiment, data = self.experiment, loss.method.data(self.experiment.data)
        if not loss.rollouts:
            return data
        if experiment.batch_size % (samples := loss.rows_per_example):
            raise UserError(
                f"BATCH_SIZE = {experiment.batch_size} counts completions, so it must be a "
                f"multiple of NUM_SAMPLES = {samples}"
            )
        if data.task_name not in (None, SYNTHETIC):
            raise UserError("a METHOD that samples reads its prompts from files; set TRAIN_FILE")
        if experiment.train_tokens:
            raise UserError(
                "the samples' lengths are not known, so set TRAIN_STEPS or TRAIN_EPOCHS"
            )
        if data.weight_changes and loss.steps_per_batch > 1:
            raise UserError("weights by step in TRAIN_FILE need NUM_ITERATIONS = 1")
        return dataclasses.replace(data, files=PromptFiles.like(data.files), pack=False)

    def _as_it_began(self, role: str) -> FrozenModel:
        """The model with its first weights. Adapters that start at zero are left out."""
        has_own = self.starts_with_adapters
        transforms = [x for x in self._transforms if x is not self.lora or has_own]
        definition = Definition(self.model, self.corpus.encoder, self._frozen_dtype, transforms)
        definition = definition.with_first(*self._packing(_every_kernel))
        return FrozenModel(_scope(role), definition, shares=self.definition.freezes)

    def _packing(self, packs: Callable[[str], bool]) -> list[PackedKernels]:
        dtype = self.experiment.frozen_dtype
        return [PackedKernels(dtype, packs)] if dtype else []

    def _stored(self, role: str, name: str, platform: str) -> FrozenModel:
        """A frozen model that is another run's, or a public one. It reads this run's rows."""
        assert self.experiment.find_model
        with located(f"the {role}"):
            experiment, in_its_config = self.experiment.find_model(name)
            with in_its_config():
                other = Setup(experiment.model_alone, platform, starts_over=False)
        model = other.model
        if isinstance(model, TextModel) and isinstance(self.model, TextModel):
            model = dataclasses.replace(model, lengths=self.model.lengths)
        definition = dataclasses.replace(other.definition, model=model, dtype=self._frozen_dtype)
        if self.experiment.frozen_dtype:  # In place of its own.
            kept = [x for x in definition.transforms if not isinstance(x, PackedKernels)]
            transforms = [*self._packing(_every_kernel), *kept]
            definition = dataclasses.replace(definition, transforms=transforms)
        return FrozenModel(_scope(role), definition, other.sources, in_its_config)

    @property
    def _frozen_dtype(self) -> VariableDType:
        """Weights that are only ever read in bfloat16 need be no wider."""
        activation = self.dtype.activation
        stored = activation if activation == "bfloat16" else self.dtype.slice
        return VariableDType(stored, stored, activation)

    def _history(self) -> History:
        if not (saved := self._saved):
            return History()
        identity, began = DataIdentity.model_validate(saved["data"]), saved["began"]
        date = datetime.date.fromisoformat(began["date"])
        return History(identity, saved["format_version"], began["format"], date)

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

    def _given_vocabulary(self, frozen: Mapping[str, FrozenModel]) -> Vocabulary | None:
        """The run's own, else VOCABULARY, else that of its first weights or of a frozen model."""
        experiment = self.experiment
        if self._own_checkpoint and (saved := saved_vocabulary(self._own_checkpoint)):
            return saved
        if experiment.data.vocabulary:
            return load_vocabulary(epath.Path(experiment.data.vocabulary))
        if experiment.pretrained:
            return self.sources.public_checkpoint.vocabulary()
        if experiment.initial_checkpoint_path and not self._own_checkpoint:
            return saved_vocabulary(self.sources.initial_checkpoint)
        encoders = (other.definition.encoder for other in frozen.values())
        return next((x.tokenizer for x in encoders if x.token_features), None)

    def _check_tokenizer_fills_the_model(self) -> None:
        size = self.corpus.encoder.tokenizer.token_ids.size
        rows = self.experiment.data.vocab_size or 0  # The checkpoint's config has set this.
        if rows - size > _MOST_SPARE_ROWS:
            raise UserError(
                f"the tokenizer has {size} tokens, but {self.experiment.pretrained} has a "
                f"vocabulary of {rows}. Use the model's own tokenizer."
            )


def _every_kernel(name: str) -> bool:
    return True


def _scope(role: str) -> str:
    return f"frozen_{role}/"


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
