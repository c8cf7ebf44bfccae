"""Attention as the language defines it, with all the logits in memory at once."""

from collections.abc import Callable
from typing import Any

from jax.ad_checkpoint import checkpoint_name

from meshtrain.lowering.kernels.heavy import Footprint, InnerArray
from meshtrain.lowering.kernels.kernel import ATTENTION_RESIDUALS, AttentionCall, Kernel
from meshtrain.lowering.sharding.sharder import Sharder


class Plain(Kernel):
    """Does any call on any device, in memory that is quadratic in the sequence length."""

    name = "plain"

    def lower(self, call: AttentionCall, sharder: Sharder) -> Callable[..., Any]:
        """It is ordinary JAX, which XLA partitions. No remat policy keeps its large softmax."""
        return lambda *arrays: checkpoint_name(call.whole(*arrays), ATTENTION_RESIDUALS)

    def footprint(self, call: AttentionCall) -> Footprint:
        """The softmax is saved in float32. Its product with the values reads a cast copy."""
        itemsize = call.operation.outputs[0].dtype.itemsize
        return Footprint(
            residuals=call.inputs_and_output,
            saved=(InnerArray("logits", call.logits_shape, itemsize=4),),
            scratch=(InnerArray("logits", call.logits_shape, itemsize),),
            slowdown=unfused_slowdown(call),
            always_reruns=True,
        )


def unfused_slowdown(call: AttentionCall) -> float:
    """A rough price for logits that go through an accelerator's memory, and are never skipped."""
    return 1 if call.target.platform == "cpu" else 4
