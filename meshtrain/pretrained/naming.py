"""Finds, for each layer of a variable, the tensor of a public checkpoint that holds it.

They keep a tensor for each layer, and we keep one variable for a whole stack. A pattern of layers
repeats as one block, so with a pattern of two, their layers alternate between two of our stacks:

    decoder/layer_0/attention/query/kernel   holds their layers 0, 2, 4, ...
    decoder/layer_1/attention/query/kernel   holds their layers 1, 3, 5, ...

Here the experts count as one more dimension of the stack, and a "layer" is one layer's expert. If
they stack a layer's experts in one tensor, each is named by its index, as in `down_proj[3]`.
"""

import collections
import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from meshtrain.language import Shape
from meshtrain.language.graph import Variable
from meshtrain.language.operations.experts.slots import EXPERTS
from meshtrain.pretrained.family import Family, Weight

# The scopes of a Transformer's loops, in the order in which they run.
_LOOPS = [part + rest for part in ("leading/", "", "reusing/") for rest in ("", "remainder/")]
_IN_A_LAYER = re.compile(
    rf"(?P<stack>.*?/)(?P<loop>{'|'.join(_LOOPS)})layer_(?P<place>\d+)(?P<rest>/.*)"
)
_INDEXED = re.compile(r"(.*)\[(\d+)\]")


@dataclasses.dataclass(frozen=True)
class Match:
    """Some variables, and the tensors that hold them. Most variables are alone in theirs.

    Attributes:
        variables: In the order of `weight.ours`.
        tensors: One name for each layer.
    """

    weight: Weight
    variables: Sequence[Variable]
    tensors: Sequence[str]

    def their_shape(self, vocab_size: int) -> list[int]:
        sizes = [_their_sizes(variable, vocab_size) for variable in self.variables]
        shape = [*sizes[0][:-1], sum(x[-1] for x in sizes)]
        if self.weight.transposed:
            shape.reverse()
        if self.weight.unit_axis is not None:
            shape.insert(self.weight.unit_axis, 1)
        return shape

    def to_ours(self, tensor: np.ndarray, vocab_size: int) -> list[np.ndarray]:
        """One layer of each variable, with the vocabulary padded."""
        if self.weight.unit_axis is not None:
            tensor = tensor.squeeze(self.weight.unit_axis)
        tensor = tensor.T if self.weight.transposed else tensor
        turns = tensor.reshape(*tensor.shape[:-1], self._turns, -1)
        ends = np.cumsum([_their_sizes(v, vocab_size)[-1] // self._turns for v in self.variables])
        layers = []
        for variable, part in zip(self.variables, np.split(turns, ends[:-1], -1), strict=True):
            shape = variable.shape - stack_of(variable)
            if "vocab" in shape:  # It is always the first dimension.
                part = part.reshape(vocab_size, -1)
                part = np.pad(part, [(0, shape[0].size - vocab_size), (0, 0)])
            layers.append(part.reshape(shape.sizes))
        return layers

    def to_theirs(self, layers: Sequence[np.ndarray], vocab_size: int) -> np.ndarray:
        """Their tensor, from one layer of each variable."""
        parts = [
            (x[:vocab_size] if "vocab" in v.shape else x).reshape(_their_sizes(v, vocab_size))
            for v, x in zip(self.variables, layers, strict=True)
        ]
        tensor = self.fused(parts)
        return (tensor.T if self.weight.transposed else tensor).reshape(
            self.their_shape(vocab_size)
        )

    def fused(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        """An array for each variable, joined along the last axis as their tensor joins them."""
        if len(parts) == 1:
            return parts[0]
        leading = parts[0].shape[:-1]
        turns = [part.reshape(*leading, self._turns, -1) for part in parts]
        return np.concatenate(turns, axis=-1).reshape(*leading, -1)

    @property
    def _turns(self) -> int:
        dim = self.weight.take_turns
        return self.variables[0].shape[dim].size if dim else 1


def matches(
    family: Family, variables: Sequence[Variable], prefers: Callable[[str], bool] = bool
) -> list[Match]:
    """The family's first tensors for each variable, but for those that it lacks.

    Args:
        prefers: Whether a tensor's name puts its match before the others.
    """
    by_name, numbers = {variable.name: variable for variable in variables}, _numbers(variables)
    weights_of = collections.defaultdict(list)
    for weight in family.weights:
        for ours in weight.ours:
            weights_of[ours].append(weight)

    found: dict[str, Match] = {}
    for variable in variables:
        template, scope, layers = variable.name, "", range(1)
        if own := _IN_A_LAYER.fullmatch(template):
            scope = template.removesuffix(own["rest"])
            template, layers = f"{own['stack']}layer_{{}}{own['rest']}", numbers[scope]
        experts = range(stack_of(variable).size // variable.stack.size)
        candidates = []
        for weight in weights_of[template]:
            needed = [*weight.ours, *filter(None, [weight.beside])]
            names = [scope + name.rpartition("{}")[2] for name in needed]
            if by_name.keys() >= set(names):
                tensors = [weight.theirs.format(n, expert) for n in layers for expert in experts]
                fused = [by_name[name] for name in names[: len(weight.ours)]]
                candidates.append(Match(weight, fused, tensors))
        if match := max(candidates, key=lambda x: prefers(x.tensors[0]), default=None):
            found.setdefault(match.tensors[0], match)
    return list(found.values())


def stack_of(variable: Variable) -> Shape:
    """The first dimensions of a variable, for each index of which they have a tensor."""
    experts = [dim for dim in variable.layer_shape.dims[:1] if dim.name == EXPERTS]
    return variable.stack + experts


def unindexed(name: str) -> tuple[str, int | None]:
    """The name of a tensor in a file, and the index of the expert that is meant, if one is."""
    found = _INDEXED.fullmatch(name)
    return (found[1], int(found[2])) if found else (name, None)


def _their_sizes(variable: Variable, vocab_size: int) -> tuple[int, ...]:
    """The sizes of one layer as they keep it, but for any transposing and fusing.

    Their tables have no padding. Their kernels are matrices, `[inputs, outputs]`, where ours have
    separate dimensions for the heads.
    """
    shape = variable.shape - stack_of(variable)
    if "vocab" in shape:
        return shape.resize("vocab", vocab_size).sizes
    if variable.input_dims:
        return variable.input_dims.size, shape.size // variable.input_dims.size
    is_table = variable.input_dims is None and not variable.name.endswith("/scale")
    return shape.sizes if is_table else (shape.size,)


def _numbers(variables: Sequence[Variable]) -> Mapping[str, range]:
    """For each scope of a layer, their numbers of the layers that it holds."""
    # By stack and by loop, the repeats of each place in the pattern.
    stacks: dict[str, dict[str, dict[int, int]]] = collections.defaultdict(
        lambda: {loop: {} for loop in _LOOPS}
    )
    for variable in variables:
        if found := _IN_A_LAYER.fullmatch(variable.name):
            stacks[found["stack"]][found["loop"]][int(found["place"])] = variable.stack.size
    numbers = {}
    for stack, loops in stacks.items():
        end = 0
        for loop, repeats in loops.items():
            start, end = end, end + sum(repeats.values())
            for place in repeats:
                numbers[f"{stack}{loop}layer_{place}"] = range(start + place, end, len(repeats))
    return numbers
