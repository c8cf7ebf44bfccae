"""Mixtral: Mistral with experts, whose weights for a token add up to 1."""

from meshtrain.pretrained.families import mistral
from meshtrain.pretrained.families.parts import decoder, experts
from meshtrain.pretrained.families.parts.rope import rope
from meshtrain.pretrained.families.parts.windows import one_window
from meshtrain.pretrained.family import Config, Conversion, Settings


def _read(config: Config, settings: Settings) -> Settings:
    count, top_k = config.get("num_local_experts", 8), config.get("num_experts_per_tok", 2)
    return experts.read_experts(config, settings, count, top_k, normalize_gates=True)


def _write(settings: Settings) -> Config:
    ours = experts.experts_of(settings)
    return {"num_local_experts": ours.num_experts, "num_experts_per_tok": ours.top_k}


FAMILY = decoder.family(
    "mixtral",
    "MixtralForCausalLM",
    mistral.DEFAULTS | {"rms_norm_eps": 1e-5},
    conversions=[rope(1e6), one_window(None), Conversion(_read, _write)],
    weights=[
        *decoder.weights(),
        *experts.one_by_one(f"{decoder.LAYER}.block_sparse_moe", ("w1", "w3", "w2")),
        experts.router(f"{decoder.LAYER}.mlp.gate"),
        *experts.stacked(),
    ],
)
