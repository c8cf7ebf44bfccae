"""Phi-3 and Phi-4: Llama with fused projections, and perhaps LongRoPE."""

from collections.abc import Iterator

from meshtrain.models import LongRotary
from meshtrain.pretrained.families.parts import decoder, rope, shared
from meshtrain.pretrained.families.parts.windows import one_window
from meshtrain.pretrained.family import Config, Conversion, Settings, Weight, inexpressible

_LENGTH = "original_max_position_embeddings"


def _read(config: Config, settings: Settings) -> Settings:
    parameters, length = rope.parameters_of(config), config.get(_LENGTH, 4096)
    kind = parameters.get("rope_type", parameters.get("type", "default"))
    if kind in ("longrope", "su", "yarn"):  # Older configs have the other two names for it.
        parameters |= {"rope_type": "longrope", _LENGTH: length}
    elif kind != "default":
        raise inexpressible("rope_type", kind, "default and longrope")
    return rope.read_rope(config, settings, parameters, 10_000.0, fraction=1.0)


def _write(settings: Settings) -> Config:
    rotary = settings["rotary"]
    length = rotary.original_length if isinstance(rotary, LongRotary) else settings["max_positions"]
    return {**rope.write_rope(settings, has_fraction=True), _LENGTH: length}


def _weights() -> Iterator[Weight]:
    qkv = [f"{shared.DECODER_ATTENTION}/{name}" for name in ("query", "key", "value")]
    yield from shared.linear(f"{decoder.LAYER}.self_attn.qkv_proj", *qkv, bias=False)
    gate_and_up = [f"{shared.DECODER_FEED_FORWARD}/{name}" for name in ("gate", "linear")]
    yield from shared.linear(f"{decoder.LAYER}.mlp.gate_up_proj", *gate_and_up, bias=False)
    yield from decoder.weights()


FAMILY = decoder.family(
    "phi3",
    "Phi3ForCausalLM",
    {
        "vocab_size": 32064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    },
    ignored=["auto_map", "full_attn_mod", "interpolate_factor"],
    conversions=[Conversion(_read, _write), one_window(None)],
    weights=_weights(),
)
