"""Gated DeltaNet (Yang et al., 2025), as Qwen3.5 has it: a recurrent layer in attention's place.

    q, k, v    dense layers, each followed by a short causal convolution
    output     the gated delta rule of `layers/delta_rule.py`, a norm, a gate and a dense layer

The recurrence needs whole rows. Within it the heads are named `state_heads`, so that the axis which
splits the length elsewhere may split them. The renaming is then an all-to-all.
"""

import dataclasses
import math
from typing import Any

import gin
import jax
import jax.numpy as jnp
from pydantic import PositiveInt

from meshtrain import language as mt
from meshtrain import layers
from meshtrain.language import Dimension, Tensor, UserError
from meshtrain.language.operations.shaping import rename_dimensions
from meshtrain.language.shapes import Dimensions, ShapeLike
from meshtrain.layers.delta_rule import KEY, VALUE, delta_rule, delta_step
from meshtrain.models.interface import Tokens
from meshtrain.models.transformer.config import ACTIVATIONS, TransformerConfig
from meshtrain.models.transformer.layer import Layer, Mixer, StackInputs

_TAPS = "_taps"


@gin.register
@dataclasses.dataclass(frozen=True)
class GatedDeltaNet(Mixer):
    """Its cache has one size at any length. Its state and convolution start anew in each document.

    Args:
        num_heads: The number of heads. By default it is the Transformer's.
        num_key_heads: The number of query and key heads, if heads share them.
        d_key: The size of a query and of a key. By default it is the Transformer's `d_kv`.
        d_value: The size of a value, likewise.
        taps: How many tokens the convolution reads, the token itself included.
    """

    num_heads: PositiveInt | None = None
    num_key_heads: PositiveInt | None = None
    d_key: PositiveInt | None = None
    d_value: PositiveInt | None = None
    taps: PositiveInt = 4

    def mix(self, x: Tensor, layer: Layer, inputs: StackInputs) -> tuple[Tensor, Any]:
        config, tokens, length = inputs.config, inputs.tokens, inputs.tokens.length
        if not inputs.causal:
            raise UserError("GatedDeltaNet reads a text from its start, so it is for a decoder")
        projected = self._projected(x, config)
        windows = {name: self._earlier(y, tokens) for name, y in projected.items()}
        log_decay, strength = (mt.where(tokens.real, y, 0) for y in self._gates(x, config))
        starts = tokens.real & mt.not_equal(tokens.segments, _before(tokens.segments, 1, length))

        there = {length.name: f"_{length.name}", "heads": "state_heads"}
        operands = *self._convolved(windows, config), log_decay, strength
        q, k, v, log_decay, strength = (rename_dimensions(y, there) for y in operands)
        output, state = delta_rule(q, k, v, log_decay, strength, mt.anonymize(starts, length))
        output = rename_dimensions(output, {new: old for old, new in there.items()})
        return self._output(output, x, config), (projected, state)

    def cache(self, entries: Any, layer: Layer, inputs: StackInputs) -> Any:
        """The convolution's last window, and the state."""
        projected, state = entries
        places = inputs.last_position + mt.range(Dimension(_TAPS, self.taps)) - (self.taps - 1)
        length = inputs.tokens.length
        return {name: mt.gather(y, places, length) for name, y in projected.items()}, state

    def step(self, x: Tensor, cache: Any, layer: Layer, inputs: StackInputs) -> tuple[Tensor, Any]:
        (windows, state), config, shape = cache, inputs.config, x.shape
        x = mt.reshape(x, shape - inputs.tokens.length)
        is_earlier = mt.range(Dimension(_TAPS, self.taps)) < self.taps - 1
        windows = {
            name: mt.where(is_earlier, mt.shift(windows[name], -1, _TAPS, wrap=False), y)
            for name, y in self._projected(x, config).items()
        }
        by_tap = {name: mt.unstack(window, _TAPS) for name, window in windows.items()}
        operands = *self._convolved(by_tap, config), *self._gates(x, config)
        q, k, v, log_decay, strength = (
            mt.rename_dimension(y, "heads", "state_heads") for y in operands
        )
        output, state = delta_step(q, k, v, log_decay, strength, state)
        output = self._output(mt.rename_dimension(output, "state_heads", "heads"), x, config)
        return mt.reshape(output, shape), (windows, state)

    def _heads(self, config: TransformerConfig) -> Dimension:
        return Dimension("heads", self.num_heads or config.num_heads)

    def _projected(self, x: Tensor, config: TransformerConfig) -> dict[str, Tensor]:
        heads, size = self._heads(config), config.head_dim.size
        key_heads = Dimension("heads", self.num_key_heads or heads.size)
        if heads.size % key_heads.size:
            raise UserError(
                f"GatedDeltaNet has {heads.size} heads, which is not a multiple of its "
                f"num_key_heads = {key_heads.size}"
            )
        of_keys = [key_heads, Dimension(KEY, self.d_key or size)]
        of_values = [heads, Dimension(VALUE, self.d_value or size)]
        dims = {"queries": of_keys, "keys": of_keys, "values": of_values}
        return {name: _dense(x, dims[name], name, config) for name in dims}

    def _earlier(self, x: Tensor, tokens: Tokens) -> list[Tensor]:
        """What each tap reads: `x` of an earlier token, or zeros before the document's start."""
        length, taps = tokens.length, [x]
        for distance in range(1, self.taps):
            is_within = mt.equal(tokens.segments, _before(tokens.segments, distance, length))
            taps.insert(0, mt.where(is_within, _before(x, distance, length), 0))
        return taps

    def _convolved(
        self, windows: dict[str, list[Tensor]], config: TransformerConfig
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The queries, keys and values, for each head."""
        taps, results = Dimension(_TAPS, self.taps), {}
        for name, window in windows.items():
            channels = window[-1].shape.dims[-2:]
            kernel = mt.get_variable(f"{name}/convolution", [taps, *channels], input_dims=taps)
            weights = mt.unstack(mt.cast(kernel, "float32"), taps)
            first, *others = (x * weight for x, weight in zip(window, weights, strict=True))
            results[name] = ACTIVATIONS[config.activation](sum(others, first))

        dtype, heads = windows["values"][-1].dtype, self._heads(config)
        q, k = (_unit_length(results[name]) for name in ("queries", "keys"))
        q, k = (_for_each(mt.cast(x, dtype), heads) for x in (q * q.shape[KEY].size ** -0.5, k))
        return q, k, mt.cast(results["values"], dtype)

    def _gates(self, x: Tensor, config: TransformerConfig) -> tuple[Tensor, Tensor]:
        """The log of each token's decay, and the strength of its change."""
        heads = self._heads(config)
        log_rate = mt.get_variable("log_rate", heads, "float32", _first_log_rate, input_dims=())
        time_bias = mt.get_variable("time_bias", heads, "float32", _first_time_bias, input_dims=())
        time, strength = (
            mt.cast(_dense(x, heads, name, config), "float32") for name in ("time", "strength")
        )
        return mt.softplus(time + time_bias) * -mt.exp(log_rate), mt.sigmoid(strength)

    def _output(self, recalled: Tensor, x: Tensor, config: TransformerConfig) -> Tensor:
        dims = recalled.shape.select(["heads", VALUE])
        normed = layers.rms_norm(recalled, VALUE, config.norm_epsilon, "recall_norm")
        gated = normed * mt.swish(_dense(x, dims, "recall_gate", config))
        return _dense(gated, config.model_dim, "recall", config, dims)


def _dense(
    x: Tensor, new: ShapeLike, name: str, config: TransformerConfig, reduced: Dimensions = "d_model"
) -> Tensor:
    return layers.dense(
        x, new, reduced, use_bias=False, kernel_initializer=config.initializer(), name=name
    )


def _before(x: Tensor, distance: int, length: Dimension) -> Tensor:
    return mt.shift(x, distance, length, wrap=False)


def _unit_length(x: Tensor) -> Tensor:
    return x * mt.rsqrt(mt.reduce_sum(mt.square(x), KEY) + 1e-6)


def _for_each(x: Tensor, heads: Dimension) -> Tensor:
    """`x` with each of its heads repeated, so that there are so many."""
    own = x.shape["heads"]
    group = Dimension("_group", heads.size // own.size)
    repeated = mt.broadcast(x, x.shape.replace(own, own, group))
    return mt.replace_dimensions(repeated, [own, group], heads)


# The first values are Mamba 2's: a head forgets in anything from one token to a thousand.


def _first_log_rate(key: jax.Array, sizes: Any, dtype: Any) -> jax.Array:
    return jnp.log(jax.random.uniform(key, sizes, dtype, 1, 16))


def _first_time_bias(key: jax.Array, sizes: Any, dtype: Any) -> jax.Array:
    time = jnp.exp(jax.random.uniform(key, sizes, dtype, math.log(1e-3), math.log(0.1)))
    return jnp.log(jnp.expm1(time))  # Its softplus is that time.
