"""Gives settings one spelling for each thing that can be said in several ways."""

import dataclasses
from typing import Any

from meshtrain.models import GatedDeltaNet, LatentAttention, NormedValueAttention
from meshtrain.pretrained.families.parts.windows import each_layer, shortest_pattern
from meshtrain.pretrained.family import Settings


def in_one_form(settings: Settings) -> Settings:
    """Patterns are as short as they can be, and no size is left to its default."""
    settings = dict(settings)
    if "attention" in settings:
        settings["attention"] = _with_sizes(settings["attention"], settings)
    if "mixers" in settings:
        mixers = [_with_sizes(mixer, settings) for mixer in settings["mixers"]]
        settings["mixers"] = [None if x == settings["attention"] else x for x in mixers]
    for name in settings.keys() & {"attention_windows", "mixers", "rotary_layers"}:
        settings[name] = shortest_pattern(each_layer(settings, name))
    if settings["query_scalar"] == settings["d_kv"]:
        settings["query_scalar"] = None
    if settings["experts"]:
        settings |= _experts(settings)
    if settings["positions"] == "rotary":
        settings |= _rotary(settings)
    return settings


def _with_sizes(mixer: Any, settings: Settings) -> Any:
    match mixer:
        case GatedDeltaNet():
            heads, size = mixer.num_heads or settings["num_heads"], settings["d_kv"]
            return _filled(mixer, num_heads=heads, num_key_heads=heads, d_key=size, d_value=size)
        case LatentAttention():
            return _filled(mixer, d_value=settings["d_kv"] - mixer.d_rotary)
        case NormedValueAttention():
            return _filled(mixer, d_kv=settings["d_kv"], num_kv_heads=settings["num_kv_heads"])
    return mixer


def _experts(settings: Settings) -> Settings:
    experts, d_ff = settings["experts"], settings["d_ff"]
    experts = _filled(experts, d_ff=d_ff, normalize_gates=experts.normalizes)
    shared = experts.shared
    if not settings.get("shared_kv_d_ff"):  # With it, the shared network has two sizes.
        shared = shared and _filled(shared, d_ff=d_ff)
        if not settings.get("dense_layers"):  # Then `d_ff` is only a default.
            d_ff = (shared or experts).d_ff
    experts = dataclasses.replace(experts, groups=tuple(experts.groups), shared=shared)
    return {"experts": experts, "d_ff": d_ff}


def _rotary(settings: Settings) -> Settings:
    rotary = _filled(settings["rotary"], base=settings["rotary_base"])
    local = settings["local_rotary"]
    local = local and _filled(local, base=settings["rotary_base"])
    return {
        "rotary": dataclasses.replace(rotary, base=None),
        "rotary_base": rotary.base,
        "local_rotary": None if local == rotary else local,
    }


def _filled(part: Any, **defaults: Any) -> Any:
    unset = {name: value for name, value in defaults.items() if getattr(part, name) is None}
    return dataclasses.replace(part, **unset)
