"""Update rules, all from optax, and which variables each is for."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import gin
import jax
import optax
from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
)

from meshtrain.language.errors import UserError, abridge
from meshtrain.language.graph import Graph, Variable
from meshtrain.language.patterns import Pattern, check_each_matches, matches_any
from meshtrain.training.step.schedule import Schedule

Decay = Annotated[float, Field(ge=0, lt=1)]

_RMS_OF_ADAMW_UPDATES = 0.2


@dataclasses.dataclass(frozen=True)
class Rule:
    """Makes the optax transformation for one layer of one variable, at one learning rate."""

    transformation: Callable[[Variable, Any], optax.GradientTransformation]


@gin.register
def sgd() -> Rule:
    """Plain stochastic gradient descent, with no optimizer state."""
    return Rule(lambda _, rate: optax.sgd(rate))


@gin.register
def momentum(momentum: Decay = 0.9, nesterov: bool = False) -> Rule:
    """Stochastic gradient descent with momentum, or with Nesterov's.

    Args:
        momentum: The share of the last update that is kept.
        nesterov: Whether to use Nesterov's form.
    """
    return Rule(lambda _, rate: optax.sgd(rate, momentum, nesterov))


@gin.register
def adagrad(initial_accumulator: NonNegativeFloat = 0.1) -> Rule:
    """Adagrad: divides each gradient by the root of the sum of its squares so far.

    Args:
        initial_accumulator: What that sum starts at.
    """
    return Rule(lambda _, rate: optax.adagrad(rate, initial_accumulator))


@gin.register
def adamw(
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    epsilon: PositiveFloat = 1e-8,
    weight_decay: NonNegativeFloat = 0.01,
) -> Rule:
    """Adam with decoupled weight decay, which spares biases and the scales of norms.

    Args:
        b1: The decay of the gradients' running mean.
        b2: The decay of their squares' running mean.
        epsilon: Is added to the root of that.
        weight_decay: Times the learning rate, the share of a matrix that is taken off at each step.
    """

    def transformation(variable: Variable, rate: Any) -> optax.GradientTransformation:
        decay = weight_decay if variable.is_kernel else 0.0
        return optax.adamw(rate, b1, b2, epsilon, weight_decay=decay)

    return Rule(transformation)


@gin.register
def adafactor(
    decay_rate: PositiveFloat = 0.8,
    min_dim_size_to_factor: PositiveInt = 128,
    multiply_by_parameter_scale: bool = True,
    clipping_threshold: PositiveFloat | None = 1.0,
    momentum: Decay | None = None,
) -> Rule:
    """Adafactor: keeps a matrix's second moments by row and by column, so its state is small.

    Args:
        decay_rate: The second moments decay by 1 less the step to the power of minus this.
        min_dim_size_to_factor: A matrix is factored if both its sides are at least this long.
        multiply_by_parameter_scale: Makes each update relative to the size of its variable.
        clipping_threshold: The greatest root mean square of an update, or None.
        momentum: The decay of a running mean of the updates, or None for none.
    """

    def transformation(variable: Variable, rate: Any) -> optax.GradientTransformation:
        inner = optax.adafactor(
            rate,
            min_dim_size_to_factor,
            decay_rate,
            multiply_by_parameter_scale=multiply_by_parameter_scale,
            clipping_threshold=clipping_threshold,
            momentum=momentum,
        )
        return _as_matrix(inner, variable)

    return Rule(transformation)


@gin.register
def muon(
    momentum: Decay = 0.95,
    newton_schulz_steps: PositiveInt = 5,
    weight_decay: NonNegativeFloat = 0.01,
    b1: Decay = 0.9,
    b2: Decay = 0.98,
    epsilon: PositiveFloat = 1e-8,
) -> Rule:
    """Muon (Jordan et al., 2024): orthogonalises the momentum of each hidden layer's matrix.

    Its updates are scaled to the size of AdamW's (Liu et al., 2025), so one learning rate serves
    both. AdamW, with `b1`, `b2` and `epsilon`, has embeddings, output heads, norms and biases.

    Args:
        momentum: The decay of a matrix's running mean of gradients.
        newton_schulz_steps: The iterations that orthogonalise it.
        weight_decay: Times the learning rate, the share of a matrix that is taken off at each step.
        b1: AdamW's decay of the gradients' running mean.
        b2: AdamW's decay of their squares' running mean.
        epsilon: AdamW adds this to the root of that.
    """
    others = adamw(b1, b2, epsilon, weight_decay)

    def transformation(variable: Variable, rate: Any) -> optax.GradientTransformation:
        if not variable.input_dims or "vocab" in variable.shape:
            return others.transformation(variable, rate)
        *_, inputs, outputs = _matrix_sizes(variable)
        inner = optax.chain(
            optax.contrib.scale_by_muon(
                ns_steps=newton_schulz_steps,
                beta=momentum,
                weight_dimension_numbers=optax.contrib.MuonDimensionNumbers(-2, -1),
            ),
            optax.scale(_RMS_OF_ADAMW_UPDATES * math.sqrt(max(inputs, outputs))),
            optax.add_decayed_weights(weight_decay),
            optax.scale_by_learning_rate(rate),
        )
        return _as_matrix(inner, variable)

    return Rule(transformation)


def _matrix_sizes(variable: Variable) -> tuple[int, ...]:
    """A kernel's sizes as `[..., inputs, outputs]`."""
    assert variable.input_dims
    shape = variable.layer_shape
    first, last = shape.axis(variable.input_dims[0]), shape.axis(variable.input_dims[-1])
    return *shape.sizes[:first], variable.input_dims.size, math.prod(shape.sizes[last + 1 :])


def _as_matrix(
    inner: optax.GradientTransformation, variable: Variable
) -> optax.GradientTransformation:
    """Wraps `inner` so that it sees a kernel as a matrix of inputs by outputs.

    A projection of [d_model=768, heads=12, d_kv=64] then factors as 768 by 768. Any dimensions
    before the inputs, such as the experts', stay as they are.
    """
    if not variable.input_dims:
        return inner
    shape, matrix = variable.layer_shape, _matrix_sizes(variable)

    def reshaped(tree: Any, old: tuple[int, ...], new: tuple[int, ...]) -> Any:
        return jax.tree.map(lambda x: x.reshape(new) if x.shape == old else x, tree)

    def init(weights: Any) -> Any:
        return reshaped(inner.init(weights.reshape(matrix)), matrix, shape.sizes)

    def update(gradient: Any, state: Any, weights: Any = None) -> Any:
        arguments = reshaped((gradient, state, weights), shape.sizes, matrix)
        return reshaped(inner.update(*arguments), matrix, shape.sizes)

    return optax.GradientTransformation(init, update)


@gin.register
@dataclasses.dataclass(frozen=True)
class Optimizer:
    """An update rule and its learning rate, for some of the variables.

    Args:
        rule: One of ours, as in `@adamw()`. Or a function from a `learning_rate` to an optax
            transformation, such as `optax.lion`. Or a transformation that has its own rate, whose
            updates are then scaled by the schedule's share of its peak.
        schedule: Its learning rate.
        variables: Regular expressions for whole names. By default, those that no other has.
    """

    rule: Rule | Callable[..., Any] | tuple[Any, ...]  # A transformation is a tuple.
    schedule: Schedule
    variables: Sequence[Pattern] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.rule, Rule | optax.GradientTransformation):
            return
        if not (callable(self.rule) and takes_learning_rate(self.rule)):
            raise UserError(
                f"OPTIMIZER gives {getattr(self.rule, '__name__', self.rule)!r}. It takes a rule, "
                "as in @adamw(), an optax transformation, or a function that makes one from a "
                "`learning_rate`."
            )

    def transformation(
        self, variables: Sequence[Variable], rate: Any
    ) -> optax.GradientTransformation:
        """The transformation of a dict of these variables' arrays, at one learning rate."""
        if isinstance(self.rule, Rule):
            (variable,) = variables
            return _layer_by_layer(self.rule.transformation(variable, rate), variable)
        if isinstance(self.rule, optax.GradientTransformation):
            return optax.chain(self.rule, optax.scale(rate / (self.schedule.peak or 1.0)))
        assert callable(self.rule)
        return self.rule(learning_rate=rate)

    def groups(self, variables: Sequence[Variable]) -> list[list[Variable]]:
        """The variables that are updated together.

        A user's transformation gets them all, since it may mask by name or clip by a global norm.
        """
        if isinstance(self.rule, Rule):
            return [[variable] for variable in variables]
        return [list(variables)] if variables else []


def takes_learning_rate(function: Callable[..., Any]) -> bool:
    return "learning_rate" in inspect.signature(function).parameters


def _layer_by_layer(
    inner: optax.GradientTransformation, variable: Variable
) -> optax.GradientTransformation:
    """From a transformation of one layer to one of `{name: all the layers}`."""
    name = variable.name

    def init(weights: Any) -> Any:
        return {name: for_each_layer(inner.init, variable)(weights[name])}

    def update(gradients: Any, state: Any, weights: Any = None) -> Any:
        arguments = gradients[name], state[name], weights[name]
        change, state = for_each_layer(inner.update, variable)(*arguments)
        return {name: change}, {name: state}

    return optax.GradientTransformation(init, update)


def for_each_layer(function: Callable[..., Any], variable: Variable) -> Callable[..., Any]:
    """Maps a function over the dimensions of a variable's stack."""
    for _ in variable.stack:
        function = jax.vmap(function)
    return function


def assign_optimizers(graph: Graph, optimizers: Sequence[Optimizer]) -> dict[str, Optimizer]:
    """The optimizer of each variable that is trained."""
    trained = [variable.name for variable in graph.trainable_variables]
    frozen = [variable.name for variable in graph.all_variables if variable.is_frozen]
    owner_of: dict[str, Optimizer] = {}
    for optimizer in optimizers:
        check_each_matches(optimizer.variables or (), trained + frozen, "Optimizer.variables")
        for name in (x for x in trained if matches_any(x, optimizer.variables or ())):
            if owner_of.setdefault(name, optimizer) is not optimizer:
                raise UserError(f"Optimizer.variables: two optimizers both match {name}")
    defaults = [optimizer for optimizer in optimizers if optimizer.variables is None]
    if len(defaults) > 1:
        raise UserError("each of OTHER_OPTIMIZERS must choose its own, with Optimizer.variables")
    if not trained:
        raise UserError("there is nothing to train: no variable is trainable and not frozen")
    orphans = [name for name in trained if name not in owner_of]
    if orphans and not defaults:
        raise UserError(
            f"no optimizer has {abridge(orphans)}; add to Optimizer.variables or FROZEN_VARIABLES"
        )
    return {name: owner_of.get(name) or defaults[0] for name in trained}
