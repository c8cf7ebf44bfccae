"""A graph on a mesh: its shardings, its variables and its functions."""

import copy
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from meshtrain.language.errors import UserError, check_choice, refuse, suggest
from meshtrain.language.graph import Graph, Operation, Tensor, Variable, ancestors
from meshtrain.language.operations.control import Loop
from meshtrain.language.shapes import Pairs
from meshtrain.lowering.compiler_options import Option, default_options, scoped_vmem_limit
from meshtrain.lowering.interpreter import Interpreter, derived_key, root_key
from meshtrain.lowering.kernels.attention import ATTENTION_KERNELS, KernelName
from meshtrain.lowering.kernels.experts.kernels import EXPERT_KERNELS, ExpertKernelName
from meshtrain.lowering.kernels.heavy import HeavyOperation, Target
from meshtrain.lowering.kernels.table import Choice, Table
from meshtrain.lowering.remat import REMAT_POLICIES, activation_offload_faults
from meshtrain.lowering.rules import heavy_operation, lowering_rule, unpacks_weights
from meshtrain.lowering.sharding import checks
from meshtrain.lowering.sharding.layout import Layout, LayoutRules, Split
from meshtrain.lowering.sharding.mesh import Mesh
from meshtrain.lowering.sharding.sharder import Sharder

Arrays = Mapping[str, ArrayLike]


class Lowering:
    """Lays a graph out on a mesh. None of its arguments changes a result beyond rounding.

        lowering = mt.Lowering(graph, mt.Mesh("x:2,y:2"), layout="batch:x,hidden:y")
        variables = lowering.initialize(seed=0)
        run = lowering.compile(logits)
        run(variables, {"images": images})

    A layout that does not suit the graph raises `UserError` here, before anything is compiled.

    Args:
        mesh: By default, one device.
        layout: How tensors are split while they are computed with: `"batch:x,hidden:y"`.
        storage_layout: Further rules for variables at rest. `"d_model:x"` gives FSDP.
        remat: What each layer of a `repeat` keeps for the backward pass: `"none"` recomputes
            no product, `"full"` keeps only the layer's input, `"qkv"` also its attention's inputs,
            and `"attention"` also that kernel's output. `"projections"` keeps the kernel's output
            and every product with weights.
        unroll: Compiles each layer of a `repeat` separately. By default that is done in a GPU's
            training step, and on a CPU where it pays.
        attention: The kernel for attention. By default, the best that the devices have.
        compiler_options: XLA's, over those that meshtrain sets for the chip.
        offload_activations: What `remat` keeps waits in host memory until the backward pass.
        expert_kernel: The kernel for the experts' products. By default, the devices' best.
        refused: What to do without: meshtrain's own compiler options by name, and kernels as in
            `"ATTENTION_KERNEL=cudnn"`.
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
        offload_activations: bool = False,
        expert_kernel: ExpertKernelName = "auto",
        refused: Collection[str] = (),
    ) -> None:
        check_choice("remat policy", remat, REMAT_POLICIES)
        self.graph = graph
        self.mesh = mesh or Mesh()
        self.remat = remat
        self.offload_activations = offload_activations
        ATTENTION_KERNELS.named(attention)  # These refuse a name that they do not have.
        EXPERT_KERNELS.named(expert_kernel)
        self._attention, self._expert_kernel = attention, expert_kernel
        self.refused = frozenset(refused)
        self._in_training_step = self._is_decoding_step = False
        self.unroll = unroll
        self.layout = Layout(self.mesh.shape, LayoutRules(layout), LayoutRules(storage_layout))
        self._sharder = Sharder(self.mesh, self.layout)
        refuse([*checks.layout_faults(graph, self.layout), *self._option_faults()])
        self._heavy_operations = self._find_heavy_operations()
        footprints = [heavy.footprint() for heavy in self._heavy_operations.values()]
        vmem_kib = max((footprint.scoped_vmem_kib for footprint in footprints), default=0)
        has_float8 = any(operation.matmul_dtype == "float8" for operation in graph.operations)
        users_options = compiler_options or {}
        self.default_options = {
            name: value
            for name, value in default_options(self.mesh, vmem_kib, has_float8).items()
            if name not in self.refused and name not in users_options
        }
        given = {name: value for name, value in users_options.items() if value is not None}
        self._compiler_options = self.default_options | given
        try:
            self.check_compiler_options(given)
        except jax.errors.JaxRuntimeError as error:
            raise UserError(f"COMPILER_OPTIONS: {error}") from error

    def with_graph(self, graph: Graph) -> Self:
        """The same layout for another graph of the same model, which may lack some dimensions."""
        refuse(list(checks.split_faults(graph, self.layout)))
        other = copy.copy(self)
        other.graph = graph
        if any(kernel.platform for kernel in ATTENTION_KERNELS.named(self._attention)):
            other._attention = "auto"  # This graph's lengths may not suit an accelerator's kernel.
        other._heavy_operations = other._find_heavy_operations()
        return other

    def for_training_step(self) -> Self:
        """A copy whose functions have a faster `jax.grad` on CPUs, and may have no `jax.jvp`."""
        other = copy.copy(self)
        other._in_training_step = True
        return other

    def for_decoding_step(self, refused: Collection[str] = ()) -> Self:
        """A copy whose layers are unrolled, and each sliced by a fixed index.

        A loop would copy the whole KV cache at every step. Here XLA sees through the stacking of
        the layers' caches, and writes into each where it lies.
        """
        other = self.with_graph(self.graph)
        for part in other.parts:
            part._is_decoding_step, part.refused = True, part.refused.union(refused)
            # A CPU's compiler drops the barriers that keep it from unpacking every layer at once.
            is_packed = any(map(unpacks_weights, part._loops))
            if is_packed and part.mesh.platform == "cpu" and part.unroll is None:
                part.unroll = False
            part._heavy_operations = part._find_heavy_operations()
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
        """Whether the layout splits the layers of some `repeat` into stages."""
        return any(self.layout.ways_of(loop.dim.name) > 1 for loop in self._loops)

    @property
    def length_multiple(self) -> int:
        """What a device's sequence length must be a multiple of, for the kernels in use."""
        heavy_operations = [x for part in self.parts for x in part._heavy_operations.values()]
        return math.lcm(*(heavy.length_multiple for heavy in heavy_operations))

    @property
    def kernel_choices(self) -> dict[Operation, Choice]:
        """The kernel of each operation that has a table of them."""
        pairs = (pair for part in self.parts for pair in part._heavy_operations.items())
        return {operation: heavy.choice for operation, heavy in pairs if heavy.choice}

    @property
    def attention_kernels(self) -> set[str]:
        """The name of each attention kernel in use, with the reason if it is a fallback."""
        return self.kernels_of(ATTENTION_KERNELS)

    def kernels_of(self, table: Table) -> set[str]:
        """As `attention_kernels`, for any table."""
        return {str(x) for x in self.kernel_choices.values() if x.setting == table.setting}

    def sharding(self, x: Tensor) -> NamedSharding:
        """How the value of `x` lies on the devices. For a variable's value, how it is stored.

        For example, `jax.device_put(array, lowering.sharding(images))` places an input.
        """
        part = self.part_of(x)
        return part.sharding_of_split(part.layout.tensor_split(x))

    def sharding_of_split(self, split: Split) -> NamedSharding:
        """The sharding of an array whose dimensions, in order, are split over these mesh axes."""
        return self._sharder.sharding(split)

    def abstract(self, x: Tensor) -> jax.ShapeDtypeStruct:
        """A stand-in for the value of `x`, to compile or restore with."""
        return jax.ShapeDtypeStruct(x.shape.sizes, x.dtype, sharding=self.sharding(x))

    @property
    def abstract_variables(self) -> dict[str, jax.ShapeDtypeStruct]:
        """`abstract` of every variable, by name."""
        variables = self.graph.variables
        return {name: self.abstract(variable.value) for name, variable in variables.items()}

    def initialize(self, seed: int = 0, only: Iterable[str] | None = None) -> dict[str, jax.Array]:
        """Makes the variables' initial values, by name, each shard on the device where it lives.

        The values depend on `seed` and on the variables' names, and not on the mesh or the layout.

        Args:
            only: The names of the variables to make. By default, all.
        """
        names = self.graph.variables if only is None else only
        return self.initial_values([self.graph.variables[name] for name in names], seed)

    def initial_values(self, variables: Sequence[Variable], seed: int) -> dict[str, jax.Array]:
        """The same for some of the graph's variables, or the kernels that packed ones stand for."""

        def values(seed: jax.Array) -> dict[str, jax.Array]:
            return {x.name: _initial_value(x, root_key(seed)) for x in variables}

        shardings = {x.name: self.sharding(self.graph.variables[x.name].value) for x in variables}
        return dict(jax.jit(values, out_shardings=shardings)(seed))

    def function(
        self, outputs: Any, *, check_nans: bool = False, with_options: bool = False
    ) -> Callable[..., Any]:
        """Turns a pytree of tensors into a pure JAX function, for `jax.jit` or `jax.grad`.

            loss_of = lowering.function(loss)
            gradients = jax.grad(loss_of)(variables, {"images": images})

        The function returns the same pytree of arrays. It takes:

            variables          Arrays by name, as `initialize` gives them.
            inputs             An array for each placeholder that the outputs need, by name.
            step, seed         These decide the random values. Both are 0 by default.
            rows               Each row's index in the global batch, if given a part of one.
            microbatch_axis    The name of a `vmap` over such parts, which fills a pipeline.

        Args:
            check_nans: Raises `FloatingPointError` at the first operation that makes a NaN. Call
                the function under `jax.disable_jit()`.
            with_options: The caller will compile it with this lowering's `jit`, and so with its
                compiler options. Only then can a TPU's kernels use their largest blocks.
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
            interpreter = self.interpreter(
                step, seed, rows, microbatch_axis, check_nans, with_options
            )
            return jax.tree.unflatten(structure, interpreter.evaluate(tensors, values))

        return run

    def compile(self, outputs: Any) -> Any:
        """Turns a pytree of tensors into a jitted function, with the arguments of `function`.

            run = lowering.compile({"loss": loss, "logits": logits})
            run(variables, {"images": images}, step=3)["loss"]

        Each result is sharded as the layout says. XLA compiles at the first call.
        """
        function = self.function(outputs, with_options=True)
        return self.jit(function, out_shardings=jax.tree.map(self.sharding, outputs))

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
            export = jax.export.export(jax.jit(function, **options), platforms=["tpu"])
            exported = export(*arguments)
            traced = self.jit(exported.call, **options).trace(*arguments)
            return traced.lower(lowering_platforms=("tpu",))
        return self.jit(function, **options).lower(*arguments)

    def interpreter(
        self,
        step: ArrayLike,
        seed: ArrayLike,
        rows: jax.Array | None,
        microbatch_axis: str | None = None,
        check_nans: bool = False,
        with_options: bool = False,
    ) -> Interpreter:
        """An interpreter for one step. The arguments are those that `function` describes."""
        vmem_kib = scoped_vmem_limit(self._compiler_options) if with_options else 0
        return Interpreter(
            sharder=self._sharder,
            key=root_key(seed, step),
            rows=rows,
            remat=self.remat,
            offload_activations=self.offload_activations,
            target=self._target._replace(scoped_vmem_kib=vmem_kib),
            check_nans=check_nans,
            microbatch_axis=microbatch_axis,
            in_training_step=self._in_training_step,
            is_decoding_step=self._is_decoding_step,
        )

    def with_kernel(self, operation: Operation, kernel: Any) -> Callable[..., Any]:
        """One heavy operation's function under `jit`, by a kernel of its table or by its name."""
        vmem_kib = scoped_vmem_limit(self._compiler_options)
        target = self._target._replace(scoped_vmem_kib=vmem_kib, attention=kernel, experts=kernel)
        heavy = heavy_operation(operation, target)
        assert heavy
        return heavy.lower(self._sharder)

    def _sources(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The placeholders and variables that these tensors depend on."""
        self.graph.check_visible(tensors, self.graph.root)
        return [op.outputs[0] for op in ancestors(tensors) if lowering_rule(op).is_fed]

    @property
    def _target(self) -> Target:
        mesh = self.mesh
        return Target(
            mesh.platform,
            self.layout,
            mesh.device_kind,
            mesh.compute_capability,
            attention=self._attention,
            experts=self._expert_kernel,
            unroll=self.unroll,
            refused=self.refused,
        )

    def _find_heavy_operations(self) -> dict[Operation, HeavyOperation]:
        """Chooses every kernel now, so that one which cannot do its work is refused at once."""
        found = {op: heavy_operation(op, self._target) for op in self.graph.operations}
        return {operation: heavy for operation, heavy in found.items() if heavy is not None}

    @property
    def _loops(self) -> list[Loop]:
        return [operation for operation in self.graph.operations if isinstance(operation, Loop)]

    def check_compiler_options(self, options: Mapping[str, Option]) -> None:
        """Compiles a trivial function, since XLA checks its options only when it compiles."""
        if options:
            scalar = jax.ShapeDtypeStruct((), jnp.float32, sharding=self.sharding_of_split({}))
            jax.jit(jnp.negative, compiler_options=dict(options)).lower(scalar).compile()

    def _option_faults(self) -> Iterator[str]:
        if self.remat != "none" and not self._loops:
            yield (
                f"remat policy {self.remat!r} acts on the layers of a repeat or scan, and this "
                "model has none. Use 'none', and mark regions with recompute_grad."
            )
        if self.offload_activations:
            yield from activation_offload_faults(self.graph, self.remat)


def fed_value(x: Tensor, variables: Arrays, inputs: Arrays | None) -> jax.Array:
    """Finds the caller's array for a variable or a placeholder, checks it and casts it."""
    arrays = variables if x.variable else (inputs or {})
    label = f"{x.operation.kind} {x.name} {x.shape} ({x.operation.source})"
    if x.name not in arrays:
        raise UserError(f"no value was given for {label}. {suggest(x.name, arrays)}")
    array = jnp.asarray(arrays[x.name])
    if array.shape != x.shape.sizes:
        raise UserError(f"{label} was given an array of sizes {array.shape}")
    if jnp.issubdtype(array.dtype, jnp.floating) and not jnp.issubdtype(x.dtype, jnp.floating):
        raise UserError(f"{label} holds {x.dtype} and was given {array.dtype}")
    return array.astype(x.dtype)


def _initial_value(variable: Variable, key: jax.Array) -> jax.Array:
    """Initializes each layer of a variable separately, from its name and the layer's index."""

    def one_layer(index: jax.Array) -> jax.Array:
        layer_key = derived_key(key, variable.name, index)
        return variable.initializer(layer_key, variable.layer_shape.sizes, jnp.float32)

    indices = jnp.arange(variable.stack.size).reshape(variable.stack.sizes)
    all_layers: Callable[..., jax.Array] = one_layer
    for _ in variable.stack:  # One dimension for each enclosing `repeat`.
        all_layers = jax.vmap(all_layers)
    return all_layers(indices).astype(variable.dtype.slice)


def evaluate(
    outputs: Any,
    inputs: Arrays | None = None,
    variables: Arrays | None = None,
    *,
    step: int = 0,
    seed: int = 0,
    check_nans: bool = False,
) -> Any:
    """Computes a tensor, or a pytree of them, on one device, and returns NumPy arrays.

        with mt.Graph():
            total = mt.reduce_sum(mt.placeholder("x", "n:3"))
        mt.evaluate(total, {"x": [1.0, 2.0, 3.0]})  # 6.0

    Args:
        inputs: An array for each placeholder that the outputs need, by name.
        variables: Arrays by name. Variables that are not given take their initial values.
        step: With `seed`, it decides the random values.
        check_nans: Runs without `jit`, and raises `FloatingPointError` at the first operation that
            makes a NaN.
    """
    lowering = Lowering(jax.tree.leaves(outputs)[0].graph)
    variables = variables or {}
    if missing := lowering.graph.variables.keys() - variables.keys():
        variables = {**lowering.initialize(seed, only=missing), **variables}
    run = jax.jit(lowering.function(outputs, check_nans=check_nans))
    arrays = {name: jnp.asarray(value) for name, value in (inputs or {}).items()}
    with jax.disable_jit(check_nans):
        return jax.device_get(run(variables, arrays, step, seed))
