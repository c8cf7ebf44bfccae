"""Gemma 2: norms around each sublayer, soft caps, and local and global layers in turn."""

import dataclasses
from collections.abc import Sequence

from meshtrain.pretrained.families.parts import decoder, windows
from meshtrain.pretrained.families.parts.rope import rope
from meshtrain.pretrained.family import Config, Conversion, Family, Settings

_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "tie_word_embeddings": True,
}
_FIXED = {"norm": "zero_centered_rms", "norm_placement": "sandwich", "scale_input": True}
_DEFAULT_WINDOW = 4096


SANDWICH_WEIGHTS = [*decoder.weights("pre_feedforward_layernorm"), *decoder.output_norms()]


def with_gemmas_activation(family: Family) -> Family:
    """Gemma has its own key for it."""
    renamed = {key: value for key, value in family.renamed.items() if key != "hidden_act"}
    renamed["hidden_activation"] = "activation", "gelu_pytorch_tanh"
    return dataclasses.replace(family, renamed=renamed)


def gemma(
    model_type: str,
    architecture: str,
    defaults: Config,
    fixed: Settings,
    conversions: Sequence[Conversion],
) -> Family:
    """What both versions share. `defaults` also has the pattern of layers and the final cap."""

    def read(config: Config, settings: Settings) -> Settings:
        period = defaults["sliding_window_pattern"]
        if model_type != "gemma2":
            period = config.get("sliding_window_pattern", period)
        is_local = windows.all_but_every(period, settings)
        scalar, cap = config.get("query_pre_attn_scalar", 256), "final_logit_softcapping"
        return {
            **windows.read_layer_types(
                config, config.get("sliding_window", _DEFAULT_WINDOW), is_local
            ),
            "query_scalar": None if scalar == settings["d_kv"] else scalar,
            "logit_soft_cap": config.get(cap, defaults.get(cap)),
        }

    def write(settings: Settings) -> Config:
        return {
            **windows.write_layer_types(settings),
            "sliding_window": windows.first_window(settings) or _DEFAULT_WINDOW,
            "query_pre_attn_scalar": round(settings["query_scalar"] or settings["d_kv"]),
            "final_logit_softcapping": settings["logit_soft_cap"],
        }

    family = decoder.family(
        model_type,
        architecture,
        {**_DEFAULTS, **defaults},
        _FIXED | fixed,
        ignored=["hidden_act", "sliding_window_size"],
        conversions=[Conversion(read, write), decoder.ATTENTION_BIAS, *conversions],
        weights=SANDWICH_WEIGHTS,
    )
    return with_gemmas_activation(family)


_ATTENTION_CAP = Conversion(
    read=lambda config, _: {"attention_soft_cap": config.get("attn_logit_softcapping", 50.0)},
    write=lambda settings: {"attn_logit_softcapping": settings["attention_soft_cap"]},
)

FAMILY = gemma(
    "gemma2",
    "Gemma2ForCausalLM",
    {
        "vocab_size": 256000,
        "max_position_embeddings": 8192,
        "sliding_window_pattern": 2,
        "final_logit_softcapping": 30.0,
    },
    fixed={},
    conversions=[rope(10_000.0), _ATTENTION_CAP],
)
