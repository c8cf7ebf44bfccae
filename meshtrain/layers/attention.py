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
    """Attention that finds its dimensions by position. Logits are scaled, unless `scale=1`.

    Args:
        q: `[..., length, key depth]`.
        k: `[..., memory length, key depth]`.
        v: `[..., memory length, value depth]`.
        mask: Added to the logits, so a large negative entry hides a key.
        dropout: The rate at which attention weights are dropped in training.
        **options: Those of `mt.attention`, such as `causal` and `scale`.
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
    """Projects to queries, keys and values, attends, and projects back to the queries' channels.

    Args:
        query_antecedent: `[..., length, channels]`, from which the queries are made.
        memory_antecedent: `[..., memory length, channels]`, from which the keys and values are
            made. None gives self-attention, whose keys lie along `memory_length`.
        mask: Added to the logits.
        kv_channels: The depth of each head.
        dropout: The rate at which attention weights are dropped in training.
        **options: Those of `mt.attention`, such as `causal` and `scale`.

    >>> x = mt.ones("batch:2,length:8,d_model:12")
    >>> d_kv, heads = mt.Shape("d_kv:4,heads:3")
    >>> mt.layers.multihead_attention(x, None, None, d_kv, heads, causal=True).shape
    [batch=2, length=8, d_model=12]
    """
    x = query_antecedent
    memory = memory_antecedent
    if memory is None:
        memory = mt.rename_dimension(x, x.shape[-2], "memory_length")

    def project(source: Tensor, name: str) -> Tensor:
        *batch_dims, length, _ = source.shape
        y = dense(source, [heads, kv_channels], use_bias=False, name=name)
        return mt.transpose(y, [*batch_dims, heads, length, kv_channels])

    with mt.variable_scope(name, "multihead_attention"):
        q = project(x, "query")
        k = project(memory, "key")
        v = project(memory, "value")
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
    """Causal self-attention in a sliding window, at a cost that is linear in the sequence length.

    Each position sees itself and the `window_size - 1` before it. The other arguments are those of
    `multihead_attention`.
    """
    return multihead_attention(
        x, None, None, kv_channels, heads, is_training, causal=True, window=window_size, **options
    )
