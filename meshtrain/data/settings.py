"""The data settings of a run."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import gin
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from meshtrain.data.files.array_files import ArrayFiles
from meshtrain.data.files.formats import FileFormat
from meshtrain.data.text.objectives import Continuation, Objective
from meshtrain.language.errors import UserError
from meshtrain.paths import Location, Locations

SYNTHETIC = "synthetic"

# Each source of a mixture, and its share of the tokens: always, or from each of some steps on.
_ByStep = Annotated[Mapping[NonNegativeInt, NonNegativeFloat], Field(min_length=1)]
Weights = Annotated[Mapping[Location, NonNegativeFloat | _ByStep], Field(min_length=1)]
NamedSets = Annotated[Mapping[str, Locations], Field(min_length=1)]


class SourceNames(NamedTuple):
    """One source of `TRAIN_FILE`: files that are read as one, and their weight by step."""

    patterns: list[str]
    weights: dict[int, float]

    def weight_at(self, step: int) -> float:
        """Its weight after so many steps. It is 0 before the first that is given."""
        start = max((x for x in self.weights if x <= step), default=None)
        return 0.0 if start is None else self.weights[start]


@gin.register
@dataclasses.dataclass(frozen=True)
class Data:
    """Where a run's examples come from, and how they become the model's rows.

    The training data is `train_file` or `task`, or with neither `default_task`. The shipped configs
    set the fields from the macros in capitals. docs/data.md has the formats and the tasks.

        Data(train_file="corpus/*.txt", files=TextFiles(), objective=Continuation())

    Attributes:
        task: A registered seqio task or mixture, or `synthetic` (MIXTURE_OR_TASK_NAME).
        default_task: The config's own task. It must have no vocabulary of its own.
        task_modules: Python modules to import, which register tasks.
        tfds_data_dir: Where TFDS keeps its data sets (TFDS_DATA_DIR).
        cache_dirs: Where seqio has cached the task, already tokenised (SEQIO_CACHE_DIRS).
        train_split: The task's split to train on.
        eval_split: The task's split to evaluate on.
        train_file: A file, a glob, a folder or a list of them to train on; a folder that
            `--mode=prepare` wrote; or a dict of such sources and their weights (TRAIN_FILE). A
            weight may be a dict from step to weight.
        eval_file: Files to evaluate on in place of the task's split, or a dict of such sets by
            their names (EVAL_FILE).
        files: How those files and `--input_file` are read, such as `TextFiles()`.
        objective: How text becomes the model's features, such as `FillMask()`. Arrays need none.
        vocabulary: A SentencePiece model, a `tokenizer.json` or a folder with one (VOCABULARY).
        vocab_size: The model's number of token ids (VOCAB_SIZE). By default it is the tokenizer's,
            or 1,024 for one that the run trains.
        metrics: Functions of (targets, predictions) for `eval_file`. A task has its own (METRICS).
        pack: Whether a training row may hold several examples.
        shards: How many shards the training stream has. It divides the batch size (DATA_SHARDS).
        max_eval_examples: Cuts each evaluation set to this many examples (MAX_EVAL_EXAMPLES).
        eval_stride: A language model is evaluated on windows of plain text that start this many
            tokens apart (EVAL_STRIDE). By default they do not overlap.
        chat_template: A Jinja file, in place of the tokenizer's chat template (CHAT_TEMPLATE).
        allow_dropped_parts: Whether to go on, with a warning, if the chat template leaves out a
            message, a tool call or the tools (ALLOW_DROPPED_PARTS).
    """

    task: str | None = None
    default_task: str | None = None
    task_modules: Sequence[str] = ()
    tfds_data_dir: Location | None = None
    cache_dirs: Sequence[Location] = ()
    train_split: str = "train"
    eval_split: str = "validation"
    train_file: Locations | Weights | None = None
    eval_file: Locations | NamedSets | None = None
    files: FileFormat = dataclasses.field(default_factory=ArrayFiles)
    objective: Objective | None = None
    vocabulary: Location | None = None
    vocab_size: PositiveInt | None = None
    metrics: Sequence[Callable[..., Any]] = ()
    pack: bool = True
    shards: PositiveInt | None = None
    max_eval_examples: PositiveInt | None = None
    eval_stride: PositiveInt | None = None
    chat_template: Location | None = None
    allow_dropped_parts: bool = False

    def __post_init__(self) -> None:
        if self.task and self.train_file:
            raise UserError(
                f"MIXTURE_OR_TASK_NAME = {self.task!r} and TRAIN_FILE both name the training "
                "data; set one of them to None"
            )
        for step in [0, *self.weight_changes] if self.train_file else ():
            if not any(source.weight_at(step) for source in self.train_sources):
                raise UserError(f"no source of TRAIN_FILE has a weight above 0 at step {step}")
        if self.cache_dirs and not self.task:
            raise UserError("SEQIO_CACHE_DIRS holds a task's cache, so set MIXTURE_OR_TASK_NAME")
        if self.eval_stride and not isinstance(self.objective, Continuation):
            raise UserError("EVAL_STRIDE is for a decoder-only language model; set it to None")
        if self.eval_stride and self.task == SYNTHETIC and not self.eval_file:
            raise UserError("EVAL_STRIDE slides over plain text; give EVAL_FILE, or set it to None")

    @property
    def task_name(self) -> str | None:
        """The task to train on, or None if the training data is files."""
        if self.train_file:
            return None
        return self.task or self.default_task

    @property
    def train_sources(self) -> list[SourceNames]:
        """`TRAIN_FILE`, in one form."""
        names = self.train_file
        if not isinstance(names, Mapping):
            return [SourceNames(_listed(names), {0: 1.0})] if names else []
        return [
            SourceNames([name], dict(weight) if isinstance(weight, Mapping) else {0: weight})
            for name, weight in names.items()
        ]

    @property
    def weight_changes(self) -> list[int]:
        """The steps after which a weight of `TRAIN_FILE` changes."""
        return sorted({step for source in self.train_sources for step in source.weights} - {0})

    @property
    def train_patterns(self) -> list[str]:
        return _listed(self.train_file)

    @property
    def eval_patterns(self) -> list[str]:
        return [pattern for patterns in self.eval_sets.values() for pattern in patterns]

    @property
    def eval_sets(self) -> dict[str | None, list[str]]:
        """`EVAL_FILE`, in one form. A single set has no name."""
        if isinstance(self.eval_file, Mapping):
            return {name: _listed(names) for name, names in self.eval_file.items()}
        return {None: _listed(self.eval_file)} if self.eval_file else {}


def _listed(names: str | Iterable[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())
