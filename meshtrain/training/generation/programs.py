"""The compiled programs of generation, and the cache that they pass on.

    prefill    some prompts, padded to one of a few lengths  ->  their logits and their cache
    insert     copies one row of those into a slot of the batch
    step       a token and a position for each slot          ->  the next logits and cache

A prefill is the model's usual pass, with the training kernels. The batch's cache is an array for
each layer, which `insert` and `step` write where it lies. Nothing here knows what a cache holds.
"""

import functools
import logging
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from meshtrain import language as mt
from meshtrain.data.rows.packing import make_rows
from meshtrain.language import Dimension, Graph, Tensor, TokenFeature, VariableDType
from meshtrain.language.features import Features, token_features
from meshtrain.language.shapes import round_up
from meshtrain.lowering import Lowering
from meshtrain.lowering.kernels.filled import BLOCK_SIZE
from meshtrain.models import Batch
from meshtrain.models.text.generative import GenerativeModel
from meshtrain.training import hosts
from meshtrain.training.device_errors import KernelFault
from meshtrain.training.generation.sampling import next_tokens
from meshtrain.training.kernel_trial import try_kernels
from meshtrain.training.model.definition import Definition
from meshtrain.training.model.loaded import LoadedModel
from meshtrain.training.step.interface import Arrays

Ids = Mapping[str, Sequence[int]]

_SHORTEST_PREFILL = 32

logger = logging.getLogger(__name__)


class Rows(NamedTuple):
    """What the devices hold of some texts, or the tensors, shapes or shardings of that."""

    logits: Any  # [rows, vocab], for the next token.
    cache: list[Any]  # The leaves of the model's cache. A batch's has a tuple of layers for most.


def bucket(size: int) -> int:
    """The least of 32, 48, 64, 96, 128, 192 and so on that is enough."""
    power = max(_SHORTEST_PREFILL, 2 ** math.ceil(math.log2(max(size, 1))))
    return power * 3 // 4 if power > _SHORTEST_PREFILL and size <= power * 3 // 4 else power


def prefill(model: LoadedModel, variables: Arrays, prompts: Sequence[Ids]) -> Rows:
    """Of at most `model.row_multiple` prompts, which are its first rows."""
    longest = {name: max(len(prompt[name]) for prompt in prompts) for name in prompts[0]}
    function, features, inputs = prefill_program(model, longest)
    padded = list(map(dict, [*prompts, *[prompts[-1]] * (model.row_multiple - len(prompts))]))
    rows = make_rows(padded, features, model.encoder.token_ids)
    return function(variables, hosts.place(rows, {name: x.sharding for name, x in inputs.items()}))


def prefill_program(model: LoadedModel, longest: Mapping[str, int]) -> tuple[Any, Features, Any]:
    """The jitted prefill for prompts of at most these lengths, its features and its inputs."""
    features = {}
    for name, feature in token_features(model.definition.model.features()).items():
        usual = feature.length
        size = round_up(bucket(longest[name]), model.shortest_length(usual, 1))
        size = min(size, usual.size) if longest[name] <= usual.size else size
        features[name] = TokenFeature(Dimension(usual.name, size))

    def compile() -> tuple[Any, Features, Any]:
        graph, outputs = prefill_graph(model.definition, features, model.row_multiple)
        outputs = Rows(outputs[0], jax.tree.leaves(outputs[1]))
        lowering = model.lowered(graph)
        inputs = {name: lowering.abstract(x) for name, x in graph.placeholders.items()}
        shardings = _shardings(lowering, outputs)
        return lowering.jit(lowering.function(outputs), out_shardings=shardings), features, inputs

    return model.compiled_once(("prefill", repr(features)), compile)


def cache_lengths(definition: Definition, lengths: Mapping[str, int]) -> dict[str, int]:
    """Rounded up, so that few sizes are ever compiled."""
    decoder = getattr(definition.model, "decoder", None)
    room = (decoder and decoder.most_tokens) or sys.maxsize
    return {name: min(round_up(bucket(size), BLOCK_SIZE), room) for name, size in lengths.items()}


def is_as_read(like: Any, variable: Any) -> bool:
    """Whether a step can read a variable as it is, with no copy."""
    return not isinstance(like, tuple) and like.dtype == variable.dtype


def step_graph(
    definition: Definition, slots: int, lengths: Mapping[str, int]
) -> tuple[Graph, list[Tensor], Rows]:
    """A decoding step, its cache's placeholders and its outputs. Its weights are narrow."""
    model, activation = definition.model, definition.dtype.activation
    assert isinstance(model, GenerativeModel)
    # A prefill of the longest text is never run. It says how large each part of the cache can be.
    features = {name: TokenFeature(Dimension("length", size)) for name, size in lengths.items()}
    fullest, structure = jax.tree.flatten(prefill_graph(definition, features, slots)[1][1])

    def step(batch: Batch) -> tuple[list[Tensor], Rows]:
        token, position = (mt.placeholder(x, batch.dim, "int32") for x in ("token", "position"))
        cache = [mt.placeholder(f"cache {i}", x.shape, x.dtype) for i, x in enumerate(fullest)]
        logits, new = model.step(token, position, jax.tree.unflatten(structure, cache), batch)
        pairs = zip(jax.tree.leaves(new), cache, strict=True)
        return cache, Rows(logits, [mt.transpose(x, old.shape) for x, old in pairs])

    is_narrower = activation.itemsize < definition.dtype.slice.itemsize
    stored = activation if is_narrower else definition.dtype.slice
    narrow = definition.with_dtype(VariableDType(stored, stored, activation))
    graph, (cache, outputs) = narrow.build(step, {}, slots, training=False)
    return graph, cache, outputs


class Programs:
    """The programs for a batch of so many slots, whose texts have at most these lengths.

    All but `weights` and `empty` take the place of the `Rows` that they are given.
    """

    def __init__(self, model: LoadedModel, slots: int, lengths: Mapping[str, int]) -> None:
        self.slots = slots
        self._graph, self._cache, self._outputs = step_graph(model.definition, slots, lengths)
        self._lowering = lowering = _with_working_kernels(model.lowered(self._graph))
        self._replicated = lowering.sharding_of_split({})
        logits = jax.ShapeDtypeStruct(
            self._outputs.logits.shape.sizes,
            jnp.float32,
            sharding=_shardings(lowering, self._outputs).logits,
        )
        self.abstract_rows = Rows(logits, [self._abstract(x, True) for x in self._cache])
        # Slicing a layer's weights out of their stack at every step copies them all on a CPU, and
        # a few on a GPU. There they are cut up only if narrowing them makes a copy anyway.
        dtype = model.definition.dtype
        by_layer = (
            lowering.mesh.platform == "cpu" or dtype.activation.itemsize < dtype.slice.itemsize
        )
        self.abstract_weights = {
            name: self._abstract(variable.value, by_layer and len(variable.stack) > 0)
            for name, variable in self._graph.variables.items()
        }

        def jit(function: Callable[..., Any], like: Any, **options: Any) -> Any:
            shardings = jax.tree.map(lambda x: x.sharding, like)
            return lowering.jit(function, out_shardings=shardings, **options)

        self.step = jit(self._step, self.abstract_rows, donate_argnums=0)
        self.insert = jit(self._insert, self.abstract_rows, donate_argnums=0)
        self.reorder = jit(self._reorder, self.abstract_rows, donate_argnums=0)
        self.empty = jit(
            lambda: jax.tree.map(jnp.zeros_like, self.abstract_rows), self.abstract_rows
        )
        self._converted = {
            name: jit(functools.partial(_as, like), like)
            for name, like in self.abstract_weights.items()
        }
        self.sample = jax.jit(next_tokens, static_argnums=4, out_shardings=self._replicated)
        self.likeliest = jax.jit(_likeliest, static_argnums=1, out_shardings=self._replicated)

    @staticmethod
    def of(model: LoadedModel, slots: int, lengths: Mapping[str, int]) -> "Programs":
        """The model's own."""
        sizes = cache_lengths(model.definition, lengths)
        return model.compiled_once(
            ("decode", slots, repr(sizes)), lambda: Programs(model, slots, sizes)
        )

    def weights(self, variables: Arrays) -> dict[str, Any]:
        """The variables as the step reads them."""
        return {
            name: x if is_as_read(like, x := variables[name]) else self._converted[name](x)
            for name, like in self.abstract_weights.items()
        }

    def _step(self, rows: Rows, weights: Any, tokens: jax.Array, positions: jax.Array) -> Rows:
        inputs = {x.name: _stacked(y) for x, y in zip(self._cache, rows.cache, strict=True)}
        variables = {name: _stacked(x) for name, x in weights.items()}
        function = self._lowering.function(self._outputs)
        logits, cache = function(variables, inputs | {"token": tokens, "position": positions})
        return Rows(logits, list(map(_as, self.abstract_rows.cache, cache)))

    def _insert(self, rows: Rows, prefilled: Rows, row: jax.Array, slot: jax.Array) -> Rows:
        def insert(old: jax.Array, new: jax.Array, axis: int) -> jax.Array:
            new = jax.lax.dynamic_index_in_dim(new, row, axis)
            sizes = (*old.shape[:axis], 1, *old.shape[axis + 1 :])
            new = jax.lax.pad(new, jnp.zeros((), new.dtype), _padding(new.shape, sizes))
            return jax.lax.dynamic_update_index_in_dim(old, new, slot, axis)

        new = Rows(prefilled.logits, list(map(_as, self.abstract_rows.cache, prefilled.cache)))
        return jax.tree.map(insert, rows, new, self._slot_axes)

    def _reorder(self, rows: Rows, sources: jax.Array) -> Rows:
        """Each slot gets a copy of the slot that `sources` names."""
        return jax.tree.map(
            lambda x, axis: jnp.take(x, sources, axis, mode="clip"), rows, self._slot_axes
        )

    @property
    def _slot_axes(self) -> Rows:
        def axes(x: Tensor, like: Any) -> Any:
            axis = x.shape.axis("batch")
            return (axis - 1,) * len(like) if isinstance(like, tuple) else axis

        return Rows(0, list(map(axes, self._cache, self.abstract_rows.cache)))

    def _abstract(self, x: Tensor, by_layer: bool) -> Any:
        """A stand-in for a stack, or one for each layer. A loop or a pipeline takes a stack."""
        whole = self._lowering.abstract(x)
        spec = whole.sharding.spec
        if not by_layer or spec[0] or self._lowering.unroll is False:
            return whole
        sharding = whole.sharding.update(spec=PartitionSpec(*spec[1:]))
        return (whole.update(shape=whole.shape[1:], sharding=sharding),) * whole.shape[0]


def prefill_graph(definition: Definition, features: Any, rows: int) -> tuple[Graph, Any]:
    assert isinstance(definition.model, GenerativeModel)
    return definition.build(definition.model.prefill, features, rows, training=False)


def _shardings(lowering: Lowering, outputs: Any) -> Rows:
    """The logits go to the main mesh, where tokens are chosen."""
    logits = lowering.sharding_of_split(lowering.layout.split(outputs.logits.shape))
    return Rows(logits, [lowering.sharding(x) for x in outputs.cache])


def _with_working_kernels(lowering: Lowering) -> Lowering:
    """The step's lowering. It gets plain JAX if the device's own kernels fail their trial."""
    fastest = lowering.for_decoding_step()
    if lowering.mesh.is_stand_in:
        return fastest
    try:
        try_kernels(fastest)
    except KernelFault as fault:
        logger.warning("Decoding does without the device's own kernels, since %s", fault)
        choices = fastest.kernel_choices.values()
        return lowering.for_decoding_step([x.binding for x in choices if x.kernel.platform])
    return fastest


def _stacked(x: Any) -> jax.Array:
    return jnp.stack(x) if isinstance(x, tuple) else x


def _as(like: Any, stack: jax.Array) -> Any:
    """A stack in the dtype of `like`, and by layer if that is."""
    if not isinstance(like, tuple):
        return stack.astype(like.dtype)
    layers = (jax.lax.index_in_dim(stack, i, keepdims=False) for i in range(len(like)))
    return tuple(layer.astype(like[0].dtype) for layer in layers)


def _padding(sizes: Sequence[int], wanted: Sequence[int]) -> list[tuple[int, int, int]]:
    """It is negative where a prefill's padding is longer than the cache."""
    return [(0, int(extra), 0) for extra in np.subtract(wanted, sizes)]


def _likeliest(logits: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    return jax.lax.top_k(jax.nn.log_softmax(logits), min(count, logits.shape[1]))
