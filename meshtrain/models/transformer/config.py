"""The sizes and options of a Transformer, and the norms and dense layers that follow from them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Literal

import jax
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from meshtrain import language as mt
from meshtrain import layers
from meshtrain.language import Dimension, Tensor, UserError
from meshtrain.language.graph import Initializer
from meshtrain.language.shapes import Dimensions, ShapeLike
from meshtrain.models.interface import Rate, adjustable

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": mt.relu,
    "gelu": functools.partial(mt.gelu, approximate=False),
    "gelu_tanh": mt.gelu,
    "swish": mt.swish,
}
_NORMS: dict[str, Callable[..., Tensor]] = {
    "layer": layers.layer_norm,
    "rms": layers.rms_norm,
    "zero_centered_rms": functools.partial(layers.rms_norm, zero_centered=True),
}
# For each value of `biases`, the dense layers that have one. "output" is attention's.
BIASED_LAYERS = {
    "none": set(),
    "all": {"qkv", "output", "other"},
    "except_qkv": {"output", "other"},
    "qkv": {"qkv"},
    "attention": {"qkv", "output"},
    "except_attention": {"other"},
}


@dataclasses.dataclass(frozen=True)
class TransformerConfig:
    """What every part of a Transformer may read. `Transformer` describes the fields."""

    num_layers: PositiveInt
    d_model: PositiveInt
    num_heads: PositiveInt
    d_ff: PositiveInt
    d_kv: PositiveInt | None = None
    num_kv_heads: PositiveInt | None = None
    norm: Literal["layer", "rms", "zero_centered_rms"] = "rms"
    norm_placement: Literal["pre", "post", "sandwich", "output"] = "pre"
    norm_epsilon: PositiveFloat = 1e-6
    positions: Literal["learned", "rotary", "relative"] = "rotary"
    max_positions: PositiveInt = 512
    rotary_base: PositiveFloat = 10_000.0
    relative_buckets: PositiveInt = 32
    relative_max_distance: PositiveInt = 128
    token_types: PositiveInt | None = None
    activation: Literal["relu", "gelu", "gelu_tanh", "swish"] = "relu"
    gated: bool = False
    biases: Literal["none", "all", "except_qkv", "qkv", "attention", "except_attention"] = "none"
    scale_attention: bool = True
    attention_windows: Sequence[PositiveInt | None] = (None,)
    dropout_rate: Rate = adjustable(0.0)
    attention_dropout_rate: Rate = adjustable(0.0)
    init_stddev: PositiveFloat | None = adjustable(None)
    qk_norm: bool | Literal["all_heads"] = False
    query_scalar: PositiveFloat | None = None
    attention_soft_cap: PositiveFloat | None = None
    first_position: NonNegativeInt = 0

    def __post_init__(self) -> None:
        if self.query_scalar and not self.scale_attention:
            raise UserError(
                "Transformer.query_scalar has no effect with Transformer.scale_attention = False"
            )
        if self.first_position and self.positions != "learned":
            raise UserError("Transformer.first_position is for POSITIONS = 'learned'")
        if self.d_kv is None and self.d_model % self.num_heads:
            raise UserError(
                f"D_MODEL = {self.d_model} is not a multiple of NUM_HEADS = {self.num_heads}; "
                "change one, or give the size of a head with D_KV"
            )

    @property
    def model_dim(self) -> Dimension:
        """`d_model`, the size of a hidden state."""
        return Dimension("d_model", self.d_model)

    @property
    def heads(self) -> Dimension:
        """`heads`, the heads of the queries."""
        return Dimension("heads", self.num_heads)

    @property
    def kv_heads(self) -> Dimension:
        """`kv_heads`, the heads of the keys and values."""
        return Dimension("kv_heads", self.num_kv_heads or self.num_heads)

    @property
    def head_dim(self) -> Dimension:
        """`d_kv`, the size of one head."""
        return Dimension("d_kv", self.d_kv or self.d_model // self.num_heads)

    @property
    def attention_scale(self) -> float:
        """What the products of queries and keys are multiplied by."""
        return (self.query_scalar or self.head_dim.size) ** -0.5 if self.scale_attention else 1.0

    def normalize(self, x: Tensor, name: str = "norm", dim: Dimensions = "d_model") -> Tensor:
        """Applies the kind of norm that the field `norm` names, over `dim`."""
        return _NORMS[self.norm](x, dim, self.norm_epsilon, name)

    def dense(
        self,
        x: Tensor,
        new_dims: ShapeLike,
        name: str,
        reduced_dims: Dimensions = "d_model",
        expert_dims: Dimensions = (),
    ) -> Tensor:
        """Applies `layers.dense`, with the feed-forward network's biases and initializer."""
        return layers.dense(
            x,
            new_dims,
            reduced_dims,
            expert_dims,
            use_bias="other" in BIASED_LAYERS[self.biases],
            kernel_initializer=self.initializer(),
            name=name,
        )

    def initializer(self, gain: float = 1.0) -> Initializer | None:
        """A normal initializer of `gain` times `init_stddev`, or None for a layer's own default."""
        if self.init_stddev is None and gain == 1:
            return None
        stddev = self.init_stddev or self.d_model**-0.5
        return jax.nn.initializers.normal(gain * stddev)

    @property
    def most_tokens(self) -> int | None:
        """The longest text that it has positions for, if they are learned."""
        return self.max_positions - self.first_position if self.positions == "learned" else None

    def check_length(self, length: int, what: str) -> None:
        """Refuses a sequence length beyond the learned positions. `what` names its setting."""
        if (room := self.most_tokens) and length > room:
            raise UserError(
                f"{what} is {length} tokens, but the model has only {room} learned "
                "positions. Shorten it, or raise Transformer.max_positions for a new model."
            )
