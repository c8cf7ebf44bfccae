"""One Transformer stack for every family. BERT, T5, GPT and Llama differ only by its settings.

The layers follow a repeating pattern. The pattern is compiled once and run in a loop, with its
variables stacked on that loop's dimension. Any layers that are left over run after the loop. Dense
layers before the experts, and layers that reuse keys and values, have loops of their own. With 6
layers, `dense_layers = 1` and `attention_windows = [None, 256]`:

    layer     0                1        2        3        4        5
    window    None             256      None     256      None     256
    scope     leading/layer_0  layer_0  layer_1  layer_0  layer_1  remainder/layer_0
    index     leading=0        layers=0          layers=1          remainder=0

A pipeline splits `layers`.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import gin
import jax
from pydantic import NonNegativeInt, PositiveInt

from meshtrain import language as mt
from meshtrain import layers
from meshtrain.language import Dimension, Tensor, UserError
from meshtrain.language.shapes import Dimensions
from meshtrain.models.interface import Tokens
from meshtrain.models.transformer.block import Entries, TransformerBlock
from meshtrain.models.transformer.config import TransformerConfig
from meshtrain.models.transformer.experts.mixture import Experts
from meshtrain.models.transformer.feed_forward import FeedForward
from meshtrain.models.transformer.layer import Layer, Memory, Mixer, StackInputs
from meshtrain.models.transformer.layer_embeddings import LayerEmbeddings
from meshtrain.models.transformer.mixers.attention import Attention
from meshtrain.models.transformer.mixers.latent import LatentAttention
from meshtrain.models.transformer.rotary import Rotary
from meshtrain.models.transformer.sublayers import LENT, sublayers

# For each loop, and each place in its pattern, that layer's cache. Its tensors have the loop's
# dimension first.
Cache = list[list[Entries]]


class _Loop(NamedTuple):
    """Consecutive layers that repeat one pattern."""

    scope: str
    dim: Dimension
    first: int  # The number of its first layer.
    pattern: list[Layer]


@gin.register
@dataclasses.dataclass(frozen=True)
class Transformer(TransformerConfig):
    """A stack of Transformer layers, from embedded tokens to hidden states.

        Transformer(num_layers=12, d_model=768, num_heads=12, d_ff=3072, gated=True)

    Args:
        num_layers: The number of layers.
        d_model: The size of a hidden state.
        num_heads: The number of query heads.
        d_ff: The hidden size of the feed-forward network.
        d_kv: The size of a head. By default it is `d_model / num_heads`.
        num_kv_heads: The number of key and value heads, if query heads share them.
        norm: Layer norm, RMS norm, or Gemma's RMS norm, whose scale is 1 plus its variable.
        norm_placement: Before each sublayer, after its residual connection, both before the
            sublayer and after it, or only on its 'output'.
        norm_epsilon: Is added to the variance in a norm.
        positions: A learned table, rotary positions, or T5's relative bias.
        max_positions: The rows of the learned table.
        rotary_base: The base of the rotary frequencies.
        relative_buckets: The number of distances that the relative bias tells apart.
        relative_max_distance: The distance from which all share the last bucket.
        token_types: The rows of BERT's table of token types. A pair's second text is of type 1.
        activation: That of the feed-forward network.
        gated: Multiplies the activation by a second projection, as in SwiGLU.
        biases: Which dense layers have a bias.
        scale_attention: Divides the attention logits by the root of `d_kv`.
        attention_windows: The repeating pattern of layers, as each one's window or None.
        dropout_rate: For the embeddings, each sublayer's output and a pre-norm stack's output.
        attention_dropout_rate: For the attention probabilities.
        init_stddev: For the kernels. By default it is one over the root of their inputs.
        qk_norm: Normalises each head of the queries and of the keys, or 'all_heads' together.
        query_scalar: The attention logits are divided by the root of this, in place of `d_kv`.
        attention_soft_cap: Bounds the attention logits smoothly, as `cap * tanh(logits / cap)`.
        first_position: The row of the learned table for a text's first token. RoBERTa's is 2.
        attention: The part that does self-attention and cross-attention.
        mlp: The part that is the feed-forward network, or each expert.
        block: The part that joins a layer's sublayers with norms and residual connections.
        rotary: The part that applies rotary positions.
        local_rotary: Takes the place of `rotary` in the layers that have a window.
        mixers: The repeating pattern of layers, as each one's mixer. None stands for `attention`.
        rotary_layers: Likewise, whether each has rotary positions. The others have none.
        experts: Makes each feed-forward network a mixture of experts.
        dense_layers: The number of first layers that have no experts.
        shared_kv_layers: The number of last layers that have no keys and values of their own. Each
            reads those of the last earlier layer with the same window.
        shared_kv_d_ff: The hidden size of their feed-forward networks. By default it is `d_ff`.
        layer_embeddings: The part that gives each layer an embedding of its own.
    """

    attention: Attention = Attention()
    mlp: FeedForward = FeedForward()
    block: TransformerBlock = TransformerBlock()
    rotary: Rotary = Rotary()
    local_rotary: Rotary | None = None
    mixers: Sequence[Mixer | None] = (None,)
    rotary_layers: Sequence[bool] = (True,)
    experts: Experts | None = None
    dense_layers: NonNegativeInt = 0
    shared_kv_layers: NonNegativeInt = 0
    shared_kv_d_ff: PositiveInt | None = None
    layer_embeddings: LayerEmbeddings | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_patterns()
        self._check_rotary_settings()
        self._check_shared_keys()

    def layer(self, number: int) -> Layer:
        """The description of one layer, counted from 0."""
        mixer = self.mixers[number % len(self.mixers)]
        window = self.attention_windows[number % len(self.attention_windows)]
        has_rotary = self.rotary_layers[number % len(self.rotary_layers)]
        reuses_keys = number >= self.num_layers - self.shared_kv_layers
        return Layer(
            mixer or self.attention,
            window,
            self._rotary_for(window) if has_rotary else None,
            d_ff=(reuses_keys and self.shared_kv_d_ff) or self.d_ff,
            has_experts=bool(self.experts) and number >= self.dense_layers,
            reuses_keys=reuses_keys,
        )

    @property
    def stale_cache_lengths(self) -> set[int]:
        """The lengths at which a text's earlier tokens get other keys, which voids its cache."""
        rotaries = self.rotary, self.local_rotary
        return {length for x in rotaries if x for length in x.stale_lengths}

    def __call__(
        self,
        x: Tensor,
        tokens: Tokens,
        *,
        training: bool,
        causal: bool = False,
        memory: Memory | None = None,
        is_second: Tensor | None = None,
        vocab: Dimension | None = None,
        prefills: bool = False,
        cache: Cache | None = None,
    ) -> tuple[Tensor, Cache]:
        """The last hidden states, and the cache if it `prefills` or is given one.

        Args:
            x: The embedded `tokens`, as `[batch, length, d_model]`. The result has that shape too.
            causal: A token sees no later one.
            memory: An encoder's output. With it, each layer also has cross-attention.
            is_second: `[batch, length]`, true for the tokens of a pair's second text.
            vocab: The rows of a table of `layer_embeddings`.
            prefills: Each row holds one prompt, whose cache is wanted.
            cache: With it, this is a decoding step, and each row has one token.
        """
        if training:  # Every run builds this graph. Inference may pad its rows further.
            self.check_length(tokens.length.size, "the length in TASK_FEATURE_LENGTHS")
        inputs = StackInputs(self, tokens, training, causal, memory, prefills)
        embeddings = None
        if self.layer_embeddings:
            assert vocab
            embeddings = self.layer_embeddings(tokens.ids, x, vocab, self)
        x = inputs.to_residual(self._add_learned_embeddings(x, tokens, is_second))
        if self.norm_placement == "post":
            x = self.normalize(x)
        if self.positions == "relative":
            bias = self._relative_bias(inputs, is_decoding_step=cache is not None)
            inputs = dataclasses.replace(inputs, position_bias=bias)
        x = inputs.dropout(x)

        new_cache: Cache = []
        for index, loop in enumerate(self._loops()):
            x, entries = self._repeat(x, loop, inputs, cache[index] if cache else None, embeddings)
            for layer, of_layer in zip(loop.pattern, entries, strict=True):
                if lent := of_layer.pop(LENT, None):
                    last = jax.tree.map(lambda y: mt.unstack(y, y.shape[0])[-1], lent)
                    inputs = dataclasses.replace(inputs, lent={**inputs.lent, layer.window: last})
            new_cache.append(entries)

        if self.norm_placement != "post":
            x = inputs.dropout(self.normalize(x))
        return inputs.from_residual(x), new_cache

    def feed_forward(self, x: Tensor, d_ff: int, expert_dims: Dimensions = ()) -> Tensor:
        """Applies `mlp`, with this hidden size. Each index of `expert_dims` has its own weights."""
        dense = functools.partial(self.dense, expert_dims=expert_dims)
        return self.mlp(x, Dimension("d_ff", d_ff), dense, self)

    def _loops(self) -> Iterator[_Loop]:
        period = math.lcm(*map(len, (self.mixers, self.attention_windows, self.rotary_layers)))
        first_reusing = self.num_layers - self.shared_kv_layers
        sections = [
            ("leading/", "leading", 0, self.dense_layers),
            ("", "layers", self.dense_layers, first_reusing),
            ("reusing/", "reusing", first_reusing, self.num_layers),
        ]
        for scope, dim, start, end in sections:
            if pattern := [self.layer(n) for n in range(start, min(start + period, end))]:
                repeats, left_over = divmod(end - start, len(pattern))
                yield _Loop(scope, Dimension(dim, repeats), start, pattern)
                if left_over:  # A loop of one pass, since REMAT acts on loops.
                    once = Dimension("remainder", 1)
                    yield _Loop(f"{scope}remainder/", once, end - left_over, pattern[:left_over])

    def _repeat(
        self,
        x: Tensor,
        loop: _Loop,
        inputs: StackInputs,
        cache: list[Entries] | None,
        embeddings: Tensor | None,
    ) -> tuple[Tensor, list[Entries]]:
        """Runs a loop. Each place in its pattern has a cache, embeddings and entries."""
        places = Dimension("_place", len(loop.pattern))
        by_place: list[Any] = [None] * places.size
        if embeddings is not None:
            own = mt.slice(embeddings, loop.first, loop.dim.size * places.size, "_layer")
            by_place = mt.unstack(mt.replace_dimensions(own, "_layer", [loop.dim, places]), places)

        def one_repeat(x: Tensor, slices: Any) -> tuple[Tensor, list[Entries]]:
            entries = []
            for place, (layer, of_layer) in enumerate(zip(loop.pattern, slices, strict=True)):
                with mt.variable_scope(f"{loop.scope}layer_{place}"):
                    x, new = self.block(x, sublayers(self, layer, inputs, *of_layer), inputs)
                entries.append(new)
            return x, entries

        stacked = list(itertools.zip_longest(cache or (), by_place))
        return mt.repeat(one_repeat, x, loop.dim, stacked)

    def _add_learned_embeddings(
        self, x: Tensor, tokens: Tokens, is_second: Tensor | None
    ) -> Tensor:
        """Adds the vectors of learned positions and of token types, if the model has them."""
        embed = functools.partial(
            layers.embedding, output_dim=self.model_dim, initializer=self.initializer()
        )
        if self.positions == "learned":
            positions = Dimension("positions", self.max_positions)
            x += embed(tokens.positions + self.first_position, positions, name="position_embedding")
        if self.token_types:
            types = Dimension("token_types", self.token_types)
            ids = mt.constant(0) if is_second is None else mt.cast(is_second, "int32")
            x += embed(ids, types, name="token_type_embedding")
        return x

    def _relative_bias(self, inputs: StackInputs, is_decoding_step: bool) -> Tensor:
        """T5's bias on the attention logits, for all layers, as `StackInputs` has it."""
        if is_decoding_step:
            offsets = -mt.range(Dimension("_distance", self.relative_max_distance + 1))
        else:
            offsets = mt.range(inputs.key_length) - mt.range(inputs.tokens.length)
        buckets = layers.relative_position_bucket(
            offsets,
            bidirectional=not inputs.causal,
            num_buckets=self.relative_buckets,
            max_distance=self.relative_max_distance,
        )
        buckets_dim = Dimension("buckets", self.relative_buckets)
        return layers.embedding(buckets, buckets_dim, self.heads, name="relative_bias")

    def _rotary_for(self, window: int | None) -> Rotary | None:
        """The rotary object of a layer with this window, if the positions are rotary."""
        if self.positions != "rotary":
            return None
        if window and self.local_rotary:
            return self.local_rotary
        return self.rotary

    def _check_patterns(self) -> None:
        for name in ("attention_windows", "mixers", "rotary_layers"):
            if not getattr(self, name):
                raise UserError(
                    f"Transformer.{name} is empty; give one entry for each layer in turn"
                )
        if self.dense_layers and not self.experts:
            raise UserError("Transformer.dense_layers has no effect without Transformer.experts")
        if self.dense_layers + self.shared_kv_layers > self.num_layers:
            raise UserError(
                "Transformer.dense_layers and shared_kv_layers together exceed "
                f"NUM_LAYERS = {self.num_layers}"
            )

    def _check_shared_keys(self) -> None:
        if not self.shared_kv_layers:
            if self.shared_kv_d_ff:
                raise UserError("Transformer.shared_kv_d_ff has no effect without shared_kv_layers")
            return
        lenders = {}
        for number, layer in enumerate(map(self.layer, range(self.num_layers))):
            if not isinstance(layer.mixer, Attention) or isinstance(layer.mixer, LatentAttention):
                raise UserError(f"{type(layer.mixer).__name__} cannot go with shared_kv_layers")
            if not layer.reuses_keys:
                lenders[layer.window] = layer.mixer
            elif lenders.get(layer.window) != layer.mixer:
                raise UserError(
                    f"Transformer.shared_kv_layers = {self.shared_kv_layers} leaves layer {number} "
                    "no earlier layer with its window and its mixer, whose keys it could read"
                )

    def _check_rotary_settings(self) -> None:
        """Refuses a rotary setting that no layer would read."""
        is_replaced = self.rotary != Rotary() or not all(self.rotary_layers)
        has_window = [window is not None for window in self.attention_windows]
        if (is_replaced or self.local_rotary) and self.positions != "rotary":
            raise UserError(
                "Transformer.rotary, local_rotary and rotary_layers do nothing with "
                f"POSITIONS = {self.positions!r}; set POSITIONS = 'rotary', or leave them unset"
            )
        if self.local_rotary and (all(has_window) or not any(has_window)):
            raise UserError(
                "Transformer.local_rotary is for a pattern of layers with and without a window, "
                f"but Transformer.attention_windows = {list(self.attention_windows)}; "
                "set Transformer.rotary instead"
            )
        if self.rotary.base and self.rotary_base != TransformerConfig.rotary_base:
            raise UserError(
                f"Transformer.rotary has the base {self.rotary.base}, which would hide "
                f"Transformer.rotary_base = {self.rotary_base}; set only one"
            )
