"""Olmo 3: norms on the sublayers' outputs only, and QK-norm over all heads at once."""

from meshtrain.pretrained.families.parts import decoder, rope, windows
from meshtrain.pretrained.families.parts.windows import GLOBAL, LOCAL
from meshtrain.pretrained.family import Config, Conversion, Settings


def _read_rope(config: Config, settings: Settings) -> Settings:
    """Only the global layers are scaled."""
    base = {"rope_theta": config.get("rope_theta", 5e5)}
    usual = {LOCAL: base, GLOBAL: base | (config.get("rope_scaling") or {})}
    return rope.read_by_layer_type(config, settings, usual)


FAMILY = decoder.family(
    "olmo3",
    "Olmo3ForCausalLM",
    {"vocab_size": 50304, "rms_norm_eps": 1e-5},
    {"norm_placement": "output", "qk_norm": "all_heads"},
    conversions=[
        decoder.ATTENTION_BIAS,
        windows.local_layers(period=4, default_window=4096),
        Conversion(_read_rope, rope.write_by_layer_type),
    ],
    weights=[*decoder.weights(), *decoder.output_norms()],
)
