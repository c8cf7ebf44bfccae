"""GLM-4.5 and later: DeepSeek-V3's experts, and attention in which half of each head turns."""

from meshtrain.pretrained.families.parts import decoder, sigmoid_experts
from meshtrain.pretrained.families.parts.rope import rope
from meshtrain.pretrained.family import Conversion

_EXPERTS = {
    "n_routed_experts": 128,
    "moe_intermediate_size": 1408,
    "routed_scaling_factor": 1.0,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
_ATTENTION = Conversion(
    read=lambda config, _: {
        "biases": "qkv" if config.get("attention_bias") else "none",
        "qk_norm": bool(config.get("use_qk_norm")),
    },
    write=lambda settings: {
        "attention_bias": settings["biases"] == "qkv",
        "use_qk_norm": bool(settings["qk_norm"]),
    },
)

FAMILY = decoder.family(
    "glm4_moe",
    "Glm4MoeForCausalLM",
    {
        "vocab_size": 151552,
        "intermediate_size": 10944,
        "num_hidden_layers": 46,
        "num_attention_heads": 96,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
    },
    required=sigmoid_experts.REQUIRED,
    ignored=sigmoid_experts.IGNORED,
    conversions=[rope(10_000.0, fraction=0.5), _ATTENTION, sigmoid_experts.conversion(_EXPERTS)],
    weights=[*decoder.weights(), *sigmoid_experts.WEIGHTS],
)
