"""The settings of a run: the root of what gin binds. docs/configuration.md describes each."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal

import gin
from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt

from meshtrain.data import Data
from meshtrain.data.paths import Location
from meshtrain.language import UserError
from meshtrain.models import Model
from meshtrain.pretrained.reading import resolve_name
from meshtrain.training.optimizers import Pattern
from meshtrain.training.step import Update

FloatType = Literal["float32", "bfloat16", "float16"]
_Value = str | int | Sequence[str]
PairsSetting = str | Mapping[str, _Value] | Sequence[str | Sequence[_Value]]


@gin.register
@dataclasses.dataclass(frozen=True)
class Parallelism:
    """Settings that change speed and memory, and results only by rounding."""

    mesh_shape: PairsSetting = "batch:-1,model:1"
    layout: PairsSetting | None = None
    # Used if `layout` is None, less the rules whose dimension or axis is absent.
    default_layout: PairsSetting = "batch:batch"
    storage_layout: PairsSetting = ""
    microbatches: PositiveInt = 1
    remat: str = "none"
    unroll: bool | None = None


@gin.register
@dataclasses.dataclass(frozen=True, kw_only=True)
class Experiment:
    model: Model
    data: Data
    update: Update
    parallelism: Parallelism = dataclasses.field(default_factory=Parallelism)
    model_dir: Location
    batch_size: PositiveInt
    eval_batch_size: PositiveInt | None = None
    train_steps: PositiveInt
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    activation_dtype: FloatType | None = None
    master_dtype: FloatType = "float32"
    slice_dtype: FloatType = "float32"
    log_period: NonNegativeInt = 100
    eval_period: NonNegativeInt = 1000
    checkpoint_period: NonNegativeInt = 1000
    checkpoint_step: NonNegativeInt | None = None
    restart_data: bool = False
    debug_nans: bool = False
    pretrained: Annotated[str, Field(min_length=1), AfterValidator(resolve_name)] | None = None
    initial_checkpoint_path: Location | None = None
    new_variables: Sequence[Pattern] = ()

    def __post_init__(self) -> None:
        if self.pretrained and self.initial_checkpoint_path:
            raise UserError(
                "PRETRAINED and INITIAL_CHECKPOINT_PATH both give the first weights; set one"
            )
