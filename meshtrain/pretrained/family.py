"""How a family's `config.json` and weights correspond to ours, stated once for both directions.

"Theirs" is always transformers, and "ours" is meshtrain.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from meshtrain.language.errors import UserError

Config = Mapping[str, Any]  # A config.json.
# By name: fields of `Transformer`, of `Embedding` and of the model, and `vocab_size`.
Settings = dict[str, Any]

# From their names to ours. An export writes the first of their names.
_ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "silu": "swish",
    "swish": "swish",
}


class Weight(NamedTuple):
    """One of their tensors, and our variables in it.

    Attributes:
        theirs: `{}` stands for a layer, and then an expert. It ends in `[{}]` if the experts are
            stacked in one tensor.
        ours: Several, if theirs holds them side by side along its last axis.
        transposed: Their tensor is then transposed.
        take_turns: A dimension of ours, at each index of which the variables take turns.
        unit_axis: An axis of size 1 that only their tensor has.
        beside: A variable that the layer must also have.
    """

    theirs: str
    ours: tuple[str, ...]
    transposed: bool = False
    take_turns: str | None = None
    unit_axis: int | None = None
    beside: str | None = None


class Conversion(NamedTuple):
    """Some keys of their config that need more than renaming."""

    # Gives our settings, from their config and from the settings that were read before.
    read: Callable[[Config, Settings], Settings]
    write: Callable[[Settings], Config] = lambda settings: {}  # Its inverse.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """One `model_type` of transformers.

    A field of our model that `renamed`, `fixed`, `conversions` and `without_effect` all leave out
    must be at its default, or else the model is not exported as this family. Likewise, a key of
    their config that nothing here reads is refused.

    Args:
        architectures: For the name of each of our model classes, the name of theirs.
        renamed: For each key of their config, our setting and their default.
        fixed: Our settings that are the same for every model of the family.
        without_effect: Our settings that change nothing in a model of this family, as the rotary
            base changes nothing where positions are learned.
        required: Options of theirs that we can express only at these values.
        ignored: Keys of their config that transformers' class does not use.
        conversions: They are applied in order, after the fixed and the renamed settings.
        weights: Every tensor that a model of the family may have. Of several for one variable, an
            export writes the first.
        copies: Tensors that some files hold as second copies, each with its original.
        prefix: The start of the names of the body's tensors, which older files leave out.
        fine_tuning: Macros that suit a trained model better than a shipped config's own values.
    """

    model_type: str
    architectures: Mapping[str, str]
    renamed: Mapping[str, tuple[str, Any]]
    fixed: Settings
    without_effect: Collection[str] = ()
    required: Config = dataclasses.field(default_factory=dict)
    ignored: Collection[str] = ()
    conversions: Sequence[Conversion] = ()
    weights: Sequence[Weight]
    copies: Mapping[str, str] = dataclasses.field(default_factory=dict)
    prefix: str = ""
    fine_tuning: Settings

    def settings(self, config: Config) -> Settings:
        """Our settings for their config. Refuses an option that we cannot express."""
        for key, value in self.required.items():
            if config.get(key) not in (value, None):
                raise inexpressible(key, config[key], f"only {value!r}")

        settings = dict(self.fixed)
        for key, (ours, default) in self.renamed.items():
            settings[ours] = default if config.get(key) is None else config[key]
        for conversion in self.conversions:
            settings |= conversion.read(config, settings)

        if settings["activation"] not in _ACTIVATIONS:
            raise inexpressible("activation", settings["activation"], ", ".join(_ACTIVATIONS))
        settings["activation"] = _ACTIVATIONS[settings["activation"]]
        if not settings.get("num_kv_heads"):
            settings["num_kv_heads"] = settings["num_heads"]
        if not settings.get("d_kv"):
            settings["d_kv"] = settings["d_model"] // settings["num_heads"]
        return settings

    def config(self, settings: Settings) -> Config:
        """Their config for our settings. What the family cannot express is left out."""
        settings = settings | {"activation": _their_activation(settings["activation"])}
        config = {"model_type": self.model_type, **self.required}
        config |= {key: settings[ours] for key, (ours, _) in self.renamed.items()}
        for conversion in self.conversions:
            config |= conversion.write(settings)
        return config


def inexpressible(option: str, value: Any, supported: str) -> UserError:
    """The error for an option of their config that no setting of ours can match."""
    return UserError(
        f"the checkpoint's config has {option} = {value!r}, which meshtrain cannot express; "
        f"it supports {supported}"
    )


def _their_activation(activation: str) -> str:
    for theirs, ours in _ACTIVATIONS.items():
        if ours == activation:
            return theirs
    raise UserError(f"export knows no name in transformers for activation = {activation!r}")
