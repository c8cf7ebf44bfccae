"""DeepSeek-V3 and R1, and the models that are saved as one: latent attention, and experts."""

import dataclasses
from collections.abc import Iterator

from meshtrain.models import LatentAttention, YarnRotary
from meshtrain.pretrained.families.parts import decoder, rope, shared, sigmoid_experts
from meshtrain.pretrained.families.parts.shared import linear, rms_norm
from meshtrain.pretrained.family import Config, Conversion, Settings, Weight

_EXPERTS = {
    "n_routed_experts": 256,
    "moe_intermediate_size": 2048,
    "routed_scaling_factor": 2.5,
    "n_group": 8,
    "topk_group": 4,
    "first_k_dense_replace": 3,
}


def _read(config: Config, settings: Settings) -> Settings:
    parameters = rope.parameters_of(config)
    attention = LatentAttention(
        kv_rank=config.get("kv_lora_rank", 512),
        query_rank=config.get("q_lora_rank", 1536),
        d_rotary=config.get("qk_rope_head_dim", 64),
        d_value=config.get("v_head_dim", 128),
        yarn_mscale=parameters.get("mscale_all_dim") or 0.0,
    )
    read = rope.read_rope(config, settings, parameters, 10_000.0)
    interleaved = bool(config.get("rope_interleave", True))
    return read | {
        "rotary": dataclasses.replace(read["rotary"], interleaved=interleaved),
        "attention": attention,
        "d_kv": config.get("qk_nope_head_dim", 128) + attention.d_rotary,
    }


def _write(settings: Settings) -> Config:
    ours, rotary = (
        decoder.part_or_default(settings["attention"], LatentAttention),
        settings["rotary"],
    )
    is_scaled = isinstance(rotary, YarnRotary) and ours.yarn_mscale
    mscale = {"mscale_all_dim": ours.yarn_mscale} if is_scaled else {}
    return {
        **rope.write_rope(settings, False, **mscale),
        "rope_interleave": rotary.interleaved,
        "kv_lora_rank": ours.kv_rank,
        "q_lora_rank": ours.query_rank,
        "qk_nope_head_dim": settings["d_kv"] - ours.d_rotary,
        **dict.fromkeys(["qk_rope_head_dim", "head_dim"], ours.d_rotary),
        "v_head_dim": ours.d_value,
    }


def _weights() -> Iterator[Weight]:
    theirs, ours = f"{decoder.LAYER}.self_attn", shared.DECODER_ATTENTION
    query, narrow = (f"{ours}/query/kernel",), f"{ours}/query_latent"
    yield Weight(f"{theirs}.q_b_proj.weight", query, transposed=True, beside=f"{narrow}/kernel")
    yield from linear(f"{theirs}.q_a_proj", narrow, bias=True)
    yield from rms_norm(f"{theirs}.q_a_layernorm", f"{narrow}_norm")
    latent = f"{ours}/latent", f"{ours}/rotary_key"
    yield from linear(f"{theirs}.kv_a_proj_with_mqa", *latent, bias=True)
    yield from rms_norm(f"{theirs}.kv_a_layernorm", f"{ours}/latent_norm")
    yield from linear(f"{theirs}.kv_b_proj", f"{ours}/key_and_value", bias=False)
    yield from decoder.weights()
    yield from sigmoid_experts.WEIGHTS


FAMILY = decoder.family(
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    {
        "vocab_size": 129280,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "num_hidden_layers": 61,
        "num_attention_heads": 128,
        "num_key_value_heads": 128,
        "max_position_embeddings": 4096,
    },
    required=sigmoid_experts.REQUIRED,
    ignored=sigmoid_experts.IGNORED,
    conversions=[
        decoder.ATTENTION_BIAS,
        Conversion(_read, _write),
        sigmoid_experts.conversion(_EXPERTS),
    ],
    weights=_weights(),
)
