"""One Transformer stack for every family. BERT, T5, GPT and Llama differ only by its settings."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import gin
import jax
from pydantic import PositiveFloat, PositiveInt

from meshtrain import language as mt
from meshtrain import layers
from meshtrain.language import Dimension, Tensor, UserError
from meshtrain.language.shapes import Dimensions, ShapeLike
from meshtrain.language.variables import Initializer
from meshtrain.models.interface import Rate, Tokens, adjustable
from meshtrain.models.transformer.experts import Experts

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": mt.relu,
    "gelu": functools.partial(mt.gelu, approximate=False),
    "gelu_tanh": mt.gelu,
    "swish": mt.swish,
}

# Each attention sublayer's keys and values, by name, stacked on `layers`.
KeysAndValues = dict[str, tuple[Tensor, Tensor]]


class Memory(NamedTuple):
    """An encoder's output, along `memory_length`."""

    hidden: Tensor
    segments: Tensor


class Cache(NamedTuple):
    """What a decoding step knows of the tokens before it, along `cache_length`."""

    entries: KeysAndValues
    segments: Tensor
    offset: Tensor  # Where the step's own token goes.


@gin.register
@dataclasses.dataclass(frozen=True)
class Transformer:
    """The sizes and options of a stack. docs/models.md describes each."""

    num_layers: PositiveInt
    d_model: PositiveInt
    num_heads: PositiveInt
    d_ff: PositiveInt
    d_kv: PositiveInt | None = None
    num_kv_heads: PositiveInt | None = None
    norm: Literal["layer", "rms"] = "rms"
    norm_placement: Literal["pre", "post"] = "pre"
    norm_epsilon: PositiveFloat = 1e-6
    positions: Literal["learned", "rotary", "relative"] = "rotary"
    max_positions: PositiveInt = 512
    rotary_base: PositiveFloat = 10_000.0
    relative_buckets: PositiveInt = 32
    relative_max_distance: PositiveInt = 128
    token_types: PositiveInt | None = None
    activation: Literal["relu", "gelu", "gelu_tanh", "swish"] = "relu"
    gated: bool = False
    biases: Literal["none", "all", "except_qkv"] = "none"
    scale_attention: bool = True
    attention_windows: Sequence[PositiveInt | None] = (None,)
    experts: Experts | None = None
    dropout_rate: Rate = adjustable(0.0)
    attention_dropout_rate: Rate = adjustable(0.0)
    init_stddev: PositiveFloat | None = adjustable(None)

    def __post_init__(self) -> None:
        if not self.attention_windows or self.num_layers % len(self.attention_windows):
            raise UserError(
                f"{self.num_layers} layers are not a whole number of repeats of the pattern "
                f"Transformer.attention_windows = {list(self.attention_windows)}"
            )
        if self.d_kv is None and self.d_model % self.num_heads:
            raise UserError(
                f"D_MODEL = {self.d_model} is not a multiple of NUM_HEADS = {self.num_heads}; "
                "change one, or give the size of a head with D_KV"
            )

    @property
    def model_dim(self) -> Dimension:
        return Dimension("d_model", self.d_model)

    @property
    def heads(self) -> Dimension:
        return Dimension("heads", self.num_heads)

    @property
    def kv_heads(self) -> Dimension:
        return Dimension("kv_heads", self.num_kv_heads or self.num_heads)

    @property
    def head_dim(self) -> Dimension:
        return Dimension("d_kv", self.d_kv or self.d_model // self.num_heads)

    def __call__(
        self,
        x: Tensor,
        tokens: Tokens,
        *,
        training: bool,
        causal: bool = False,
        memory: Memory | None = None,
        cache: Cache | None = None,
    ) -> tuple[Tensor, KeysAndValues]:
        """The hidden states for embedded tokens `x`, and the keys and values made on the way."""
        return _Pass(self, tokens, training, causal, memory, cache).run(x)

    def normalize(self, x: Tensor, name: str = "norm") -> Tensor:
        norm = layers.layer_norm if self.norm == "layer" else layers.rms_norm
        return norm(x, self.model_dim, self.norm_epsilon, name)

    def dense(
        self,
        x: Tensor,
        new_dims: ShapeLike,
        name: str,
        reduced_dims: Dimensions = "d_model",
        expert_dims: Dimensions = (),
    ) -> Tensor:
        use_bias = self.biases != "none"
        initializer = self.initializer()
        return layers.dense(
            x,
            new_dims,
            reduced_dims,
            expert_dims,
            use_bias,
            kernel_initializer=initializer,
            name=name,
        )

    def feed_forward(self, x: Tensor, width: float = 1, expert_dims: Dimensions = ()) -> Tensor:
        dense = functools.partial(self.dense, expert_dims=expert_dims)
        hidden_dim = Dimension("d_ff", round(width * self.d_ff))
        activation = ACTIVATIONS[self.activation]
        if self.gated:
            hidden = activation(dense(x, hidden_dim, "gate")) * dense(x, hidden_dim, "linear")
        else:
            hidden = activation(dense(x, hidden_dim, "up"))
        return dense(hidden, self.model_dim, "down", hidden_dim)

    def initializer(self, gain: float = 1.0) -> Initializer | None:
        """Normal, with `init_stddev`. None leaves each layer its own default."""
        if self.init_stddev is None and gain == 1:
            return None
        return jax.nn.initializers.normal(gain * (self.init_stddev or self.d_model**-0.5))

    def check_length(self, length: int, what: str) -> None:
        if self.positions == "learned" and length > self.max_positions:
            raise UserError(
                f"{what} is {length} tokens, but the model has only {self.max_positions} learned "
                "positions. Shorten it, or raise Transformer.max_positions for a new model."
            )


@dataclasses.dataclass
class _Pass:
    """One pass of some tokens through a stack."""

    config: Transformer
    tokens: Tokens
    training: bool
    causal: bool
    memory: Memory | None
    cache: Cache | None
    # For the block being built: the keys and values that it is given, and those that it makes.
    cached: KeysAndValues = dataclasses.field(init=False)
    made: KeysAndValues = dataclasses.field(init=False)

    def run(self, x: Tensor) -> tuple[Tensor, KeysAndValues]:
        config = self.config
        x = self._between_blocks(self._add_learned_embeddings(x))
        if config.norm_placement == "post":
            x = config.normalize(x)
        bias = self._relative_bias() if config.positions == "relative" else None

        def block(x: Tensor, cached: KeysAndValues) -> tuple[Tensor, KeysAndValues]:
            self.cached, self.made = cached, {}
            for index, window in enumerate(config.attention_windows):
                layer = f"layer_{index}"
                x = self._residual(f"{layer}/attention", self._self_attention, x, window, bias)
                if self.memory:
                    x = self._residual(f"{layer}/cross_attention", self._cross_attention, x)
                x = self._residual(f"{layer}/feed_forward", self._feed_forward, x)
            return x, self.made

        repeats = Dimension("layers", config.num_layers // len(config.attention_windows))
        x, made = mt.repeat(
            block, self._dropout(x), repeats, self.cache.entries if self.cache else {}
        )
        if config.norm_placement == "pre":
            x = self._dropout(config.normalize(x))
        return self._within_blocks(x), made

    def _residual(
        self, name: str, sublayer: Callable[..., Tensor], x: Tensor, *args: Any
    ) -> Tensor:
        with mt.variable_scope(name):
            is_pre_norm = self.config.norm_placement == "pre"
            y = sublayer(self._within_blocks(self.config.normalize(x) if is_pre_norm else x), *args)
            x += self._dropout(self._between_blocks(y))
            return x if is_pre_norm else self.config.normalize(x)

    # Between blocks the length has a name of its own, so that it may share an axis with the heads.
    def _between_blocks(self, x: Tensor) -> Tensor:
        return mt.rename_dimension(x, self.tokens.length, f"residual_{self.tokens.length.name}")

    def _within_blocks(self, x: Tensor) -> Tensor:
        return mt.rename_dimension(x, f"residual_{self.tokens.length.name}", self.tokens.length)

    def _self_attention(self, x: Tensor, window: int | None, bias: Tensor | None) -> Tensor:
        config, cache, name = self.config, self.cache, x.graph.scope
        q, (k, v) = self._queries(x), self._keys_and_values(x)
        if config.positions == "rotary":
            q, k = (
                layers.rotary_embedding(y, self.tokens.positions, "d_kv", config.rotary_base)
                for y in (q, k)
            )
        k, v, segments = (
            mt.rename_dimension(y, self.tokens.length, self._key_length.name)
            for y in (k, v, self.tokens.segments)
        )
        self.made[name] = k, v
        if cache:
            k, v = write_entry(self.cached[name], (k, v), cache.offset)
            segments = cache.segments
        offset = cache.offset if cache else None
        return self._attend(
            q, k, v, segments, bias=bias, causal=self.causal, window=window, offset=offset
        )

    def _cross_attention(self, x: Tensor) -> Tensor:
        assert self.memory
        name = x.graph.scope
        if self.cache:
            k, v = self.cached[name]
        else:
            k, v = self.made[name] = self._keys_and_values(self.memory.hidden)
        return self._attend(self._queries(x), k, v, self.memory.segments)

    def _feed_forward(self, x: Tensor) -> Tensor:
        if experts := self.config.experts:
            return experts(x, self.tokens, self.config.feed_forward, self.training)
        return self.config.feed_forward(x)

    def _queries(self, x: Tensor) -> Tensor:
        # Where logits are not scaled, smaller queries give them the same size at the start.
        gain = 1.0 if self.config.scale_attention else self.config.head_dim.size**-0.5
        return self._project(x, self.config.heads, "query", gain)

    def _keys_and_values(self, x: Tensor) -> tuple[Tensor, Tensor]:
        heads = self.config.kv_heads
        return self._project(x, heads, "key"), self._project(x, heads, "value")

    def _project(self, x: Tensor, heads: Dimension, name: str, gain: float = 1.0) -> Tensor:
        return layers.dense(
            x,
            [heads, self.config.head_dim],
            "d_model",
            use_bias=self.config.biases == "all",
            kernel_initializer=self.config.initializer(gain),
            name=name,
        )

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, segments: Tensor, **masks: Any) -> Tensor:
        config = self.config
        attended = mt.attention(
            q,
            k,
            v,
            length=self.tokens.length,
            memory_length=segments.shape[-1],
            key_dim="d_kv",
            grouped_heads=("heads", "kv_heads"),
            scale=None if config.scale_attention else 1.0,
            segments=(self.tokens.segments, segments),
            dropout_rate=config.attention_dropout_rate if self.training else 0.0,
            **masks,
        )
        return config.dense(attended, config.model_dim, "output", ["heads", "d_kv"])

    @property
    def _key_length(self) -> Dimension:
        if self.cache:
            return self.cache.segments.shape[-1]
        return Dimension(f"memory_{self.tokens.length.name}", self.tokens.length.size)

    def _add_learned_embeddings(self, x: Tensor) -> Tensor:
        config = self.config
        embed = functools.partial(
            layers.embedding, output_dim=config.model_dim, initializer=config.initializer()
        )
        if config.positions == "learned":
            config.check_length(self.tokens.length.size, "the length in TASK_FEATURE_LENGTHS")
            positions = Dimension("positions", config.max_positions)
            x += embed(self.tokens.positions, positions, name="position_embedding")
        if config.token_types:
            types = Dimension("token_types", config.token_types)
            x += embed(mt.constant(0), types, name="token_type_embedding")
        return x

    def _relative_bias(self) -> Tensor:
        config = self.config
        queries = mt.range(self.tokens.length) + (self.cache.offset if self.cache else 0)
        buckets = layers.relative_position_bucket(
            mt.range(self._key_length) - queries,
            bidirectional=not self.causal,
            num_buckets=config.relative_buckets,
            max_distance=config.relative_max_distance,
        )
        buckets_dim = Dimension("buckets", config.relative_buckets)
        return layers.embedding(buckets, buckets_dim, config.heads, name="relative_bias")

    def _dropout(self, x: Tensor) -> Tensor:
        return mt.dropout(x, self.training, rate=self.config.dropout_rate)


def write_entry(
    entry: tuple[Tensor, Tensor], new: tuple[Tensor, Tensor], index: Tensor
) -> tuple[Tensor, Tensor]:
    """Cached keys and values, with those of one more token written at `index`."""
    k, v = (mt.update_slice(*pair, index, "cache_length") for pair in zip(entry, new, strict=True))
    return k, v
