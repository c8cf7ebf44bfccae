"""Changes to a model that the model knows nothing of, such as LoRA.

`dense` gets its kernel and its product through a list of transforms. Each is given the next as
`inner`, so the last in the list is the outermost:

    [PackedKernels(), LoRA()]     LoRA.product  ->  PackedKernels.product  ->  einsum

A transform runs in the layer's variable scope. So its variables lie beside the kernel, and `repeat`
stacks them too.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

import jax

from meshtrain import language as mt
from meshtrain.language import Graph, Shape, Tensor, VariableDType
from meshtrain.language.graph import Initializer, Variable
from meshtrain.language.patterns import check_each_matches, matches_any


@dataclasses.dataclass(frozen=True, eq=False)
class Projection:
    """A dense layer's kernel. One layer of it is `[*expert_dims, *reduced_dims, *new_dims]`.

    A reduced dimension whose name is also among the new ones has `_` before its name here.
    """

    name: str  # In full.
    expert_dims: Shape
    reduced_dims: Shape
    new_dims: Shape
    dtype: VariableDType | None
    initializer: Initializer | None


MakeKernel = Callable[[Projection], Tensor]
Multiply = Callable[[Projection, Tensor, Tensor], Tensor]  # Of the input and the kernel.


class Transform:
    """The base class changes nothing."""

    # It acts in the training step alone, and there on every model.
    is_of_the_step: ClassVar[bool] = False

    def kernel(self, inner: MakeKernel, projection: Projection) -> Tensor:
        """The weights that the layer multiplies by."""
        return inner(projection)

    def product(self, inner: Multiply, projection: Projection, x: Tensor, kernel: Tensor) -> Tensor:
        """`[..., *new_dims]`, before the bias and the activation."""
        return inner(projection, x, kernel)

    def matrix(self, projection: Projection, kernel: Tensor) -> Tensor:
        """What `product` multiplies by in effect, for a layer that applies it in another order."""
        return kernel

    def freezes(self, name: str) -> bool:
        """Whether a variable is not trained. A run saves such a one once, and not at each step."""
        return False

    def adds(self, name: str) -> bool:
        """Whether a variable is the transform's own. First weights need not have it."""
        return False

    def beside(self, name: str) -> list[str]:
        """The names of the variables that it may have added beside one of the model's."""
        return []

    def folded(self, variable: Variable, weights: jax.Array, *added: jax.Array) -> jax.Array:
        """What a model with no transform needs for this variable, as for an export."""
        return weights

    def recorded(self) -> dict[str, str]:
        """Its settings that give saved weights their meaning, and so cannot change in a run."""
        return {}

    def check(self, graph: Graph) -> None:
        """Refuses a setting that has had no effect on the training graph."""


@dataclasses.dataclass(frozen=True)
class Freeze(Transform):
    """`FROZEN_VARIABLES`."""

    patterns: Sequence[str]

    def freezes(self, name: str) -> bool:
        return matches_any(name, self.patterns)

    def check(self, graph: Graph) -> None:
        names = [x.name for x in graph.all_variables if x.trainable or x.is_frozen]
        check_each_matches(self.patterns, names, "FROZEN_VARIABLES")


_transforms: contextvars.ContextVar[Sequence[Transform]] = contextvars.ContextVar(
    "transforms", default=()
)


@contextlib.contextmanager
def transforming(transforms: Sequence[Transform]) -> Iterator[None]:
    """Applies these, in place of any others, to the dense layers that are built inside."""
    token = _transforms.set(transforms)
    try:
        yield
    finally:
        _transforms.reset(token)


def transforms_of_the_step() -> list[Transform]:
    """Those in force that also act on a frozen model."""
    return [transform for transform in _transforms.get() if transform.is_of_the_step]


def project(projection: Projection, x: Tensor) -> Tensor:
    """`x` times the kernel, through the transforms."""
    kernel = _kernel(projection)
    multiply: Multiply = _plain_product
    for transform in _transforms.get():
        multiply = functools.partial(transform.product, multiply)
    with transforming(()):  # A transform may be built of dense layers itself.
        return multiply(projection, mt.cast(x, kernel.dtype), kernel)


def matrix_of(projection: Projection) -> Tensor:
    """The matrix that `project` multiplies by."""
    kernel = _kernel(projection)
    for transform in _transforms.get():
        kernel = transform.matrix(projection, kernel)
    return kernel


def _kernel(projection: Projection) -> Tensor:
    make_kernel: MakeKernel = _plain_kernel
    for transform in _transforms.get():
        make_kernel = functools.partial(transform.kernel, make_kernel)
    with transforming(()):
        return make_kernel(projection)


def _plain_kernel(projection: Projection) -> Tensor:
    reduced = projection.reduced_dims
    shape = projection.expert_dims + reduced + projection.new_dims
    return mt.get_variable(
        "kernel", shape, projection.dtype, projection.initializer, input_dims=reduced
    )


def _plain_product(projection: Projection, x: Tensor, kernel: Tensor) -> Tensor:
    return mt.einsum([x, kernel], x.shape - projection.reduced_dims + projection.new_dims)
