"""Gemma 4's text model. Its global layers have heads of their own size."""

from collections.abc import Iterator

from meshtrain.models import (
    LayerEmbeddings,
    NormedRouter,
    NormedSharedExperts,
    NormedValueAttention,
    ScaledBlock,
)
from meshtrain.pretrained.families.gemma2 import SANDWICH_WEIGHTS, with_gemmas_activation
from meshtrain.pretrained.families.parts import decoder, experts, rope, shared, windows
from meshtrain.pretrained.families.parts.shared import linear, rms_norm
from meshtrain.pretrained.families.parts.windows import GLOBAL, LOCAL
from meshtrain.pretrained.family import Config, Conversion, Settings, Weight, inexpressible

_ROPE: dict[str, Config] = {
    LOCAL: {"rope_theta": 1e4},
    GLOBAL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def _read_attention(config: Config, settings: Settings) -> Settings:
    is_local = windows.is_of_type(config, LOCAL, windows.all_but_every(6, settings))
    is_local[-1] = False  # As in transformers, whatever the config says.
    shares_values = bool(config.get("attention_k_eq_v"))
    kv_heads = config.get("num_global_key_value_heads")
    sizes = {"head_dim": config.get("global_head_dim", 512)}
    sizes["num_key_value_heads"] = kv_heads if shares_values else None
    if (by_layer := config.get("per_layer_config", False)) is not False:
        own = {int(number): x for number, x in (by_layer or {}).items() if x}
        sizes = own.get(len(is_local) - 1, {})
        expected = {n: sizes for n, is_so in enumerate(is_local) if sizes and not is_so}
        if own != expected or sizes.keys() - {"head_dim", "num_key_value_heads"}:
            raise inexpressible("per_layer_config", by_layer, "the global layers' heads, all alike")
    far = NormedValueAttention(
        sizes.get("head_dim"), sizes.get("num_key_value_heads"), shares_values
    )
    window, cap = config.get("sliding_window", 512), config.get("final_logit_softcapping")
    return {
        "attention_windows": windows.shortest_pattern([window if x else None for x in is_local]),
        "mixers": windows.shortest_pattern([None if x else far for x in is_local]),
        "logit_soft_cap": cap,
    }


def _write_attention(settings: Settings) -> Config:
    last = windows.each_layer(settings, "mixers")[-1] or settings.get("attention")
    far = decoder.part_or_default(last, NormedValueAttention)
    sizes = {"head_dim": far.d_kv, "num_key_value_heads": far.num_kv_heads}
    is_global = [not window for window in windows.each_layer(settings)]
    return {
        **windows.write_layer_types(settings),
        "sliding_window": windows.first_window(settings) or 512,
        "attention_k_eq_v": far.values_from_keys,
        "global_head_dim": far.d_kv,
        "num_global_key_value_heads": far.num_kv_heads,
        "per_layer_config": {str(n): sizes for n, is_so in enumerate(is_global) if is_so},
        "final_logit_softcapping": settings["logit_soft_cap"],
    }


def _read_rope(config: Config, settings: Settings) -> Settings:
    given: dict[str, Config] = {
        kind: {"rope_theta": usual["rope_theta"]} for kind, usual in _ROPE.items()
    }
    usual = given if config.get("rope_parameters") else _ROPE
    return rope.read_by_layer_type(config, settings, usual)


def _read_layers(config: Config, settings: Settings) -> Settings:
    if config.get("use_bidirectional_attention") == "all":
        raise inexpressible("use_bidirectional_attention", "all", "causal attention over text")
    size = config.get("hidden_size_per_layer_input", 256)
    rows = config.get("vocab_size_per_layer_input", 262144)
    if size and rows != settings["vocab_size"]:
        raise inexpressible("vocab_size_per_layer_input", rows, "only the vocab_size")
    reusing, is_wide = config.get("num_kv_shared_layers", 0), config.get("use_double_wide_mlp")
    read = {
        "layer_embeddings": LayerEmbeddings(size) if size else None,
        "shared_kv_layers": reusing,
        "shared_kv_d_ff": 2 * settings["d_ff"] if reusing and is_wide else None,
    }
    count, top_k, d_ff = map(config.get, ("num_experts", "top_k_experts", "moe_intermediate_size"))
    if config.get("enable_moe_block") and count and top_k:
        parts = {"d_ff": d_ff, "router": NormedRouter(), "shared": NormedSharedExperts()}
        read |= experts.read_experts({}, settings, count, top_k, True, **parts)
    return read


def _write_layers(settings: Settings) -> Config:
    embeddings, ours = settings["layer_embeddings"], settings["experts"]
    return {
        "hidden_size_per_layer_input": embeddings.size if embeddings else 0,
        "vocab_size_per_layer_input": settings["vocab_size"],
        "num_kv_shared_layers": settings["shared_kv_layers"],
        "use_double_wide_mlp": bool(settings["shared_kv_d_ff"]),
        "enable_moe_block": bool(ours),
        "num_experts": ours and ours.num_experts,
        "top_k_experts": ours and ours.top_k,
        "moe_intermediate_size": ours and ours.d_ff,
    }


def _weights() -> Iterator[Weight]:
    theirs, ours = decoder.LAYER, "decoder/layer_embeddings"
    yield from SANDWICH_WEIGHTS
    yield Weight(f"{theirs}.layer_scalar", ("decoder/layer_{}/output_scale",))
    yield shared.table("model.embed_tokens_per_layer", f"{ours}/embedding")
    yield from linear("model.per_layer_model_projection", f"{ours}/projection", bias=False)
    yield from rms_norm("model.per_layer_projection_norm", f"{ours}/norm")
    ours = "decoder/layer_{}/layer_embedding"
    yield from linear(f"{theirs}.per_layer_input_gate", f"{ours}/gate", bias=False)
    yield from linear(f"{theirs}.per_layer_projection", f"{ours}/down", bias=False)
    yield from rms_norm(f"{theirs}.post_per_layer_input_norm", f"{ours}/output_norm")

    ours = shared.DECODER_FEED_FORWARD
    yield from experts.stacked(theirs)
    yield from decoder.network(f"{theirs}.mlp", experts.SHARED)
    yield experts.router(f"{theirs}.router.proj")
    yield Weight(f"{theirs}.router.scale", (f"{ours}/router_norm/scale",))
    yield Weight(f"{theirs}.router.per_expert_scale", (f"{ours}/gate_scales",))
    yield from rms_norm(f"{theirs}.post_feedforward_layernorm_1", f"{experts.SHARED}/output_norm")
    yield from rms_norm(f"{theirs}.pre_feedforward_layernorm_2", f"{ours}/experts_norm")
    yield from rms_norm(f"{theirs}.post_feedforward_layernorm_2", f"{ours}/experts_output_norm")


_FAMILY = decoder.family(
    "gemma4_text",
    "Gemma4ForCausalLM",
    {
        "vocab_size": 262144,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 30,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
    },
    {
        "norm_placement": "sandwich",
        "qk_norm": True,
        "scale_input": True,
        "scale_attention": False,
        "attention": NormedValueAttention(),
        "block": ScaledBlock(),
    },
    conversions=[
        decoder.ATTENTION_BIAS,
        Conversion(_read_attention, _write_attention),
        Conversion(_read_rope, rope.write_by_layer_type),
        Conversion(_read_layers, _write_layers),
    ],
    weights=_weights(),
)
FAMILY = with_gemmas_activation(_FAMILY)
