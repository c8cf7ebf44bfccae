"""Gemma 3's text model: Gemma 2 with QK-norm, and rotary positions for each kind of layer."""

import logging

from meshtrain.pretrained.families.gemma2 import gemma
from meshtrain.pretrained.families.parts import rope
from meshtrain.pretrained.families.parts.windows import GLOBAL, LOCAL
from meshtrain.pretrained.family import Config, Conversion, Settings

logger = logging.getLogger(__name__)


def _read(config: Config, settings: Settings) -> Settings:
    if config.get("attn_logit_softcapping"):
        logger.warning("As in transformers, Gemma 3's attn_logit_softcapping has no effect.")
    usual = {
        GLOBAL: {"rope_theta": config.get("rope_theta", 1e6), **(config.get("rope_scaling") or {})},
        LOCAL: {"rope_theta": config.get("rope_local_base_freq", 1e4)},
    }
    return rope.read_by_layer_type(config, settings, usual)


def _write(settings: Settings) -> Config:
    base, far = settings["rotary_base"], settings["rotary"]
    near = settings["local_rotary"] or far
    if rope.scaling_of(near):  # Only transformers 5's form has room for it.
        return rope.write_by_layer_type(settings)
    bases = {"rope_theta": base, "rope_local_base_freq": near.base or base}
    return bases | {"rope_scaling": rope.scaling_of(far)}


FAMILY = gemma(
    "gemma3_text",
    "Gemma3ForCausalLM",
    {"vocab_size": 262208, "max_position_embeddings": 131072, "sliding_window_pattern": 6},
    fixed={"qk_norm": True},
    conversions=[Conversion(_read, _write)],
)
