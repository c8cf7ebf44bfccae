"""Converts the settings of rotary positions, which transformers 4 and 5 write differently.

    4    "rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", "factor": 8.0, ...}
    5    "rope_parameters": {"rope_theta": 5e5, "rope_type": "llama3", "factor": 8.0, ...}

An export has the first form, which both versions read.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from meshtrain.language.errors import UserError
from meshtrain.models import (
    LinearRotary,
    Llama3Rotary,
    LongRotary,
    ProportionalRotary,
    Rotary,
    YarnRotary,
)
from meshtrain.pretrained.families.parts.windows import GLOBAL, LOCAL
from meshtrain.pretrained.family import Config, Conversion, Settings, inexpressible

_ORIGINAL_LENGTH = "original_max_position_embeddings"
_FRACTION = "partial_rotary_factor"
# For each of their types: our class, and its field for each of their keys.
_TYPES: dict[str, tuple[type[Rotary], dict[str, str]]] = {
    "default": (Rotary, {}),
    "linear": (LinearRotary, {"factor": "factor"}),
    "llama3": (
        Llama3Rotary,
        {
            "factor": "factor",
            _ORIGINAL_LENGTH: "original_length",
            "low_freq_factor": "low_frequency_turns",
            "high_freq_factor": "high_frequency_turns",
        },
    ),
    "yarn": (
        YarnRotary,
        {
            _ORIGINAL_LENGTH: "original_length",
            **{key: key for key in ("factor", "beta_fast", "beta_slow")},
            **{key: key for key in ("attention_factor", "truncate")},
        },
    ),
    "longrope": (
        LongRotary,
        {
            _ORIGINAL_LENGTH: "original_length",
            "short_factor": "short_factors",
            "long_factor": "long_factors",
            "attention_factor": "attention_factor",
        },
    ),
    "proportional": (ProportionalRotary, {_FRACTION: "share", "factor": "factor"}),
}


def rope(default_base: float, fraction: float | None = None) -> Conversion:
    """The same rotary positions in every layer.

    Args:
        fraction: The default share of a head that turns, if the family has that option.
    """

    def read(config: Config, settings: Settings) -> Settings:
        return read_rope(config, settings, parameters_of(config), default_base, fraction)

    return Conversion(read, lambda settings: write_rope(settings, bool(fraction)))


def parameters_of(config: Config) -> Settings:
    """A copy of their dict, in either form."""
    scaling, parameters = config.get("rope_scaling"), config.get("rope_parameters")
    return dict(scaling or parameters or {})


def read_rope(
    config: Config,
    settings: Settings,
    parameters: Settings,
    default_base: float,
    fraction: float | None = None,
) -> Settings:
    """What `rope` reads, from `parameters` that a family has changed."""
    if fraction:
        outside = config.get(_FRACTION) or fraction
        fraction = parameters.pop(_FRACTION, None) or outside
    base = config.get("rope_theta") or default_base
    rotary = _rotary({"rope_theta": base} | _given(parameters), settings["max_positions"])
    without_base = dataclasses.replace(rotary, base=None, fraction=fraction or 1.0)
    return {"rotary_base": rotary.base, "rotary": without_base}


def write_rope(settings: Settings, has_fraction: bool = False, **parameters: Any) -> Config:
    """With `parameters` there is always a dict, which a family's own default does not replace."""
    rotary = settings["rotary"]
    scaling = {**parameters, **(scaling_of(rotary) or {})} or None
    fraction = {_FRACTION: rotary.fraction} if has_fraction else {}
    return {"rope_theta": settings["rotary_base"], "rope_scaling": scaling, **fraction}


def read_by_layer_type(config: Config, settings: Settings, usual: Mapping[str, Config]) -> Settings:
    """Rotary positions for local and for global layers. `usual` has the defaults of each."""
    by_type = config.get("rope_parameters") or {}
    if by_type.keys() - {LOCAL, GLOBAL}:
        raise inexpressible("rope_parameters", by_type, f"an entry for {LOCAL} and {GLOBAL}")
    near, far = (
        _rotary({**usual[kind], **_given(by_type.get(kind) or {})}, settings["max_positions"])
        for kind in (LOCAL, GLOBAL)
    )
    windows = settings["attention_windows"]
    main = near if all(windows) else far
    return {
        "rotary_base": main.base,
        "rotary": dataclasses.replace(main, base=None),
        "local_rotary": near if any(windows) and near != main else None,
    }


def write_by_layer_type(settings: Settings) -> Config:
    def parameters(rotary: Rotary) -> Config:
        base = rotary.base or settings["rotary_base"]
        return {"rope_type": "default", **(scaling_of(rotary) or {}), "rope_theta": base}

    far, near = settings["rotary"], settings["local_rotary"] or settings["rotary"]
    return {"rope_parameters": {GLOBAL: parameters(far), LOCAL: parameters(near)}}


def _given(parameters: Config) -> Settings:
    """Multimodal positions have three axes, which on text are the same."""
    return {key: x for key, x in parameters.items() if x is not None and "mrope" not in f"{key}{x}"}


def _rotary(given: Settings, max_positions: int) -> Rotary:
    """Our object for one of their dicts, which it empties."""
    kind = given.pop("rope_type", given.pop("type", "default"))
    if kind not in _TYPES:
        raise inexpressible("rope_type", kind, ", ".join(_TYPES))
    rotary_type, field_of = _TYPES[kind]
    base = given.pop("rope_theta")
    if _ORIGINAL_LENGTH in field_of:
        stretch = max_positions / given.setdefault(_ORIGINAL_LENGTH, max_positions)
    if kind == "proportional":
        given = {_FRACTION: 1.0, "factor": 1.0} | given
    elif given.get(_FRACTION) == 1:
        del given[_FRACTION]
    if kind == "yarn":
        given.setdefault("factor", stretch)
        _turn_mscales_into_a_factor(given)
    if kind == "longrope":
        growth = math.log(max(given.pop("factor", stretch), 1), given[_ORIGINAL_LENGTH])
        given.setdefault("attention_factor", math.sqrt(1 + growth))
    for key in given.keys() - field_of.keys():
        raise inexpressible(key, given[key], f"{list(field_of)} for the rope_type {kind}")
    for key in field_of.keys() & {"factor", "short_factor", "long_factor"} - given.keys():
        raise UserError(f"the checkpoint's config has the rope_type {kind}, but no {key} for it")
    return rotary_type(base=base, **{field_of[key]: value for key, value in given.items()})


def _turn_mscales_into_a_factor(yarn: Settings) -> None:
    """DeepSeek's form gives `attention_factor` as a ratio, which counts only if it is whole."""
    above, below = yarn.pop("mscale", None), yarn.pop("mscale_all_dim", None)
    if above and below:
        stretch = 0.1 * math.log(max(yarn["factor"], 1))
        yarn.setdefault("attention_factor", (1 + above * stretch) / (1 + below * stretch))


def scaling_of(rotary: Rotary) -> Config | None:
    """Their `rope_scaling`. It is None if there is none, or if they have no such class."""
    for kind, (rotary_type, field_of) in _TYPES.items():
        if type(rotary) is rotary_type and field_of:
            values = {key: getattr(rotary, field) for key, field in field_of.items()}
            return {"rope_type": kind} | {key: x for key, x in values.items() if x is not None}
    return None
