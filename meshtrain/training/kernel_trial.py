"""Tries each accelerator kernel against plain JAX, before a run relies on it.

A kernel can fail on a chip, a driver or a JAX version that nobody has tried it on. The trial is the
model's own operation, on the run's mesh and with its compiler options. So it has the real lengths,
masks and blocks. It only has fewer rows and experts. It compares the gradients too.
"""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from meshtrain.language import Dimension, Shape
from meshtrain.language.graph import Operation, Tensor
from meshtrain.language.operations.experts.slots import EXPERTS
from meshtrain.language.operations.fused_attention import PlainAttention
from meshtrain.lowering.lowering import Lowering
from meshtrain.training import hosts
from meshtrain.training.device_errors import KernelFault, is_out_of_memory, quoted

TOLERANCE = 0.03  # Of an array's norm. Rounding to bfloat16 gives about 0.005.

_FLOATS = {"q": "queries", "k": "keys", "v": "values", "sinks": "sinks"}
_ROWS, _EXPERTS = 2, 8  # The most on a device.
_SOFT_CAP = 2.0  # Low enough to act on the trial's logits.
# The shares of a row that a document takes, in each of two batches. The first has documents of many
# blocks. The second has more documents than cuDNN takes at once.
_DOCUMENT_SHARES = (0.39, 1 / 101)


def try_kernels(lowering: Lowering) -> None:
    """Raises `KernelFault` on every host, if a kernel of the devices' own fails on any.

    It first raises the compiler's error, if that does not know one of meshtrain's options.
    """
    for part in lowering.parts:
        part.check_compiler_options(part.default_options)
    for trial in trials(lowering):
        trial.check()


def trials(lowering: Lowering) -> Iterator["Trial"]:
    """A trial for each distinct use of a kernel that is written for these devices."""
    seen = set()
    for part in lowering.parts:
        for operation, choice in part.kernel_choices.items():
            attention = _attention_of(operation)
            masks = attention and (attention.causal, attention.window, attention.soft_cap)
            key = part, choice.kernel.name, masks, *((x.shape, x.dtype) for x in operation.inputs)
            if choice.kernel.platform == part.mesh.platform and key not in seen:
                seen.add(key)
                yield Trial(part, operation)


class Trial:
    """One operation of a lowering, made small, with random inputs for it.

    Attributes:
        operation: The small copy.
    """

    def __init__(self, lowering: Lowering, operation: Operation) -> None:
        self._lowering, self._choice = lowering, lowering.kernel_choices[operation]
        self.operation = _with_few_rows(operation, lowering)
        self._floats = ["x", "weights"]  # Its first inputs.
        self._differentiated = 2
        if attention := _attention_of(operation):
            self._floats = [_FLOATS[name] for name in attention.shapes if name in _FLOATS]
            self._differentiated = 0 if "filled" in attention.shapes else len(self._floats)

    def check(self) -> None:
        """Raises `KernelFault` if the kernel does not compile, does not run or is wrong."""
        kernel, batches = self._choice.kernel, [self.inputs(x) for x in _DOCUMENT_SHARES]
        # The hosts agree after each stage, since a program with collectives needs them all.
        compiled = self._on_every_host(lambda: self.compile(kernel, batches[0]))
        for inputs in batches:
            found = self._on_every_host(lambda: jax.block_until_ready(compiled(inputs)))  # noqa: B023
            for name, error in self.errors(found, inputs).items():
                if not error <= TOLERANCE:  # NaN fails too.
                    raise self._fault(f"gives a wrong {name}, off by {error:.0%}")

    def compile(self, kernel: Any, inputs: Sequence[jax.Array]) -> Callable[..., list[jax.Array]]:
        """The program from `inputs` to the output and its gradients, by a kernel or its name."""
        function, count = self._lowering.with_kernel(self.operation, kernel), self._differentiated

        def results(inputs: Sequence[jax.Array]) -> list[jax.Array]:
            def output_of(*arrays: jax.Array) -> jax.Array:
                return jax.tree.leaves(function(*arrays, *inputs[count:]))[0]

            if not count:
                return [output_of()]
            output, pull_back = jax.vjp(output_of, *inputs[:count])
            return [output, *pull_back(_normal(self.operation.outputs[0], seed=count))]

        return self._lowering.jit(results).lower(inputs).compile()

    def errors(self, found: Sequence[jax.Array], inputs: Sequence[jax.Array]) -> dict[str, float]:
        """The error of each result of `compile`, as a share of the norm of plain JAX's."""
        of_inputs = self._floats[: self._differentiated]
        names = ["output", *(f"gradient of the {name}" for name in of_inputs)]
        errors = _relative_errors(found, self._reference(inputs))
        return dict(zip(names, map(float, errors), strict=True))

    def inputs(self, document_share: float = _DOCUMENT_SHARES[0]) -> list[jax.Array]:
        """Arrays for the operation's inputs, each on the devices as the layout has it."""
        tensors = self.operation.inputs

        def make() -> list[jax.Array]:
            arrays = [_normal(x, seed) for seed, x in enumerate(tensors[: len(self._floats)])]
            if attention := _attention_of(self.operation):
                arrays[0] /= attention.scale * attention.key_dim.size**0.5  # Logits of about 1.
                masks = tensors[len(arrays) :]
                if "filled" in attention.shapes:
                    filled = math.ceil(attention.memory_length.size * document_share)
                    return [*arrays, jnp.full(masks[0].shape.sizes, filled, masks[0].dtype)]
                return arrays + _segments(attention, masks, document_share)
            return [*arrays, _owners(tensors[2], self._lowering)]

        return jax.jit(make, out_shardings=[self._lowering.sharding(x) for x in tensors])()

    @functools.cached_property
    def _reference(self) -> Callable[..., list[jax.Array]]:
        plain = "blockwise" if _attention_of(self.operation) else "loop"
        return self.compile(plain, self.inputs())

    def _on_every_host(self, stage: Callable[[], Any]) -> Any:
        result = text = None
        try:
            result = stage()
        except Exception as error:  # Pallas, cuDNN and XLA raise many types, some of them private.
            if is_out_of_memory(error) or hosts.is_about_a_lost_host(error):
                raise
            text = f"{type(error).__name__}: {quoted(error)}"
        if text := next(filter(None, hosts.gather(text)), None):
            raise self._fault(f"does not run: {text}")
        return result

    def _fault(self, what: str) -> KernelFault:
        return KernelFault(f"in a trial, {self._choice.binding} {what}")


def _attention_of(operation: Operation) -> PlainAttention | None:
    return operation.function if isinstance(operation.function, PlainAttention) else None


def _with_few_rows(operation: Operation, lowering: Lowering) -> Operation:
    most = dict.fromkeys(lowering.graph.row_dimensions, _ROWS) | {EXPERTS: _EXPERTS}
    sizes = {
        name: min(size, most[name] * lowering.layout.ways_of(name))
        for x in operation.inputs
        for name, size in x.shape
        if name in most
    }

    def resized(x: Tensor) -> Tensor:
        shape = Shape([Dimension(name, sizes.get(name, size)) for name, size in x.shape])
        return Tensor(x.operation, shape, x.dtype)

    small = copy.copy(operation)
    small.inputs, small.outputs = (tuple(map(resized, x)) for x in (small.inputs, small.outputs))
    if attention := _attention_of(operation):
        soft_cap = attention.soft_cap and _SOFT_CAP
        small.function = dataclasses.replace(attention.resized(sizes), soft_cap=soft_cap)
    return small


def _normal(x: Tensor, seed: int) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), x.shape.sizes).astype(x.dtype)


def _segments(
    attention: PlainAttention, tensors: Sequence[Tensor], document_share: float
) -> list[jax.Array]:
    """The ids of the queries and of the keys, if there are any. Each document has some of both."""
    lengths = attention.length, attention.memory_length
    shorter = min(dim.size for dim in lengths)
    segments = []
    for x, dim in zip(tensors, lengths, strict=False):
        places = jax.lax.broadcasted_iota(jnp.int32, x.shape.sizes, x.shape.axis(dim))
        places = (places * (shorter / dim.size)).astype(jnp.int32)
        segments.append((1 + places // max(1, round(shorter * document_share))).astype(x.dtype))
    return segments


def _owners(owners: Tensor, lowering: Lowering) -> jax.Array:
    """Each device's slots in uneven runs, one for each of its experts, and then some empty ones."""
    sizes = lowering.sharding(owners).shard_shape(owners.shape.sizes)
    experts = sizes[owners.shape.axis(EXPERTS)]
    shard = jnp.sort(jax.random.randint(jax.random.key(0), sizes, 0, experts + 1), axis=None)
    copies = [whole // part for whole, part in zip(owners.shape.sizes, sizes, strict=True)]
    return jnp.tile(shard.reshape(sizes), copies).astype(owners.dtype)


@jax.jit
def _relative_errors(found: Sequence[jax.Array], expected: Sequence[jax.Array]) -> list[jax.Array]:
    def norm(x: jax.Array) -> jax.Array:
        return jnp.sqrt(jnp.square(x).sum())

    pairs = [[x.astype(jnp.float32) for x in pair] for pair in zip(found, expected, strict=True)]
    # In documents of one token, some gradients are zero but for rounding.
    return [norm(a - b) / jnp.maximum(norm(b), 0.01 * b.size**0.5) for a, b in pairs]
