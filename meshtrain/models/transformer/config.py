"""The sizes and options of a Transformer, and the norms and dense layers that follow from them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Literal

import jax
from pydantic import PositiveFloat, PositiveInt

from meshtrain import language as mt
from meshtrain import layers
from meshtrain.language import Dimension, Tensor, UserError
from meshtrain.language.graph import Initializer
from meshtrain.language.shapes import Dimensions, ShapeLike
from meshtrain.models.interface import Rate, adjustable
from meshtrain.models.transformer.experts import Experts

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": mt.relu,
    "gelu": functools.partial(mt.gelu, approximate=False),
    "gelu_tanh": mt.gelu,
    "swish": mt.swish,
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
        if not self.attention_windows:
            raise UserError(
                "Transformer.attention_windows is empty; give each layer of the pattern a window, "
                "or None for no limit, as in [None, 256]"
            )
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

    def normalize(self, x: Tensor, name: str = "norm") -> Tensor:
        """Applies a layer norm or an RMS norm over `d_model`, as the field `norm` says."""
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
        """Applies `layers.dense`, with this Transformer's biases and initializer."""
        return layers.dense(
            x,
            new_dims,
            reduced_dims,
            expert_dims,
            use_bias=self.biases != "none",
            kernel_initializer=self.initializer(),
            name=name,
        )

    def initializer(self, gain: float = 1.0) -> Initializer | None:
        """A normal initializer of `gain` times `init_stddev`, or None for a layer's own default."""
        if self.init_stddev is None and gain == 1:
            return None
        stddev = self.init_stddev or self.d_model**-0.5
        return jax.nn.initializers.normal(gain * stddev)

    def check_length(self, length: int, what: str) -> None:
        """Refuses a sequence length beyond the learned positions. `what` names its setting."""
        if self.positions == "learned" and length > self.max_positions:
            raise UserError(
                f"{what} is {length} tokens, but the model has only {self.max_positions} learned "
                "positions. Shorten it, or raise Transformer.max_positions for a new model."
            )
