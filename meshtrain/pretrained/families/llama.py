"""Llama, with unscaled rotary positions and no biases."""

from collections.abc import Iterator

from meshtrain.pretrained.families import shared
from meshtrain.pretrained.families.shared import attention, linear, rms_norm, table
from meshtrain.pretrained.family import Config, Family, Settings, Weight, inexpressible


def _weights() -> Iterator[Weight]:
    yield table("model.embed_tokens", "embedding")
    yield table("lm_head", "output_embedding")
    yield from rms_norm("model.norm", "decoder/norm")

    layer, ours = "model.layers.{}", shared.DECODER_ATTENTION
    yield from rms_norm(f"{layer}.input_layernorm", f"{ours}/norm")
    yield from attention(f"{layer}.self_attn", ours, ("q_proj", "k_proj", "v_proj", "o_proj"))

    ours = shared.DECODER_FEED_FORWARD
    yield from rms_norm(f"{layer}.post_attention_layernorm", f"{ours}/norm")
    yield from linear(f"{layer}.mlp.gate_proj", f"{ours}/gate", bias=False)
    yield from linear(f"{layer}.mlp.up_proj", f"{ours}/linear", bias=False)
    yield from linear(f"{layer}.mlp.down_proj", f"{ours}/down", bias=False)


def _read(config: Config, settings: Settings) -> Settings:
    # transformers 5 writes `rope_parameters`, with the base inside. Version 4 wrote `rope_scaling`.
    key = "rope_parameters" if config.get("rope_parameters") else "rope_scaling"
    rope = config.get(key) or {}
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type != "default":
        raise inexpressible(key, rope, "only unscaled rotary positions")
    return {"rotary_base": rope.get("rope_theta", settings["rotary_base"])}


FAMILY = Family(
    model_type="llama",
    architectures={"LanguageModel": "LlamaForCausalLM"},
    renamed={
        "vocab_size": ("vocab_size", 32000),
        "num_hidden_layers": ("num_layers", 32),
        "hidden_size": ("d_model", 4096),
        "num_attention_heads": ("num_heads", 32),
        "num_key_value_heads": ("num_kv_heads", None),
        "head_dim": ("d_kv", None),
        "intermediate_size": ("d_ff", 11008),
        "hidden_act": ("activation", "silu"),
        "max_position_embeddings": ("max_positions", 2048),
        "rms_norm_eps": ("norm_epsilon", 1e-6),
        "rope_theta": ("rotary_base", 10_000.0),
        "tie_word_embeddings": ("tied", False),
    },
    fixed={
        **shared.PLAIN_TRANSFORMER,
        "norm": "rms",
        "norm_placement": "pre",
        "positions": "rotary",
        "biases": "none",
        "gated": True,
    },
    without_effect=shared.RELATIVE_POSITION_SETTINGS,
    required={"attention_bias": False, "mlp_bias": False},
    read=_read,
    weights=list(_weights()),
    prefix="model.",
    fine_tuning=shared.GENTLE_FINE_TUNING,
)
