"""What one HLO instruction does: its FLOPs, its bytes in memory, and the devices that it joins."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from meshtrain.lowering.hlo import Instruction
from meshtrain.lowering.kernels.scheduling import ATTENTION_BACKWARD

_SLICES = ("slice", "dynamic-slice", "gather")
_PLACE_OF_UPDATE = {"dynamic-update-slice": 1, "scatter": 2}  # Among the operands.


class Arithmetic(NamedTuple):
    """The products of one kernel."""

    flops: float
    attends: bool = False
    matmul_dtype: str | None = None


def arithmetic(instruction: Instruction) -> Arithmetic | None:
    """None if it multiplies no matrices. A kernel of ours has its FLOPs from `takes`."""
    if instruction.opcode.startswith("fusion"):
        return max(filter(None, map(arithmetic, instruction.callees[0])), default=None)
    target = instruction.attribute(r'custom_call_target="([^"]+)"')
    if not target and instruction.opcode not in ("dot", "convolution"):
        return None
    if target.startswith("__cudnn$fmha"):
        return Arithmetic(_cudnn_attention_flops(instruction, target), attends=True)
    if flops := instruction.attribute(r'attention_flops="(\d+)"'):
        return Arithmetic(float(flops), attends=True)
    if flops := instruction.attribute(r'product_flops="(\d+)"'):
        return Arithmetic(float(flops))
    if "conv" in (target or instruction.opcode):
        return Arithmetic(_convolution_flops(instruction, target))
    if target and not target.startswith("__cublas"):
        return None
    sizes = instruction.operands[0].arrays[0].sizes
    axes = instruction.attribute(r'lhs_contracting_dim\w+"?[=:][{\[]([^}\]]*)')
    terms = math.prod(sizes[axis] for axis in _numbers(axes))
    return Arithmetic(2 * terms * instruction.arrays[0].entries, False, _matmul_dtype(instruction))


def _matmul_dtype(product: Instruction) -> str | None:
    if product.operands[0].arrays[0].bits > 8:
        return None
    return "int8" if product.arrays[0].bits == 32 else "float8"  # Only int8's sums are so wide.


def _cudnn_attention_flops(attention: Instruction, target: str) -> float:
    """It skips the keys that a causal mask or a window hides."""
    logits = attention.attribute(r'"intermediate_tensor_shape":.*?"dimensions": ?\[(.*?)\]')
    keys: float = _numbers(logits)[-1]
    if "CAUSAL" in attention.attribute(r'"mask_type": ?"(\w+)"'):
        window = min(
            keys, int(attention.attribute(r'"sliding_window_length": ?(\d+)') or 0) or keys
        )
        keys = window * (1 - window / (2 * keys))
    passes = ATTENTION_BACKWARD if "Backward" in target else 1
    return passes * 4 * attention.operands[0].arrays[0].entries * keys


def _convolution_flops(convolution: Instruction, target: str) -> float:
    """Either gradient takes as many as the forward pass."""
    a, b, result = (x.arrays[0] for x in (*convolution.operands[:2], convolution))
    kernel, output = (result, b) if "BackwardFilter" in target else (b, result)
    output = a if "BackwardInput" in target else output
    channels = kernel.sizes[convolution.attribute(r"dim_labels=\w+?_(\w+)").index("o")]
    return 2 * output.entries * kernel.entries / channels


def bytes_in_memory(instruction: Instruction) -> float:
    """What it reads and writes. A slice reads only its part, and an update writes only its own."""
    if instruction.opcode == "custom-call":  # A last result of bytes is a workspace.
        results = instruction.arrays
        results = results[:-1] if len(results) > 1 and results[-1].bits == 8 else results
        return sum(x.bytes for x in instruction.operands) + sum(x.bytes for x in results)
    if instruction.opcode in _PLACE_OF_UPDATE:
        return 2 * instruction.operands[_PLACE_OF_UPDATE[instruction.opcode]].bytes
    if not instruction.opcode.startswith("fusion"):
        return 2 * sum(x.bytes for x in instruction.results)
    fused = instruction.callees[0]
    read = sum(min(x.bytes, sum(_reads(x, x.bytes))) for x in fused if x.opcode == "parameter")
    left_in_place = sum(
        x.bytes - x.operands[_PLACE_OF_UPDATE[x.opcode]].bytes
        for x in fused
        if x.opcode in _PLACE_OF_UPDATE
    )
    return read + max(0, fused[-1].bytes - left_in_place)


def _reads(array: Instruction, whole: float) -> Iterator[float]:
    """How much of an array each user reads: a slice, nothing if it updates it, or else all."""
    for user in array.users:
        is_subject = user.operands[0] is array
        if user.opcode == "bitcast":
            yield from _reads(user, whole)
        elif is_subject and user.opcode in _SLICES:
            yield user.bytes
        elif not (is_subject and user.opcode in _PLACE_OF_UPDATE):
            yield whole


def groups(collective: Instruction, devices: int) -> np.ndarray:
    """[group, member]: the devices that it joins. A permute's groups are its pairs.

    HLO has three spellings. For 4 devices, these are all the groups (0, 2) and (1, 3):

        {{0,2},{1,3}}        [2,2]<=[2,2]T(1,0)        mesh['x'=2,'y'=2] {'x'}
    """
    text = collective.attribute(r"(?:replica_groups|source_target_pairs)=(.*)")
    if listed := re.match(r"\{(\{.*?\})\}", text):
        return np.array([_numbers(group) for group in re.findall(r"\{(.*?)\}", listed[1])])
    if iota := re.match(r"\[([\d,]+)\]<=(\S+)", text):
        return _iota(iota[2]).reshape(_numbers(iota[1]))
    mesh = re.match(r"mesh\[(.*?)\](?:, device_ids=\((\S+)\))? \{(.*?)\}", text)
    if not mesh:
        return np.arange(devices)[None]
    ids = _iota(mesh[2]) if mesh[2] else np.arange(devices)
    places = np.arange(devices)  # In the mesh. Each then moves to its group's first place.
    sizes = {name: int(size) for name, size in re.findall(r"'([^']+)'=(\d+)", mesh[1])}
    for name, outer, size in re.findall(r"'([^']+)'(?::\((\d+)\)(\d+))?", mesh[3]):
        ways = int(size or sizes[name])  # `'x':(2)4` is a factor of 4, inside one of 2.
        from_here = math.prod(list(sizes.values())[list(sizes).index(name) :])
        stride = from_here // (int(outer or 1) * ways)
        places = places - places // stride % ways * stride
    return ids[np.argsort(places, kind="stable")].reshape(len(set(places)), -1)


def _iota(text: str) -> np.ndarray:
    """`[2,4]T(1,0)` is the numbers up to 8 in that shape, transposed. Others are listed."""
    shape, _, order = text.partition("T")
    if not shape.startswith("["):
        return np.array(_numbers(text))
    sizes = _numbers(shape)
    ids = np.arange(math.prod(sizes)).reshape(sizes)
    return (ids.transpose(_numbers(order)) if order else ids).ravel()


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]
