"""Mesh TensorFlow's attention layers. Logits are scaled, unless `scale=1`."""

from typing import Any

from meshtrain import language as mt
from meshtrain.language import Dimension, Tensor
from meshtrain.layers.linear import dense


def dot_product_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    is_training: bool = False,
    dropout: float = 0.0,
    **options: Any,
) -> Tensor:
    """`q` and `k` end in a length and a depth. `mask` is added to the logits.

    It takes the options of `mt.attention` too.
    """
    return mt.attention(
        q,
        k,
        v,
        length=q.shape[-2],
        memory_length=k.shape[-2],
        key_dim=q.shape[-1],
        bias=mask,
        dropout_rate=dropout if is_training else 0.0,
        **options,
    )


def multihead_attention(
    query_antecedent: Tensor,
    memory_antecedent: Tensor | None,
    mask: Tensor | None,
    kv_channels: Dimension,
    heads: Dimension,
    is_training: bool = False,
    dropout: float = 0.0,
    name: str | None = None,
    **options: Any,
) -> Tensor:
    """Both inputs end in a length and channels. With no memory, it is self-attention.

    The queries' own keys then lie along `memory_length`.
    """
    x, memory = query_antecedent, memory_antecedent
    if memory is None:
        memory = mt.rename_dimension(x, x.shape[-2], "memory_length")

    def project(source: Tensor, name: str) -> Tensor:
        *outer, length, _ = source.shape
        y = dense(source, [heads, kv_channels], use_bias=False, name=name)
        return mt.transpose(y, [*outer, heads, length, kv_channels])

    with mt.variable_scope(name, "multihead_attention"):
        q, k, v = project(x, "query"), project(memory, "key"), project(memory, "value")
        attended = dot_product_attention(q, k, v, mask, is_training, dropout, **options)
        return dense(attended, x.shape[-1], [heads, kv_channels], use_bias=False, name="output")


def masked_local_attention_1d(
    x: Tensor,
    kv_channels: Dimension,
    heads: Dimension,
    is_training: bool = False,
    window_size: int = 128,
    **options: Any,
) -> Tensor:
    """Each place sees itself and the `window_size - 1` before it, at a cost linear in length."""
    return multihead_attention(
        x, None, None, kv_channels, heads, is_training, causal=True, window=window_size, **options
    )
