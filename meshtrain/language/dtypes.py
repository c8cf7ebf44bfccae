"""The dtypes of a variable under mixed precision."""

import dataclasses
from typing import Any

import jax.numpy as jnp


@dataclasses.dataclass(frozen=True)
class VariableDType:
    """A variable's three dtypes, under Mesh TensorFlow's names.

    Attributes:
        master: The dtype in checkpoints.
        slice: The dtype in device memory. By default it is `master`.
        activation: The dtype in arithmetic, which `get_variable` returns. By default it is `slice`.

    >>> dtype = mt.VariableDType("float32", activation="bfloat16")
    >>> print(dtype.master, dtype.slice, dtype.activation)
    float32 float32 bfloat16
    """

    master: Any = "float32"
    slice: Any = None
    activation: Any = None

    def __post_init__(self) -> None:
        previous = None
        for field in ("master", "slice", "activation"):
            requested = getattr(self, field)
            dtype = jnp.dtype(previous if requested is None else requested)
            object.__setattr__(self, field, dtype)  # The dataclass is frozen.
            previous = dtype
