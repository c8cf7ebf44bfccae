"""Qwen 3 with experts in every layer."""

from meshtrain.pretrained.families import qwen2
from meshtrain.pretrained.families.parts import decoder, experts, windows
from meshtrain.pretrained.families.parts.rope import rope
from meshtrain.pretrained.family import Config, Conversion, Settings


def _read(config: Config, settings: Settings) -> Settings:
    count = config.get("num_local_experts", config.get("num_experts", 128))
    top_k, normalizes = config.get("num_experts_per_tok", 8), bool(config.get("norm_topk_prob"))
    return {
        **experts.read_experts(config, settings, count, top_k, normalizes),
        "d_ff": config.get("moe_intermediate_size", 768),
        "attention_windows": [qwen2.window_in_use(config)],
    }


def _write(settings: Settings) -> Config:
    ours, window = experts.experts_of(settings), windows.first_window(settings)
    return {
        "num_experts": ours.num_experts,
        "num_experts_per_tok": ours.top_k,
        "norm_topk_prob": bool(ours.normalize_gates),
        "moe_intermediate_size": settings["d_ff"],
        "use_sliding_window": window is not None,
        "sliding_window": window,
    }


FAMILY = decoder.family(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    qwen2.DEFAULTS | {"hidden_size": 2048, "num_hidden_layers": 24, "num_key_value_heads": 4},
    {"qk_norm": True},
    required={"decoder_sparse_step": 1, "mlp_only_layers": []},
    ignored=["max_window_layers"],
    conversions=[rope(10_000.0), decoder.ATTENTION_BIAS, Conversion(_read, _write)],
    weights=[*decoder.weights(), *experts.one_by_one(), *experts.stacked()],
)
