"""How a family's `config.json` and weights correspond to ours, stated once for both directions."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from meshtrain.language.errors import UserError

Config = Mapping[str, Any]  # A config.json.
# Fields of `Transformer`, of `Embedding` and of the model, and `vocab_size`.
Settings = dict[str, Any]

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
    """One of their tensors. In its name, `{}` is the number of a layer."""

    theirs: str
    ours: tuple[str, ...]  # Several, if theirs holds them side by side along its last axis.
    transposed: bool = False


@dataclasses.dataclass(frozen=True)
class Family:
    """One `model_type` of transformers.

    Args:
        architectures: For each of our model classes, theirs.
        renamed: For each key of their config, our setting and their default.
        fixed: Our settings that all of the family share.
        required: Options of theirs that we can express only at these values.
        read: The settings that need more than renaming, from their config and our other settings.
        write: The inverse of `read`.
        prefix: Starts the names of the body's tensors, or is left out by older files.
        fine_tuning: Macros that suit a trained model better than a shipped config's own values.
    """

    model_type: str
    architectures: Mapping[str, str]
    renamed: Mapping[str, tuple[str, Any]]
    fixed: Settings
    required: Config
    weights: Sequence[Weight]
    read: Callable[[Config, Settings], Settings]
    write: Callable[[Settings], Config]
    prefix: str
    fine_tuning: Settings

    def settings(self, config: Config) -> Settings:
        for key, value in self.required.items():
            if config.get(key, value) not in (value, None):
                raise inexpressible(key, config[key], f"only {value!r}")
        settings = self.fixed | {
            ours: default if config.get(key) is None else config[key]
            for key, (ours, default) in self.renamed.items()
        }
        settings |= self.read(config, settings)
        if settings["activation"] not in _ACTIVATIONS:
            raise inexpressible("activation", settings["activation"], ", ".join(_ACTIVATIONS))
        settings["activation"] = _ACTIVATIONS[settings["activation"]]
        derived = {
            "num_kv_heads": settings["num_heads"],
            "d_kv": settings["d_model"] // settings["num_heads"],
        }
        return settings | {name: settings.get(name) or value for name, value in derived.items()}

    def config(self, settings: Settings) -> Config:
        activation = next(k for k, ours in _ACTIVATIONS.items() if ours == settings["activation"])
        settings = settings | {"activation": activation}
        renamed = {key: settings[ours] for key, (ours, _) in self.renamed.items()}
        return {"model_type": self.model_type, **self.required, **renamed, **self.write(settings)}


def inexpressible(option: str, value: Any, supported: str) -> UserError:
    return UserError(
        f"the checkpoint's config has {option} = {value!r}, which meshtrain cannot express; "
        f"it supports {supported}"
    )


def linear(theirs: str, *ours: str, transposed: bool = True) -> Iterator[Weight]:
    """PyTorch keeps a kernel as outputs by inputs."""
    yield Weight(f"{theirs}.weight", tuple(f"{name}/kernel" for name in ours), transposed)
    yield Weight(f"{theirs}.bias", tuple(f"{name}/bias" for name in ours))


def norm(theirs: str, ours: str) -> Iterator[Weight]:
    yield Weight(f"{theirs}.weight", (f"{ours}/scale",))
    yield Weight(f"{theirs}.bias", (f"{ours}/bias",))


def table(theirs: str, ours: str) -> Weight:
    return Weight(f"{theirs}.weight", (ours,))
