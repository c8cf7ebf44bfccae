"""Reads the tensors of a quantized checkpoint as the floats that they stand for.

fp8      X (8-bit floats) and X_scale_inv, a factor for each block of its rows and columns
mxfp4    X_blocks (two 4-bit floats a byte) and X_scales, a power of two for each 32 of those
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from meshtrain.language.errors import UserError
from meshtrain.pretrained.tensor_files import Entry, PublicTensor, StoredTensor

_SCHEMES = ("fp8", "mxfp4")
_FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_FP4_PAIRS = np.stack(np.meshgrid(*[np.concatenate([_FP4, -_FP4])] * 2), -1).reshape(256, 2)
_MX_BYTES = 16  # Of one block.
_BYTE_FLOATS = {"F8_E4M3": jnp.float8_e4m3fn, "F8_E5M2": jnp.float8_e5m2}
# They serve only products in fp8, which round the activations too.
_FOR_ACTIVATIONS = ("activation_scale", "input_scale")


@dataclasses.dataclass(frozen=True)
class QuantizedTensor:
    """It is read as float32, and copied to an export as bfloat16.

    Attributes:
        block: The rows and the columns that share a scale. With None, it is MXFP4.
    """

    name: str
    values: StoredTensor
    scales: StoredTensor
    block: Sequence[int] | None

    @property
    def shape(self) -> list[int]:
        if self.block:
            return self.values.shape
        *experts, outputs, blocks, size = self.values.shape
        return [*experts, 2 * blocks * size, outputs]

    @property
    def entry(self) -> Entry:
        return Entry.of(self.shape, np.dtype(jnp.bfloat16))

    def read_bytes(self) -> np.ndarray:
        return np.ascontiguousarray(self.read(), jnp.bfloat16).reshape(-1).view(np.uint8)

    def read(self) -> np.ndarray:
        content, scales = self.values.read_bytes().reshape(self.values.shape), self._factors()
        if not self.block:
            values = _FP4_PAIRS[content].reshape(*scales.shape, -1) * scales[..., None]
            return values.reshape(*scales.shape[:-1], -1).mT
        rows, columns = (
            np.arange(n) // x for n, x in zip(self.shape[-2:], self.block, strict=True)
        )
        scales = scales.reshape(*self.shape[:-2], rows[-1] + 1, columns[-1] + 1)
        values = content.view(_BYTE_FLOATS[self.values.dtype]).astype(np.float32)
        return values * scales[..., rows, :][..., columns]

    def __getitem__(self, index: int) -> "QuantizedTensor":
        return dataclasses.replace(self, values=self.values[index], scales=self.scales[index])

    def _factors(self) -> np.ndarray:
        if self.scales.dtype not in ("U8", "F8_E8M0"):
            return self.scales.read().astype(np.float32)
        exponents = self.scales.read_bytes().reshape(self.scales.shape).astype(np.int32)
        return np.ldexp(np.float32(1), exponents - 127)


def scheme_of(config: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    """A config's quantization, or nothing. Refuses one that cannot be read."""
    scheme = config.get("quantization_config") or config.get("quantization") or {}
    if scheme and scheme.get("quant_method") not in _SCHEMES:
        raise UserError(
            f"{name} is quantized ({scheme.get('quant_method', scheme)}), and meshtrain reads only "
            f"floating-point weights, {' and '.join(_SCHEMES)}. Use the original checkpoint."
        )
    return scheme


def dequantized(stored: Sequence[StoredTensor], scheme: Mapping[str, Any]) -> list[PublicTensor]:
    """The tensors of the model that a checkpoint's files stand for."""
    if not scheme:
        return list(stored)
    by_name, tensors = {x.name: x for x in stored}, {}
    for x in stored:
        if x.dtype in _BYTE_FLOATS:
            scales = _partner(x, f"{x.name}_scale_inv", by_name)
            block = scheme.get("weight_block_size", (128, 128)) or x.shape[-2:]
            counts = [math.ceil(n / size) for n, size in zip(x.shape[-2:], block, strict=True)]
            if math.prod(scales.shape) == math.prod(x.shape[:-2]):  # One for the whole matrix.
                block = x.shape[-2:]
            elif scales.shape != [*x.shape[:-2], *counts]:
                raise _mismatch(x, scales)
            tensors[x.name] = QuantizedTensor(x.name, x, scales, block)
        elif x.dtype == "U8" and (name := x.name.removesuffix("_blocks")) != x.name:
            scales = _partner(x, f"{name}_scales", by_name)
            if x.shape != [*scales.shape, _MX_BYTES]:
                raise _mismatch(x, scales)
            tensors[x.name] = QuantizedTensor(name, x, scales, None)
    spent = {x.scales.name for x in tensors.values()}
    kept = (x for x in stored if x.name not in spent and not x.name.endswith(_FOR_ACTIVATIONS))
    return [tensors.get(x.name, x) for x in kept]


def _partner(x: StoredTensor, name: str, by_name: Mapping[str, StoredTensor]) -> StoredTensor:
    if name not in by_name:
        raise UserError(f"{x.file.path}: {x.name} is quantized, and there is no {name}")
    return by_name[name]


def _mismatch(x: StoredTensor, scales: StoredTensor) -> UserError:
    return UserError(
        f"{x.file.path}: {scales.name} is {scales.shape}, which does not suit {x.name} {x.shape} "
        "in the config's blocks"
    )
