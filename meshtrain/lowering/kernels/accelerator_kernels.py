"""The former home of `TPU_LANES`. To pad a length, ask `Lowering.length_multiple`."""

from meshtrain.lowering.kernels.operands import TPU_LANES

__all__ = ["TPU_LANES"]
