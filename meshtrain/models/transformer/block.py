"""How one layer of a Transformer joins its sublayers: the norms and the residual connections."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import gin
import jax

from meshtrain import language as mt
from meshtrain.language import Tensor
from meshtrain.models.transformer.layer import StackInputs

Entries = dict[str, Any]  # What sublayers leave for later, such as their caches.


@dataclasses.dataclass(frozen=True)
class Sublayer:
    """A function from hidden states to an output of the same shape, and its entries.

    Attributes:
        reads_residual: It is given the residual stream as it is, and has any norms of its own.
    """

    function: Callable[[Tensor], tuple[Tensor, Entries]]
    reads_residual: bool = False

    def __call__(self, x: Tensor) -> tuple[Tensor, Entries]:
        return self.function(x)


@gin.register
@dataclasses.dataclass(frozen=True)
class TransformerBlock:
    """Runs a layer's sublayers in turn, each with its norms. The default of `Transformer.block`.

    A variant overrides `sublayer_input` or `add_output`, or `__call__` for another order:

        class HalvedOutputs(TransformerBlock):
            def add_output(self, x, output, inputs):
                return super().add_output(x, output / 2, inputs)

    Every tensor here is `[batch, residual_length, d_model]`.
    """

    def __call__(
        self, x: Tensor, sublayers: Mapping[str, Sublayer], inputs: StackInputs
    ) -> tuple[Tensor, Entries]:
        """The layer's output, and all its sublayers' entries.

        `sublayers` are `attention`, then `cross_attention` if there is an encoder, `feed_forward`,
        and `layer_embedding` if there is one. Each must run in a variable scope of its name.
        """
        entries: Entries = {}
        for name, sublayer in sublayers.items():
            with mt.variable_scope(name):
                read = x if sublayer.reads_residual else self.sublayer_input(x, inputs)
                output, new_entries = sublayer(read)
                x = self.add_output(x, output, inputs)
            entries |= new_entries
        return x, entries

    def sublayer_input(self, x: Tensor, inputs: StackInputs) -> Tensor:
        """What a sublayer reads of the residual stream `x`."""
        if inputs.config.norm_placement in ("post", "output"):
            return x
        return inputs.config.normalize(x)

    def add_output(self, x: Tensor, output: Tensor, inputs: StackInputs) -> Tensor:
        """The residual stream `x`, with a sublayer's output added."""
        if inputs.config.norm_placement in ("sandwich", "output"):
            output = inputs.config.normalize(output, "output_norm")
        x += inputs.dropout(output)
        if inputs.config.norm_placement == "post":
            return inputs.config.normalize(x)
        return x


@gin.register
@dataclasses.dataclass(frozen=True)
class ScaledBlock(TransformerBlock):
    """Multiplies each layer's output by a number that is not trained, as Gemma 4 does."""

    def __call__(
        self, x: Tensor, sublayers: Mapping[str, Sublayer], inputs: StackInputs
    ) -> tuple[Tensor, Entries]:
        x, entries = super().__call__(x, sublayers, inputs)
        ones = jax.nn.initializers.ones
        scale = mt.get_variable("output_scale", (), None, ones, trainable=False, input_dims=())
        return x * scale, entries
