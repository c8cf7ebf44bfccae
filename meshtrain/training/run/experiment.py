"""The settings of a run: the root of what gin binds. docs/configuration.md describes each."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import gin
from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from meshtrain.data import Data
from meshtrain.language import UserError
from meshtrain.language.operations.eight_bits import MatmulType
from meshtrain.language.packing import PackedType
from meshtrain.language.patterns import Pattern
from meshtrain.layers.lora import LoRA
from meshtrain.lowering.compiler_options import Option
from meshtrain.lowering.kernels.attention import KernelName
from meshtrain.lowering.kernels.experts.kernels import ExpertKernelName
from meshtrain.methods import Method
from meshtrain.models import Model
from meshtrain.models.text.text_model import TextModel
from meshtrain.paths.names import Location, ModelName, absolute
from meshtrain.placement.submeshes import DeviceNumbers, PairsSetting, Submesh
from meshtrain.planning.hardware.chips import Chip
from meshtrain.planning.search.plans import Choices, PlanObjective
from meshtrain.training.step.update import Update
from meshtrain.training.storage.retention import Retention

AUTO = "auto"

_LENGTHS = ("train_steps", "train_epochs", "train_tokens")
_MESH_SETTINGS = ("mesh_shape", "layout", "storage_layout", "submeshes", "devices")

PLANNER_DEFAULTS = {
    "HARDWARE": None,
    "PRICE_PER_CHIP_HOUR": None,
    "DEADLINE_HOURS": None,
    "PLAN_OBJECTIVE": "time",
    "MAX_MESH_AXES": 3,
    "MAX_PLAN_COMPILES": 4,
    "DEVICE_MEMORY_BYTES": None,
    "PLACEMENT_SECONDS": 60,
    "TUNE_SECONDS": 600,
}

FloatType = Literal["float32", "bfloat16", "float16"]


@gin.register
@dataclasses.dataclass(frozen=True)
class Parallelism:
    """Settings that change speed and memory, and results only by rounding.

    Args:
        mesh_shape: The names and sizes of the mesh's axes. One size may be -1, for the devices that
            are left. With 'auto', the planner chooses.
        layout: Which axes split which dimensions, or 'auto'. With None it is `default_layout`.
        default_layout: The config's own rules. Those whose dimension or axis is absent are dropped.
        storage_layout: Further rules for variables and optimizer state at rest (FSDP), or 'auto'.
        microbatches: The parts of the batch that a step computes in turn, or 'auto'. With None, a
            device gets about 4,096 tokens at a time, or 1,024 if it is a CPU.
        remat: What each layer keeps for the backward pass: 'none' recomputes no product, and then
            come 'projections', 'attention', 'qkv' and 'full'. Or 'auto'.
        unroll: Whether to unroll the stacks of layers. With None, a GPU's training step does,
            and a CPU unrolls some.
        attention: Its kernel: 'auto', 'cudnn', 'triton', 'cudnn_masked', 'splash', 'splash_512',
            'blockwise' or 'plain'.
        expert_kernel: For the products of experts that drop no token: 'auto', 'triton', 'tokamax',
            'megablox', 'ragged_dot' or 'loop'.
        compiler_options: XLA's options, over meshtrain's own. A value of None drops one.
        objective: The planner looks for the least 'time' that fits, or the least 'memory'.
        max_mesh_axes: The most axes of a mesh that the planner makes.
        max_compiles: The most plans to compile, in turn, until one fits. With 0 none is proved.
        devices: The numbers of the main mesh's devices. With None it has them all.
        submeshes: Further meshes, each for a part of the model.
        placement: A file from `--mode=place`, which puts each operation on one device.
        offload: What waits in host memory: 'none', 'activations', 'optimizer', 'both' or 'auto'.
    """

    mesh_shape: PairsSetting = "batch:-1,model:1"
    layout: PairsSetting | None = None
    default_layout: PairsSetting = "batch:batch"
    storage_layout: PairsSetting = ""
    microbatches: PositiveInt | Literal["auto"] | None = 1
    remat: str = "none"
    unroll: bool | None = None
    attention: KernelName = "auto"
    compiler_options: Mapping[str, Option | None] = dataclasses.field(default_factory=dict)
    objective: PlanObjective = "time"
    max_mesh_axes: Annotated[int, Field(ge=1, le=5)] = 3
    max_compiles: NonNegativeInt = 4
    devices: DeviceNumbers | None = None
    submeshes: Sequence[Submesh] = ()
    placement: Location | None = None
    offload: Literal["none", "activations", "optimizer", "both", "auto"] = "none"
    expert_kernel: ExpertKernelName = "auto"

    def __post_init__(self) -> None:
        if self.free and (self.submeshes or self.devices):
            raise UserError(
                "the planner solves one mesh over all devices, "
                "so 'auto' cannot go with SUBMESHES or MESH_DEVICES"
            )
        if self.submeshes and self.offload != "none":
            raise UserError("OFFLOAD is for a step on one mesh; unset it, or SUBMESHES")
        if self.placement:
            self.check_is_for_placement()

    def check_is_for_placement(self) -> None:
        """Refuses the settings of a mesh, which a placement would ignore."""
        if self.offload != "none":
            raise UserError("OFFLOAD is for a step on one mesh, and not for a placement; unset it")
        changed = [name for name in _MESH_SETTINGS if not self._is_default(name)]
        if clashes := changed + self.free:
            raise UserError(
                f"a placement puts each operation whole on one device, so {clashes[0].upper()} "
                "would have no effect; leave it unset"
            )

    def _is_default(self, name: str) -> bool:
        value, default = getattr(self, name), getattr(Parallelism, name)
        return value == default or not (value or default)  # One empty value is as good as another.

    @property
    def unplanned(self) -> dict[str, Any]:
        """The settings that the planner takes as they are, by the names that a lowering has too."""
        return {name: getattr(self, name) for name in ("attention", "expert_kernel", "unroll")}

    @property
    def free(self) -> list[str]:
        """The names of the settings that are left to the planner.

        An unset layout is free whenever the mesh is, as the default rules name the mesh's axes.
        """
        free = [name for name in vars(Choices()) if getattr(self, name) == AUTO]
        if "mesh_shape" in free and self.layout is None:
            free.append("layout")
        return free


def _task(name: str) -> str:
    return absolute(name) if name.endswith(".yaml") else name


class StoredModel(NamedTuple):
    """The settings of another run or of a public checkpoint."""

    experiment: "Experiment"
    in_its_config: Callable[[], contextlib.AbstractContextManager[Any]]  # Binds them in gin.


@gin.register
@dataclasses.dataclass(frozen=True, kw_only=True)
class Experiment:
    """A whole run: its model, data, update and layout, and when to log, evaluate and save.

    Args:
        model: The model, as in `@MyModel()`.
        method: How it is trained, as in `@MyMethod()`. With None, on its own loss.
        data: Where the examples come from.
        update: How a batch's loss changes the variables.
        parallelism: How the work is split over the devices.
        model_dir: The run's folder, on a disk or in a bucket. `--model_dir` sets it too.
        batch_size: The rows in one step, over all the devices.
        eval_batch_size: The rows in one batch of evaluation. With None it is one microbatch.
        train_steps: The run ends after this step.
        train_epochs: The run ends after so many passes over the data.
        train_tokens: The run ends after so many tokens, padding apart.
        seed: Seeds the first weights, dropout, sampling and the order of the data.
        activation_dtype: What the model computes in. With None it is bfloat16 on accelerators and
            float32 on CPUs. With float16 the loss is scaled.
        master_dtype: The type of the variables in a checkpoint.
        slice_dtype: Their type on the devices. A 16-bit type is rounded stochastically.
        matmul_dtype: 'float8' or 'int8' for the large products of a training step. With None they
            are in `activation_dtype`.
        frozen_dtype: 'nf4' or 'int8' for the frozen dense layers, and those of a teacher or a
            reference. Given to a mode that does not train, it packs all of the model's.
        log_period: The steps between rows of the log. With 0, only the last step is logged.
        eval_period: The steps between evaluations. The last step is always evaluated.
        checkpoint_period: The steps between checkpoints. The last step is always saved.
        checkpoint_step: The checkpoint to evaluate, predict from or export: a step or 'best', or
            for `--mode=eval` also 'all'. With None it is the latest.
        retention: Which checkpoints stay.
        max_skipped_steps: The run stops once so many steps in a row were not finite.
        profile_steps: The first and the last step of a profiler trace, for TensorBoard.
        hardware: What to plan for, as in 'v5e-256'. Several, with commas between, are compared.
            With None it is the devices at hand.
        chips: Descriptions of chips that are not built in.
        device_memory_bytes: The memory that a plan may use on a device. With None it is the chip's.
        placement_seconds: How long `--mode=place` takes.
        restart_data: Lets a run whose data has changed keep its weights, and read from the start.
        debug_nans: Runs without `jit`, and names the source line of the first NaN.
        pretrained: A Hugging Face model's name or folder. It gives sizes, weights and tokenizer.
        initial_checkpoint_path: Another run, or one of its checkpoints, to take the weights from.
        new_variables: Regular expressions for the variables that PRETRAINED or
            INITIAL_CHECKPOINT_PATH need not hold. They start from scratch.
        ignored_config_fields: Unknown fields of PRETRAINED's config that cannot change its results.
        lora_rank: With a rank, only LoRA's adapters and any NEW_VARIABLES are trained.
        lora_alpha: An adapter's output is scaled by this over the rank. With None it is the rank.
        lora_variables: Regular expressions for the dense layers to adapt. With None, all.
        price_per_chip_hour: What you pay for a chip, or a dict of that by the chip's name.
        deadline_hours: A plan chooses the cheapest `HARDWARE` that ends the run within this time.
        wandb_project: The Weights & Biases project to log to.
        benchmarks: lm-eval's tasks to run at each evaluation: names, or paths of task files.
        tune_seconds: How long `--mode=tune` may take. It times one plan in any case.
    """

    model: Model
    method: Method | None = None
    data: Data
    update: Update
    parallelism: Parallelism = dataclasses.field(default_factory=Parallelism)
    model_dir: Location
    batch_size: PositiveInt
    eval_batch_size: PositiveInt | None = None
    train_steps: PositiveInt | None = None
    train_epochs: PositiveFloat | None = None
    train_tokens: PositiveFloat | None = None
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    activation_dtype: FloatType | None = None
    master_dtype: FloatType = "float32"
    slice_dtype: FloatType = "float32"
    matmul_dtype: MatmulType | None = None
    frozen_dtype: PackedType | None = None
    log_period: NonNegativeInt = 100
    eval_period: NonNegativeInt = 1000
    checkpoint_period: NonNegativeInt = 1000
    checkpoint_step: NonNegativeInt | Literal["best", "all"] | None = None
    retention: Retention = dataclasses.field(default_factory=Retention)
    max_skipped_steps: PositiveInt = 3
    profile_steps: Annotated[Sequence[PositiveInt], Field(min_length=2, max_length=2)] | None = None
    hardware: str | Sequence[str] | None = None
    chips: Sequence[Chip] = ()
    device_memory_bytes: PositiveFloat | None = None
    placement_seconds: PositiveFloat = 60.0
    restart_data: bool = False
    debug_nans: bool = False
    pretrained: ModelName | None = None
    initial_checkpoint_path: Location | None = None
    new_variables: Sequence[Pattern] = ()
    ignored_config_fields: Sequence[str] = ()
    lora_rank: PositiveInt | None = None
    lora_alpha: PositiveFloat | None = None
    lora_variables: Annotated[Sequence[Pattern], Field(min_length=1)] | None = None
    price_per_chip_hour: PositiveFloat | Mapping[str, PositiveFloat] | None = None
    deadline_hours: PositiveFloat | None = None
    wandb_project: Annotated[str, Field(min_length=1)] | None = None
    benchmarks: Sequence[Annotated[str, Field(min_length=1), AfterValidator(_task)]] = ()
    tune_seconds: PositiveFloat = 600.0
    # No setting: the reader of the gin files gives this, for the method's frozen models.
    find_model: Callable[[str], StoredModel] | None = None
    trains: bool = True  # No setting either. It is false in a mode that changes no weight.

    def __post_init__(self) -> None:
        self._check_has_one_length()
        first, last = self.profile_steps or (1, 1)
        if not first <= last <= (self.train_steps or last):
            raise UserError(
                f"PROFILE_STEPS = {self.profile_steps} must be a first and a last step, "
                f"up to TRAIN_STEPS = {self.train_steps}"
            )
        if (self.lora_alpha or self.lora_variables) and not self.lora_rank:
            raise UserError("LORA_ALPHA and LORA_VARIABLES have no effect without LORA_RANK")
        if self.pretrained and self.initial_checkpoint_path:
            raise UserError(
                "PRETRAINED and INITIAL_CHECKPOINT_PATH both give the first weights; set one"
            )

    @property
    def lora(self) -> LoRA | None:
        """The run's adapters, if it has any. `NEW_VARIABLES` are trained whole beside them."""
        if not self.lora_rank:
            return None
        alpha = self.lora_alpha or self.lora_rank
        return LoRA(self.lora_rank, float(alpha), self.lora_variables, self.new_variables)

    @property
    def with_the_longest_rows(self) -> "Experiment":
        """Allows rows as long as the model can read. Inference shortens them to its inputs."""
        model = self.model
        if not isinstance(model, TextModel):
            return self
        longest = model.transformer.max_positions - model.transformer.first_position
        lengths = {name: max(length, longest) for name, length in model.lengths.items()}
        if "inputs" in lengths and "inputs" not in model.features():  # They share the targets' row.
            lengths = {"targets": max(longest, sum(model.lengths.values()))}
        return dataclasses.replace(self, model=dataclasses.replace(model, lengths=lengths))

    @property
    def model_alone(self) -> "Experiment":
        """The experiment with no method, whose frozen models prediction and export do not need."""
        return dataclasses.replace(self, method=None, trains=False)

    @property
    def planner_settings(self) -> list[str]:
        """The macros that steer the planner or the placer, and are not at their defaults."""
        values = {
            "HARDWARE": self.hardware,
            "PRICE_PER_CHIP_HOUR": self.price_per_chip_hour,
            "DEADLINE_HOURS": self.deadline_hours,
            "PLAN_OBJECTIVE": self.parallelism.objective,
            "MAX_MESH_AXES": self.parallelism.max_mesh_axes,
            "MAX_PLAN_COMPILES": self.parallelism.max_compiles,
            "DEVICE_MEMORY_BYTES": self.device_memory_bytes,
            "PLACEMENT_SECONDS": self.placement_seconds,
            "TUNE_SECONDS": self.tune_seconds,
        }
        return [name for name, default in PLANNER_DEFAULTS.items() if values[name] != default]

    @property
    def length_setting(self) -> str:
        """The macro that gives the run's length."""
        return next(name.upper() for name in _LENGTHS if getattr(self, name))

    def lasting(self, steps: int) -> "Experiment":
        """The experiment with its length in steps, which its schedules then end with."""
        update = self.update.lasting(steps)
        return dataclasses.replace(
            self, update=update, train_steps=steps, train_epochs=None, train_tokens=None
        )

    def _check_has_one_length(self) -> None:
        given = [f"{x.upper()} = {getattr(self, x):g}" for x in _LENGTHS if getattr(self, x)]
        if not given:
            raise UserError("the run has no length; set TRAIN_STEPS, TRAIN_EPOCHS or TRAIN_TOKENS")
        if len(given) > 1:
            raise UserError(
                f"{' and '.join(given)} each give the run's length; "
                "keep one, and set the rest to None"
            )
