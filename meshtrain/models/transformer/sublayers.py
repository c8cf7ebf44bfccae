"""The sublayers of one layer, which its `TransformerBlock` joins."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from meshtrain.language import Tensor
from meshtrain.models.transformer.block import Entries, Sublayer
from meshtrain.models.transformer.layer import Layer, StackInputs

if TYPE_CHECKING:
    from meshtrain.models.transformer.stack import Transformer

LENT = "lent"  # Among a layer's entries: its keys and values, for later layers. The rest is cache.


def sublayers(
    transformer: "Transformer",
    layer: Layer,
    inputs: StackInputs,
    cache: Entries | None,
    embedding: Tensor | None,
) -> dict[str, Sublayer]:
    """In order, by the names of their variable scopes.

    Args:
        cache: The layer's, in a decoding step.
        embedding: The layer's own vectors, if there are `layer_embeddings`.
    """
    experts = transformer.experts if layer.has_experts else None
    embeddings = transformer.layer_embeddings

    def mixer(x: Tensor) -> tuple[Tensor, Entries]:
        kept: Any = ()
        if cache is None:
            y, entries = layer.mixer.mix(x, layer, inputs)
            if inputs.prefills and not layer.reuses_keys:
                kept = layer.mixer.cache(entries, layer, inputs)
        else:
            y, entries = layer.mixer.step(x, cache["attention"], layer, inputs)
            kept = () if layer.reuses_keys else entries
        lends = transformer.shared_kv_layers and not layer.reuses_keys
        return y, {"attention": kept, LENT: entries if lends else ()}

    def cross_attention(x: Tensor) -> tuple[Tensor, Entries]:
        y, kept = transformer.attention.cross_attention(x, cache and cache["encoder"], inputs)
        return y, {"encoder": kept} if cache or inputs.prefills else {}

    def feed_forward(x: Tensor) -> tuple[Tensor, Entries]:
        if experts:
            return experts(x, transformer.feed_forward, layer.d_ff, inputs), {}
        return transformer.feed_forward(x, layer.d_ff), {}

    def layer_embedding(x: Tensor) -> tuple[Tensor, Entries]:
        assert embeddings
        assert embedding is not None
        return embeddings.sublayer(x, embedding, transformer), {}

    def sublayer(function: Callable[..., Any], reads_residual: bool = False) -> Sublayer:
        def along_length(x: Tensor) -> tuple[Tensor, Entries]:
            y, entries = function(inputs.from_residual(x))
            return inputs.to_residual(y), entries

        return Sublayer(along_length, reads_residual)

    parts = {"attention": sublayer(mixer)}
    if inputs.memory or (cache and "encoder" in cache):
        parts["cross_attention"] = sublayer(cross_attention)
    has_own_norms = bool(experts and experts.shared and experts.shared.reads_residual)
    parts["feed_forward"] = sublayer(feed_forward, has_own_norms)
    if embeddings:
        parts["layer_embedding"] = sublayer(layer_embedding, reads_residual=True)
    return parts
