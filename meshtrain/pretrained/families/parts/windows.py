"""Converts between their type for each layer and our repeating pattern of windows."""

from collections.abc import Sequence
from typing import Any, TypeVar

from meshtrain.pretrained.family import Config, Conversion, Settings, inexpressible

LOCAL, GLOBAL = "sliding_attention", "full_attention"


_T = TypeVar("_T")


def shortest_pattern(each: Sequence[_T]) -> list[_T]:
    """The shortest list whose repeats give `each`. The last repeat may be cut short."""
    return list(each[: next(n for n in range(1, len(each) + 1) if each[n:] == each[:-n])])


def each_layer(settings: Settings, name: str = "attention_windows") -> list[Any]:
    """What a setting's pattern gives each layer."""
    pattern = settings.get(name, [None])
    return [pattern[layer % len(pattern)] for layer in range(settings["num_layers"])]


def all_but_every(period: int, settings: Settings) -> list[bool]:
    """For each layer, true unless it is the last of a period."""
    return [(layer + 1) % period > 0 for layer in range(settings["num_layers"])]


def is_of_type(config: Config, kind: str, default: Sequence[bool]) -> list[bool]:
    """Whether each layer is of this type, or else global. An older config has no `layer_types`."""
    types = config.get("layer_types") or [kind if is_so else GLOBAL for is_so in default]
    if len(types) != len(default) or set(types) - {kind, GLOBAL}:
        raise inexpressible("layer_types", types, f"{kind} or {GLOBAL} for each layer")
    return [x == kind for x in types]


def read_layer_types(config: Config, window: int | None, default: Sequence[bool]) -> Settings:
    """The pattern of `layer_types`. In an older config, `default` says which layers are local."""
    each = [window if is_local else None for is_local in is_of_type(config, LOCAL, default)]
    return {"attention_windows": shortest_pattern(each)}


def write_layer_types(settings: Settings) -> Config:
    types = [LOCAL if window else GLOBAL for window in each_layer(settings)]
    return {"layer_types": types, "sliding_window": first_window(settings)}


def first_window(settings: Settings) -> int | None:
    return next(filter(None, settings["attention_windows"]), None)


def one_window(default: int | None) -> Conversion:
    """The same window in every layer, or none."""
    return Conversion(
        read=lambda config, _: {"attention_windows": [config.get("sliding_window", default)]},
        write=lambda settings: {"sliding_window": first_window(settings)},
    )


def local_layers(period: int, default_window: int) -> Conversion:
    """A window in the layers that `layer_types` names, or else in all but each period's last."""

    def read(config: Config, settings: Settings) -> Settings:
        window = config.get("sliding_window", default_window)
        return read_layer_types(config, window, all_but_every(period, settings))

    def write(settings: Settings) -> Config:
        window = first_window(settings) or default_window
        return {**write_layer_types(settings), "sliding_window": window}

    return Conversion(read, write)
