"""Gives a method its own learning rate, in place of a shipped config's or a checkpoint's."""

from meshtrain.cli.settings.bindings import Binding, Key
from meshtrain.cli.settings.gin_reader import GinReader
from meshtrain.training.run.experiment import Experiment

_LORA_FACTOR = 10


def bind_the_methods_rate(reader: GinReader, experiment: Experiment) -> None:
    """What the user has set, or a run has saved, stays."""
    if not (experiment.method and (rate := experiment.method.learning_rate)):
        return
    defaults = {
        "LEARNING_RATE": float(f"{rate * (_LORA_FACTOR if experiment.lora_rank else 1):g}"),
        "LEARNING_RATE_DECAY": "constant",
        "WARMUP_STEPS": 0,
    }
    decay = reader.bindings.get(Key("LEARNING_RATE_DECAY"))
    if decay and decay.from_user:  # It may need its warm-up.
        del defaults["WARMUP_STEPS"]
    for name, value in defaults.items():
        bound = reader.bindings.get(Key(name))
        if bound and not (bound.from_user or bound.is_saved):
            reader.bind(Key(name), Binding(value, "METHOD", from_user=False))
