"""Qwen3.5's text model: gated DeltaNet in most layers, and gated attention in the others."""

from collections.abc import Iterator
from typing import Any

from meshtrain.models import GatedAttention, GatedDeltaNet
from meshtrain.pretrained.families.parts import decoder, shared, windows
from meshtrain.pretrained.families.parts.rope import rope
from meshtrain.pretrained.family import Config, Conversion, Family, Settings, Weight

_LINEAR = "linear_attention"
# For each of their keys, the field of `GatedDeltaNet` and their default.
_DELTA_NET = {
    "linear_num_value_heads": ("num_heads", 32),
    "linear_num_key_heads": ("num_key_heads", 16),
    "linear_key_head_dim": ("d_key", 128),
    "linear_value_head_dim": ("d_value", 128),
    "linear_conv_kernel_dim": ("taps", 4),
}
_DEFAULTS = {
    "vocab_size": 248320,
    "intermediate_size": 12288,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
}


def _read(config: Config, settings: Settings) -> Settings:
    mixer = GatedDeltaNet(**{ours: config.get(key, x) for key, (ours, x) in _DELTA_NET.items()})
    usual = windows.all_but_every(config.get("full_attention_interval", 4), settings)
    each = [mixer if is_so else None for is_so in windows.is_of_type(config, _LINEAR, usual)]
    return {"mixers": windows.shortest_pattern(each)}


def _write(settings: Settings) -> Config:
    each = windows.each_layer(settings, "mixers")
    mixer = decoder.part_or_default(next(filter(None, each), None), GatedDeltaNet)
    return {
        "layer_types": [_LINEAR if x else windows.GLOBAL for x in each],
        **{key: getattr(mixer, ours) or x for key, (ours, x) in _DELTA_NET.items()},
    }


def _weights() -> Iterator[Weight]:
    ours = shared.DECODER_ATTENTION
    query = f"{decoder.LAYER}.self_attn.q_proj", f"{ours}/query", f"{ours}/gate"
    yield from (x._replace(take_turns="heads") for x in shared.linear(*query, bias=True))
    yield from decoder.weights()

    theirs = f"{decoder.LAYER}.linear_attn"
    qkv = [f"{ours}/{name}" for name in ("queries", "keys", "values")]
    yield from shared.linear(f"{theirs}.in_proj_qkv", *qkv, bias=False)
    convolutions = tuple(f"{name}/convolution" for name in qkv)
    yield Weight(f"{theirs}.conv1d.weight", convolutions, transposed=True, unit_axis=1)
    for letter, name in ("z", "recall_gate"), ("b", "strength"), ("a", "time"):
        yield from shared.linear(f"{theirs}.in_proj_{letter}", f"{ours}/{name}", bias=False)
    yield Weight(f"{theirs}.A_log", (f"{ours}/log_rate",))
    yield Weight(f"{theirs}.dt_bias", (f"{ours}/time_bias",))
    yield from shared.rms_norm(f"{theirs}.norm", f"{ours}/recall_norm")
    yield from shared.linear(f"{theirs}.out_proj", f"{ours}/recall", bias=False)


def hybrid(model_type: str, architecture: str, defaults: Config, **more: Any) -> Family:
    """What the dense models and those with experts share. `more` adds to two of its lists."""
    mixers = Conversion(_read, _write)
    return decoder.family(
        model_type,
        architecture,
        _DEFAULTS | dict(defaults),
        {"norm": "zero_centered_rms", "qk_norm": True, "attention": GatedAttention()},
        required={"attn_output_gate": True, "output_gate_type": "swish"},
        ignored=["mamba_ssm_dtype", "mtp_num_hidden_layers", "mtp_use_dedicated_embeddings"],
        conversions=[rope(1e4, 0.25), decoder.ATTENTION_BIAS, mixers, *more.get("conversions", ())],
        weights=[*_weights(), *more.get("weights", ())],
    )


FAMILY = hybrid("qwen3_5_text", "Qwen3_5ForCausalLM", {})
