"""Ministral 3: Mistral with YaRN, and queries that grow with their position."""

from meshtrain.models import SharpenedAttention
from meshtrain.pretrained.families import mistral
from meshtrain.pretrained.families.parts import decoder, rope
from meshtrain.pretrained.families.parts.windows import one_window
from meshtrain.pretrained.family import Config, Conversion, Settings

_BETA, _LENGTH = "llama_4_scaling_beta", "original_max_position_embeddings"
_YARN: Settings = {"type": "yarn", "rope_theta": 1e6, "factor": 16.0, "attention_factor": 1.0}


def _read(config: Config, settings: Settings) -> Settings:
    parameters = rope.parameters_of(config) or _YARN | {_BETA: 0.1, _LENGTH: 16384}
    parameters.pop("max_position_embeddings", None)
    length = parameters.get(_LENGTH) or settings["max_positions"]
    if parameters.get("rope_type", parameters.get("type")) not in ("yarn", "llama3"):
        parameters.pop(_LENGTH, None)
    attention = SharpenedAttention(parameters.pop(_BETA, None) or 0.0, length)
    return rope.read_rope(config, settings, parameters, 10_000.0) | {"attention": attention}


def _write(settings: Settings) -> Config:
    ours = decoder.part_or_default(settings["attention"], SharpenedAttention)
    own = {"rope_type": "default", _BETA: ours.beta, _LENGTH: ours.original_length}
    return rope.write_rope(settings, False, **own)


FAMILY = decoder.family(
    "ministral3",
    "Ministral3ForCausalLM",
    {
        **mistral.DEFAULTS,
        "vocab_size": 131072,
        "num_hidden_layers": 34,
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
    },
    conversions=[Conversion(_read, _write), one_window(None)],
)
