"""A graph on a mesh: its shardings, its variables and its functions."""

import copy
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, get_args

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from meshtrain.language.errors import UserError, check_choice, refuse, suggest
from meshtrain.language.graph import Graph, ancestors
from meshtrain.language.operations.control import Loop
from meshtrain.language.shapes import Pairs
from meshtrain.language.tensor import Tensor
from meshtrain.language.variables import Variable
from meshtrain.lowering.compiler_options import Option, with_defaults
from meshtrain.lowering.interpreter import Interpreter, derived_key, root_key
from meshtrain.lowering.kernels.attention import FUSED_KERNELS, KernelName, choose
from meshtrain.lowering.remat import REMAT_POLICIES
from meshtrain.lowering.sharding import checks
from meshtrain.lowering.sharding.layout import Layout, LayoutRules, Split
from meshtrain.lowering.sharding.mesh import Mesh
from meshtrain.lowering.sharding.sharder import Sharder

Arrays = Mapping[str, ArrayLike]

_SHALLOW = 4


class Lowering:
    """Lays a graph out on a mesh. None of its arguments changes a result beyond rounding.

    Args:
        mesh: By default, one device.
        layout: How tensors are split while they are computed with: `"batch:x,hidden:y"`.
        storage_layout: Further rules for variables at rest.
        remat: What each layer of a `repeat` keeps for the backward pass: `"none"` recomputes
            nothing, `"projections"` keeps its products with weights, `"qkv"` its attention's
            inputs, and `"full"` only its own input.
        unroll: Compiles each layer of a `repeat` separately. By default that is done only for
            a shallow stack on CPUs, whose loops copy each layer's weights and saved values.
        attention: The kernel for attention. By default, the best that the devices have.
        compiler_options: XLA's, over those that meshtrain sets for the chip.
    """

    def __init__(
        self,
        graph: Graph,
        mesh: Mesh | None = None,
        layout: Pairs = "",
        storage_layout: Pairs = "",
        *,
        remat: str = "none",
        unroll: bool | None = None,
        attention: KernelName = "auto",
        compiler_options: Mapping[str, Option | None] | None = None,
    ) -> None:
        check_choice("remat policy", remat, REMAT_POLICIES)
        check_choice("attention kernel", attention, get_args(KernelName))
        self.graph, self.mesh, self.remat = graph, mesh or Mesh(), remat
        self._attention, on_cpu = attention, self.mesh.platform == "cpu"
        self._unroll_up_to = {True: math.inf, False: 0, None: _SHALLOW if on_cpu else 0}[unroll]
        self.layout = Layout(self.mesh.shape, LayoutRules(layout), LayoutRules(storage_layout))
        self._compiler_options = with_defaults(
            self.mesh.platform,
            compiler_options or {},
            self.mesh.devices[0].device_kind,
            self.mesh.is_stand_in,
        )
        self._sharder = Sharder(self.mesh, self.layout)
        refuse([*checks.layout_faults(graph, self.layout), *self._option_faults()])
        if compiler_options:
            self._check_compiler_options()
        self.attention_kernels = {
            str(choose(operation, self.layout, self.mesh.platform, attention))
            for operation in graph.operations
            if operation.kind == "attention"
        }

    def with_graph(self, graph: Graph) -> Self:
        """The same layout for another graph of the same model, which may lack some dimensions."""
        refuse(list(checks.split_faults(graph, self.layout)))
        other = copy.copy(self)
        other.graph = graph
        if self._attention in FUSED_KERNELS.values():  # Its lengths may not suit the kernel.
            other._attention = "auto"
        return other

    @property
    def parts(self) -> list["Lowering"]:
        """One lowering for each mesh that the graph lies on."""
        return [self]

    def part_of(self, x: Tensor) -> "Lowering":
        """The part whose mesh `x` is on."""
        return self

    @property
    def is_pipelined(self) -> bool:
        return any(self.layout.ways_of(loop.dim.name) > 1 for loop in self._loops)

    def sharding(self, x: Tensor) -> NamedSharding:
        holder = self.part_of(x)
        return holder.sharding_of_split(holder.layout.tensor_split(x))

    def sharding_of_split(self, split: Split) -> NamedSharding:
        return self._sharder.sharding(split)

    def abstract(self, x: Tensor) -> jax.ShapeDtypeStruct:
        """A stand-in for the value of `x`, to compile or restore with."""
        return jax.ShapeDtypeStruct(x.shape.sizes, x.dtype, sharding=self.sharding(x))

    @property
    def abstract_variables(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {name: self.abstract(v.value) for name, v in self.graph.variables.items()}

    def initialize(self, seed: int = 0, only: Iterable[str] | None = None) -> dict[str, jax.Array]:
        """The variables' first values, each part made on the device where it lives."""
        every = self.graph.variables
        variables = every if only is None else {name: every[name] for name in only}

        def initial_values(seed: jax.Array) -> dict[str, jax.Array]:
            key = root_key(seed)
            return {name: _initial_value(v, key) for name, v in variables.items()}

        shardings = {name: self.sharding(v.value) for name, v in variables.items()}
        return dict(self.jit(initial_values, out_shardings=shardings)(seed))

    def function(self, outputs: Any, *, check_nans: bool = False) -> Callable[..., Any]:
        """The pure JAX function `(variables, inputs, step=0, seed=0)` of a pytree of tensors.

        It also takes `rows=`, each row's index in the global batch, when given a part of one,
        and `microbatch_axis=`, the name of a `vmap` over such parts, which fills a pipeline.
        `check_nans` is for calls under `jax.disable_jit()`.
        """
        tensors, structure = jax.tree.flatten(outputs)
        fed = self._sources(tensors)

        def run(
            variables: Arrays,
            inputs: Arrays | None = None,
            step: ArrayLike = 0,
            seed: ArrayLike = 0,
            rows: jax.Array | None = None,
            microbatch_axis: str | None = None,
        ) -> Any:
            values = {x: self._sharder.constrain(fed_value(x, variables, inputs), x) for x in fed}
            interpreter = self.interpreter(step, seed, rows, microbatch_axis, check_nans)
            return jax.tree.unflatten(structure, interpreter.evaluate(tensors, values))

        return run

    def compile(self, outputs: Any) -> Any:
        """`function(outputs)` under `jax.jit`."""
        return self.jit(self.function(outputs), out_shardings=jax.tree.map(self.sharding, outputs))

    def jit(self, function: Callable[..., Any], **options: Any) -> Any:
        """`jax.jit` with the compiler's options for this mesh."""
        return jax.jit(function, compiler_options=self._compiler_options or None, **options)

    def lower(
        self, function: Callable[..., Any], *arguments: Any, **options: Any
    ) -> jax.stages.Lowered:
        """`jit(function, **options).lower(*arguments)`, in a form that the compiler can read.

        On a TPU VM, JAX writes a Pallas kernel in a version that the installed libtpu reads.
        Anywhere else it writes its newest, which its own libtpu may not know yet. An exported
        function has kernels in an older version, so stand-in TPUs are given one.
        """
        if self.mesh.is_stand_in and self.mesh.platform == "tpu":
            function = jax.export.export(jax.jit(function, **options), platforms=["tpu"])(
                *arguments
            ).call
            return (
                self.jit(function, **options).trace(*arguments).lower(lowering_platforms=("tpu",))
            )
        return self.jit(function, **options).lower(*arguments)

    def interpreter(
        self,
        step: ArrayLike,
        seed: ArrayLike,
        rows: jax.Array | None,
        microbatch_axis: str | None = None,
        check_nans: bool = False,
    ) -> Interpreter:
        options = self.remat, self._unroll_up_to, self._attention, check_nans, microbatch_axis
        return Interpreter(self._sharder, root_key(seed, step), rows, *options)

    def _sources(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The inputs and variables that these tensors depend on."""
        self.graph.check_visible(tensors, self.graph.root)
        return [
            op.outputs[0] for op in ancestors(tensors) if op.kind in ("placeholder", "variable")
        ]

    @property
    def _loops(self) -> list[Loop]:
        return [operation for operation in self.graph.operations if isinstance(operation, Loop)]

    def _check_compiler_options(self) -> None:
        scalar = jax.ShapeDtypeStruct((), jnp.float32, sharding=self.sharding_of_split({}))
        try:
            self.jit(jnp.negative).lower(scalar).compile()
        except jax.errors.JaxRuntimeError as error:
            raise UserError(f"COMPILER_OPTIONS: {error}") from error

    def _option_faults(self) -> Iterator[str]:
        if self.remat != "none" and not self._loops:
            yield (
                f"remat policy {self.remat!r} acts on the layers of a repeat or scan, and this "
                "model has none. Use 'none', and mark regions with recompute_grad."
            )


def fed_value(x: Tensor, variables: Arrays, inputs: Arrays | None) -> jax.Array:
    """The array that was given for a variable or a placeholder."""
    given = variables if x.operation.kind == "variable" else inputs or {}
    label = f"{x.operation.kind} {x.name} {x.shape} ({x.operation.source})"
    if x.name not in given:
        raise UserError(f"no value was given for {label}. {suggest(x.name, given)}")
    array = jnp.asarray(given[x.name])
    if array.shape != x.shape.sizes:
        raise UserError(f"{label} was given an array of sizes {array.shape}")
    if jnp.issubdtype(array.dtype, jnp.floating) and not jnp.issubdtype(x.dtype, jnp.floating):
        raise UserError(f"{label} holds {x.dtype} and was given {array.dtype}")
    return array.astype(x.dtype)


def _initial_value(variable: Variable, key: jax.Array) -> jax.Array:
    def layer(index: jax.Array) -> jax.Array:
        layer_key = derived_key(key, variable.name, index)
        return variable.initializer(layer_key, variable.layer_shape.sizes, jnp.float32)

    indices = jnp.arange(variable.stack.size).reshape(variable.stack.sizes)
    whole = functools.reduce(lambda function, _: jax.vmap(function), variable.stack, layer)
    return whole(indices).astype(variable.dtype.slice)


def evaluate(
    outputs: Any,
    inputs: Arrays | None = None,
    variables: Arrays | None = None,
    *,
    step: int = 0,
    seed: int = 0,
    check_nans: bool = False,
) -> Any:
    """The value of a tensor, or of a pytree of them, as NumPy arrays computed on one device.

    Variables that are not given take their initial values. With `check_nans` it runs without
    `jit`, and raises `FloatingPointError` at the first operation that makes a NaN.
    """
    lowering = Lowering(jax.tree.leaves(outputs)[0].graph)
    variables = variables or {}
    if missing := lowering.graph.variables.keys() - variables.keys():
        variables = {**lowering.initialize(seed, only=missing), **variables}
    run = jax.jit(lowering.function(outputs, check_nans=check_nans))
    arrays = {name: jnp.asarray(value) for name, value in (inputs or {}).items()}
    with jax.disable_jit(check_nans):
        return jax.device_get(run(variables, arrays, step, seed))
