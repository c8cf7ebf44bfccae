"""Qwen3.5 with experts in every layer, and a gated shared expert beside them."""

from meshtrain.models import SharedExperts
from meshtrain.pretrained.families.parts import decoder, experts, shared
from meshtrain.pretrained.families.qwen3_5 import hybrid
from meshtrain.pretrained.family import Config, Conversion, Settings

_MLP = f"{decoder.LAYER}.mlp"


def _read(config: Config, settings: Settings) -> Settings:
    count, top_k = config.get("num_experts", 256), config.get("num_experts_per_tok", 8)
    size = config.get("moe_intermediate_size", 512)
    beside = SharedExperts(config.get("shared_expert_intermediate_size", 512), gated=True)
    return experts.read_experts(config, settings, count, top_k, True, shared=beside) | {
        "d_ff": size
    }


def _write(settings: Settings) -> Config:
    ours = experts.experts_of(settings)
    return {
        "num_experts": ours.num_experts,
        "num_experts_per_tok": ours.top_k,
        "moe_intermediate_size": ours.d_ff,
        "shared_expert_intermediate_size": settings["d_ff"],
    }


FAMILY = hybrid(
    "qwen3_5_moe_text",
    "Qwen3_5MoeForCausalLM",
    {"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2},
    conversions=[Conversion(_read, _write)],
    weights=[
        *experts.stacked(),
        *experts.one_by_one(),
        *decoder.network(f"{_MLP}.shared_expert", experts.SHARED),
        *shared.linear(f"{_MLP}.shared_expert_gate", f"{experts.SHARED}/output_gate", bias=False),
    ],
)
