"""What the training loop knows of a step, and the state that a step carries."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax

from meshtrain.training.step.terms import Terms

Arrays = dict[str, jax.Array]


class State(NamedTuple):
    """All that training changes: arrays or, in an abstract state, their `ShapeDtypeStruct`s."""

    step: Any  # The number of steps taken.
    variables: dict[str, Any]
    slots: dict[str, Any]  # The optimizer state, as in "dense/kernel/mu", and any loss scale.


StepFunction = Callable[[State, Arrays], tuple[State, Arrays]]


class Step(Protocol):
    """One update of a model: a single jitted program, or a chain of them over several meshes."""

    abstract_state: State
    abstract_batch: dict[str, jax.ShapeDtypeStruct]

    def initial_state(self, variables: Arrays) -> State:
        """The state at step 0, with fresh optimizer state for these variables."""

    def executable(self) -> StepFunction:
        """The function from a state and a batch to the next state and the step's metrics.

        It reuses the memory of the state that it is given.
        """

    def lower(self) -> jax.stages.Lowered:
        """The step as one program, ready to compile. A chain of programs refuses."""

    def gradients(
        self, variables: Arrays, batch: Arrays, step: Any, scale: Any = 1.0
    ) -> tuple[Arrays, Terms, Arrays]:
        """The whole batch's float32 gradients and terms, and the variables after assignments.

        The backward pass works on `scale` times the loss, and the gradients are divided by it.
        """

    def weights_are_finite(self, state: State) -> bool:
        """Whether no variable holds a NaN or an infinity."""
