"""cuDNN's two passes, as JAX's private primitives. No other file imports from `jax._src`.

The public `jax.nn.dot_product_attention` takes packed rows only as a dense mask. The private
function of that name takes them as offsets, but it cannot be used either:

- JAX 0.10 scales the keys' offsets by the number of query heads, which grouped queries make wrong.
- It asks the default backend which GPU this is, and refuses an A100, for which cuDNN has kernels.
- It hides the softmax statistics, so that no remat policy can name them.

Every array of queries, keys or values here is `[rows, length, heads, depth]`.
"""

import dataclasses
import inspect
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from meshtrain.lowering.kernels.scheduling import ATTENTION_BACKWARD, takes
from meshtrain.lowering.kernels.sinks import sinks_gradient, with_sinks

# The queries, keys and values, and then any sinks, repeated as `[rows, length, heads, 1]`.
QKV = tuple[jax.Array, ...]

LARGEST_OFFSET = 2**31 - 1  # Offsets count an array's entries, in int32.


class Mask(NamedTuple):
    """What hides keys, besides a causal mask and a window. At most one of these is given."""

    # [rows * bound + 1]: where each document starts among the tokens of all the rows, and where the
    # last one ends. `bound` is at least 2. cuDNN leaves the other tokens' results unwritten.
    starts: jax.Array | None = None
    visible: jax.Array | None = None  # [rows or 1, 1, length, memory_length], of bools.
    filled: jax.Array | None = None  # [rows]: how many of a cache's first keys are seen.


@dataclasses.dataclass(frozen=True)
class Passes:
    """One kind of call to cuDNN. A window needs a causal mask.

    Args:
        flops: Those of the forward pass. With `compute_capability`, they are for XLA's scheduler.
    """

    scale: float
    causal: bool
    window: int | None
    flops: float
    compute_capability: float

    def forward(self, qkv: QKV, mask: Mask) -> tuple[jax.Array, jax.Array]:
        """The output, and the softmax statistics in a form that only `backward` reads."""
        (q, k, v, *sinks), forward = qkv, _jax()._dot_product_attention_fwd_p
        operands, parameters = [q, k, v, *_mask_operands(q, k, mask)], self._parameters(mask)
        wants_statistics = mask.filled is None or bool(sinks)
        with takes(self.flops, self.compute_capability, attends=True):
            output, *results = forward.bind(*operands, **parameters, is_training=wants_statistics)
        statistics = results[0] if results else jnp.zeros(0)
        if sinks:
            output = with_sinks(output, _log_sums(statistics, q, mask), sinks[0])
        return output, statistics

    def backward(
        self, qkv: QKV, mask: Mask, output: jax.Array, statistics: jax.Array, d_output: jax.Array
    ) -> QKV:
        """The gradient of each of `qkv`."""
        q, k, v, *sinks = qkv
        d_sinks = [
            sinks_gradient(output, _log_sums(statistics, q, mask), x, d_output) for x in sinks
        ]
        if sinks:
            statistics = jnp.logaddexp(statistics, sinks[0][0, 0])
        operands = [q, k, v, *_mask_operands(q, k, mask), statistics, output, d_output]
        with takes(ATTENTION_BACKWARD * self.flops, self.compute_capability, attends=True):
            backward = _jax()._dot_product_attention_bwd_p
            return (*backward.bind(*operands, **self._parameters(mask)), *d_sinks)

    def _parameters(self, mask: Mask) -> dict[str, Any]:
        cudnn = _jax()
        if mask.starts is None and mask.filled is None:
            mask_type = cudnn.MaskType.CAUSAL if self.causal else cudnn.MaskType.NO_MASK
        else:
            mask_type = cudnn.MaskType.PADDING_CAUSAL if self.causal else cudnn.MaskType.PADDING
        # Later versions of JAX have more parameters, for a function of the logits.
        lowering = inspect.signature(cudnn._dot_product_attention_fwd_cuda_lowering)
        unused = {name: None for name in lowering.parameters if name.startswith("score_mod_")}
        unused.pop("score_mod_args", None)  # These are operands.
        return unused | {
            "scale": self.scale,
            "seed": 0,
            "dropout_rate": 0.0,
            "variadic_args": (mask.visible is not None, False),  # A bias, with no gradient.
            "mask_type": mask_type,
            "layout": cudnn.AttentionLayout.BTNH.value,
            "sliding_window_length": self.window,
        }


def _log_sums(statistics: jax.Array, q: jax.Array, mask: Mask) -> jax.Array:
    """From `[documents, heads, place in the document]` to `[rows, length, heads, 1]`."""
    if mask.starts is None:
        return statistics.swapaxes(1, 2)[..., None]
    tokens = jnp.arange(len(q) * q.shape[1]).reshape(q.shape[:2])
    documents = jnp.searchsorted(mask.starts, tokens, side="right", method="compare_all") - 1
    return statistics[documents, :, tokens - mask.starts[documents]][..., None]


def _mask_operands(q: jax.Array, k: jax.Array, mask: Mask) -> list[jax.Array]:
    """The bias, two arrays of lengths, two of offsets and two page tables, or empty arrays."""
    bias = lengths = q_offsets = k_offsets = unused = jnp.zeros(0, q.dtype)
    if mask.filled is not None:
        return [unused, jnp.full_like(mask.filled, q.shape[1]), mask.filled, *[unused] * 4]
    if mask.visible is not None:
        bias = jnp.where(mask.visible, 0, _jax().get_large_negative_number(q.dtype))
    if mask.starts is not None:
        # cuDNN reads both as flat lists. Their shapes only tell XLA the bound.
        rows = len(q)
        lengths = jnp.diff(mask.starts).reshape(rows, -1)
        offsets = jnp.pad(mask.starts, (0, rows - 1), mode="edge").reshape(rows, -1)
        q_offsets, k_offsets = (offsets * math.prod(x.shape[2:]) for x in (q, k))
    return [bias, lengths, lengths, q_offsets, k_offsets, unused, unused]


def _jax() -> Any:
    """Imported late, so that a JAX which has moved it costs a run this kernel and no more."""
    from jax._src.cudnn import fused_attention_stablehlo

    return fused_attention_stablehlo
