"""Llama 1, 2 and 3, and the many models that are saved as one."""

from meshtrain.pretrained.families.parts import decoder
from meshtrain.pretrained.families.parts.rope import rope
from meshtrain.pretrained.family import Config, Conversion, Settings

# By their `attention_bias` and `mlp_bias`.
_BIASES = {
    (False, False): "none",
    (True, False): "attention",
    (False, True): "except_attention",
    (True, True): "all",
}


def _read_biases(config: Config, settings: Settings) -> Settings:
    return {"biases": _BIASES[bool(config.get("attention_bias")), bool(config.get("mlp_bias"))]}


def _write_biases(settings: Settings) -> Config:
    flags = {biases: flags for flags, biases in _BIASES.items()}
    attention_bias, mlp_bias = flags.get(settings["biases"], (False, False))
    return {"attention_bias": attention_bias, "mlp_bias": mlp_bias}


BIASES = Conversion(_read_biases, _write_biases)

FAMILY = decoder.family(
    "llama",
    "LlamaForCausalLM",
    defaults={},
    conversions=[rope(10_000.0), BIASES],
    ignored=["pretraining_tp", "is_llama_config"],
)
