"""The networks of "A Hierarchical Model for Device Placement" (Mirhoseini et al., 2018).

A grouper puts each unit in a group. A sequence-to-sequence LSTM with attention reads the groups,
and gives each a device.
"""

from typing import NamedTuple

import jax
import numpy as np

from meshtrain import language as mt
from meshtrain.language import Dimension, Tensor
from meshtrain.placement.units import Units

SAMPLES = Dimension("batch", 16)
_HIDDEN, _GATE = Dimension("hidden", 32), Dimension("gate", 4)
_MOST_GROUPS = 16
_NEIGHBOURHOOD = 16


class Decisions(NamedTuple):
    groups: Tensor  # For each sample and unit.
    devices: Tensor  # For each sample and group.
    log_probability: Tensor
    entropy: Tensor


def unit_features(units: Units) -> tuple[np.ndarray, np.ndarray]:
    """Each unit's type, sizes, place and neighbourhood; and which units are joined."""
    count = len(units)
    joined, output_bytes = np.eye(count), np.zeros(count)
    for edge in units.edges:
        joined[edge.source, edge.readers] = joined[edge.readers, edge.source] = 1
        output_bytes[edge.source] += edge.bytes
    # Random vectors, averaged along the edges, are alike for units that lie close together.
    near = np.random.default_rng(0).normal(size=(count, _NEIGHBOURHOOD))
    for _ in range(1 + count // 4):
        near = joined @ near / joined.sum(1, keepdims=True)
    sizes = np.log1p([output_bytes, units.live_bytes.max(1), 1e9 * units.seconds.sum(1)]).T
    numbers = np.column_stack([near, sizes, np.arange(count)])
    numbers = (numbers - numbers.mean(0)) / (numbers.std(0) + 1e-9)
    kinds = np.unique(units.kinds, return_inverse=True)[1]
    return np.column_stack([np.eye(kinds.max() + 1)[kinds], numbers]), joined - np.eye(count)


def decide(units: Units, device_count: int, given: bool) -> Decisions:
    """Draws placements or, if they are `given` as placeholders, only finds how likely they are."""
    table, joined = unit_features(units)
    unit, feature = Dimension("units", len(units)), Dimension("features", table.shape[1])
    group = Dimension("groups", min(len(units), _MOST_GROUPS))
    device = Dimension("devices", device_count)
    features = mt.constant(table, [unit, feature])

    summary = mt.tanh(_linear([features], _HIDDEN, "grouper/hidden"))
    logits = mt.broadcast(_linear([summary], group, "grouper/logits"), [SAMPLES, unit, group])
    groups = mt.placeholder("groups", [SAMPLES, unit], "int32") if given else None
    groups, *of_groups = _choose(logits, group, groups)

    members = mt.one_hot(groups, group)
    sizes = mt.reduce_sum(members, unit)
    others = mt.reshape(
        members, [SAMPLES, ("other_units", unit.size), ("other_groups", group.size)]
    )
    edges = mt.constant(joined, [unit, ("other_units", unit.size)])
    traffic = mt.einsum([members, edges, others], [SAMPLES, group, "other_groups"])
    means = mt.einsum([members, features], [SAMPLES, group, feature]) / mt.maximum(sizes, 1)
    identity = mt.one_hot(mt.range(group), Dimension("identity", group.size))
    embedded = _linear([means, mt.log(1 + traffic), identity], _HIDDEN, "placer/embedding")

    zeros = mt.zeros([SAMPLES, _HIDDEN])

    def encode(state: tuple[Tensor, Tensor], x: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
        state = _lstm([x], state, "placer/encoder")
        return state, state[0]

    state, encoded = mt.scan(encode, (zeros, zeros), group, embedded)
    memory = mt.rename_dimension(encoded, group, "memory")

    def decode(
        carry: tuple[tuple[Tensor, Tensor], Tensor], inputs: tuple[Tensor, Tensor | None]
    ) -> object:
        (state, previous), (x, choice) = carry, inputs
        state = _lstm([x, previous], state, "placer/decoder")
        weights = mt.softmax(mt.einsum([state[0], memory], reduced_dims=_HIDDEN), "memory")
        context = mt.einsum([weights, memory], [SAMPLES, _HIDDEN])
        chosen = _choose(
            _linear([state[0], context, x], device, "placer/logits", 0.1), device, choice
        )
        return (state, mt.one_hot(chosen[0], device)), chosen

    devices = mt.placeholder("devices", [SAMPLES, group], "int32") if given else None
    start = state, mt.zeros([SAMPLES, device])
    _, (devices, *of_devices) = mt.scan(decode, start, group, (embedded, devices))

    # The device of an empty group has no effect, so it would only add noise.
    log_probability, entropy = (
        mt.reduce_sum(first, unit) + mt.reduce_sum(mt.where(sizes > 0, second, 0), group)
        for first, second in zip(of_groups, of_devices, strict=True)
    )
    return Decisions(groups, mt.transpose(devices, [SAMPLES, group]), log_probability, entropy)


def _choose(
    logits: Tensor, options: Dimension, choice: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The choice, its log-probability, and the entropy."""
    logs = mt.log_softmax(logits, options)
    if choice is None:
        gumbel = -mt.log(-mt.log(mt.random_uniform(logits.shape, minval=1e-20)))
        choice = mt.argmax(logits + gumbel, options)
    return choice, mt.gather(logs, choice, options), -mt.reduce_sum(mt.exp(logs) * logs, options)


def _lstm(xs: list[Tensor], state: tuple[Tensor, Tensor], name: str) -> tuple[Tensor, Tensor]:
    output, cell = state
    gates = _linear([*xs, output], Dimension("gates", _GATE.size * _HIDDEN.size), name)
    write, keep, show, new = mt.unstack(
        mt.replace_dimensions(gates, "gates", [_GATE, _HIDDEN]), _GATE
    )
    cell = mt.sigmoid(keep + 1) * cell + mt.sigmoid(write) * mt.tanh(new)
    return mt.sigmoid(show) * mt.tanh(cell), cell


def _linear(xs: list[Tensor], output: Dimension, name: str, gain: float = 1.0) -> Tensor:
    """A bias, plus a map of the last dimension of each input."""
    total = mt.get_variable(f"{name}/bias", output, initializer=jax.nn.initializers.zeros)
    for index, x in enumerate(xs):
        x = mt.rename_dimension(x, x.shape[-1], "_input")
        weights = gain * mt.get_variable(f"{name}/kernel_{index}", [x.shape[-1], output])
        total += mt.einsum([x, weights], reduced_dims="_input")
    return total
