"""The ways in which training ends early that the loop must tell apart."""

from meshtrain.language.errors import TrainingFailed


class Terminated(Exception):
    """A signal has asked the run to stop."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal


class Diverged(TrainingFailed):
    """Several steps in a row were not finite, so the weights may be ruined."""


class CannotSave(TrainingFailed):
    """A checkpoint cannot be written, so there is no point in trying for a last one."""
